"""Few rows on NVIDIA GPUs, where the time goes on fetching and decoding the weight.

It gives what the Triton kernel gives, but for the order of the sum. Stating the layouts lets each
lane decode 32 neighbouring codes, under one scale, straight into the registers that `mma` reads.
Warps split K as well as N, so that a narrow layer still fills the GPU.
"""

from collections.abc import Sequence

from rocmfx._triton.gluon_language import ampere, async_copy, gl, gluon
from rocmfx.kernels import overlap, parts
from rocmfx.kernels.base import Tile, why_no_gluon
from rocmfx.kernels.linear_4bit import (
    decode,
    epilogue,
    finishing,
    formats,
    holding,
    launching,
    pacing,
    siblings,
    tiles,
    triton_kernel,
)
from rocmfx.problems.linear_4bit import CodeBookWeight, Linear4bit
from rocmfx.problems.parts import Joined
from rocmfx.targets import Target

_MOST_MXFP4_ROWS, _MOST_CODE_BOOK_ROWS = 32, 64
"""Past these, the Triton kernel's `wgmma` wins."""


@gluon.constexpr_function
def _copy_layout(vector: int, columns: int, warps: int) -> gl.BlockedLayout:
    lanes = min(32, columns // vector)
    across = min(warps, columns // vector // lanes)
    return gl.BlockedLayout([1, vector], [32 // lanes, lanes], [warps // across, across], [1, 0])


@gluon.constexpr_function
def _fragment_layout(
    rows: int, per_warp: int, along_k: int, along_n: int, is_weight: bool
) -> gl.DistributedLinearLayout:
    """For a tile whose rows hold `per_warp` elements for each 128 of K.

    Four lanes share a row's 128, a quarter each. Warps along N take 16 rows of the weight in turn,
    and all take the whole of x.
    """

    def doublings(first: int, end: int) -> list[int]:
        return [first << i for i in range((end // first).bit_length() - 1)] if first else []

    turns = doublings(16, 16 * along_n) if is_weight else [0] * (along_n.bit_length() - 1)
    own_rows = [row for row in doublings(8, rows) if row not in turns]
    registers = [[0, k] for k in doublings(1, max(per_warp // 4, 1))] + [[n, 0] for n in own_rows]
    lanes = [[0, per_warp // 4], [0, per_warp // 2], [1, 0], [2, 0], [4, 0]]
    warps = [[n, 0] for n in turns] + [[0, k] for k in doublings(per_warp, per_warp * along_k)]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [rows, per_warp * along_k])


@gluon.constexpr_function
def _input_banks(rows: int, columns: int) -> gl.SharedLinearLayout:
    """Eight lanes read 16 bytes at once, from two rows at steps of 64 bytes. Keep them apart."""
    along = [[0, 72 if i == 6 else 1 << i] for i in range(columns.bit_length() - 1)]
    down = [[1 << i, 0 if i else 16] for i in range(rows.bit_length() - 1)]
    return gl.SharedLinearLayout(along + down)


@gluon.jit
def _indices(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return rows[:, None], gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _copied(buffers: gl.shared_memory_descriptor, VECTOR: gl.constexpr) -> gl.tuple:
    """The rows and columns that each lane copies into one of these buffers."""
    LAYOUT: gl.constexpr = _copy_layout(VECTOR, buffers.shape[2], gl.num_warps())
    return _indices(buffers.shape[1], buffers.shape[2], LAYOUT)


@gluon.jit
def _fetch(streams: gl.tuple, step: int, slot: int, RAGGED: gl.constexpr) -> None:
    """Start copying one step of each operand. Past the end of K, zeros arrive."""
    for i in gl.static_range(len(streams)):
        buffers, pointers, stride, columns, end = streams[i]
        inside = columns + step * buffers.shape[2] < end if RAGGED else None
        async_copy.async_copy_global_to_shared(
            buffers.index(slot), pointers + step * stride, inside
        )


@gluon.jit
def _operand(tile: gl.tensor) -> gl.tensor:
    """`[warps along K, rows, 128]`, with K in the order in which lanes hold it.

    A sum does not care about that order, so long as both operands have it. No data moves.
    """
    SLICES: gl.constexpr = tile.shape[1] // 128
    by_lane = tile.reshape(tile.shape[0], SLICES, 4, 16, 2).permute(1, 0, 3, 2, 4)
    return by_lane.reshape(SLICES, tile.shape[0], 128)


@gluon.jit
def _begin(streams: gl.tuple, STEPS: gl.constexpr, RAGGED: gl.constexpr) -> None:
    for ahead in gl.static_range(streams[0][0].shape[0] - 1):
        if ahead < STEPS:
            _fetch(streams, ahead, ahead, RAGGED)
        async_copy.commit_group()


@gluon.jit
def _product(
    streams: gl.tuple,
    xs: gl.shared_memory_descriptor,
    nested: gl.tuple,
    blocks: gl.tensor,
    last_block: gl.tensor,
    ADMITS: gl.constexpr,
    FORMAT: gl.constexpr,
    ALONG_N: gl.constexpr,
    ROWS: gl.constexpr,
    STEPS: gl.constexpr,
    RAGGED: gl.constexpr,
    QUICK: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """After `_begin`: the sums of each warp along K, and the largest scale byte in them.

    The last two streams are of codes and scales. If none comes before, `xs` holds all of x.
    """
    HOLDS: gl.constexpr = len(streams) == 2
    words, scales = streams[len(streams) - 2][0], streams[len(streams) - 1][0]
    STAGES: gl.constexpr = words.shape[0]
    BM: gl.constexpr = max(ROWS, 8)
    BN: gl.constexpr = words.shape[1]
    ALONG_K: gl.constexpr = xs.shape[2] // 128
    TABLES: gl.constexpr = FORMAT.tables
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [ALONG_K, ALONG_N, 1], [1, 16, 8])
    INPUTS: gl.constexpr = _fragment_layout(BM, 128, ALONG_K, ALONG_N, False)
    WORDS: gl.constexpr = _fragment_layout(BN, 16, ALONG_K, ALONG_N, True)
    SCALES: gl.constexpr = blocks.type.layout

    if TABLES is not None:
        tables = decode.tables_in_registers(TABLES, True)
    total = gl.zeros((ALONG_K, BN, BM), gl.float32, SUMS)
    largest = gl.zeros(blocks.shape, gl.int32, SCALES)
    for step in range(STEPS):
        async_copy.wait_group(STAGES - 2)
        # First, so that its barrier does not come between the loads and the work that hides them.
        # The constant test keeps out a branch that is never taken, on which Triton 3.6 fails.
        if STEPS >= STAGES and step + STAGES - 1 < STEPS:
            _fetch(streams, step + STAGES - 1, (step + STAGES - 1) % STAGES, RAGGED)
        async_copy.commit_group()
        if ADMITS < STEPS and step == ADMITS:
            overlap.admit_next(True)
        codes = words.index(step % STAGES).load(WORDS)
        stored = scales.index(step % STAGES).load(SCALES)
        if HOLDS:
            inputs = holding.load(xs, step, BM, INPUTS)
        elif ROWS == 1:
            row = xs.index(step % STAGES).reshape([xs.shape[2]]).load(gl.SliceLayout(0, INPUTS))
            inputs = row[None, :].broadcast_to(BM, xs.shape[2])
        else:
            inputs = xs.index(step % STAGES).load(INPUTS)

        if TABLES is None:
            largest = gl.maximum(largest, stored.to(gl.int32))
            factors = gl.convert_layout(decode.repeated(stored.to(gl.int32), 4), WORDS)
            weights = decode.mxfp4_crossed(codes, factors, xs.dtype, QUICK)
            inputs = decode.crossed(inputs)
        else:
            at = blocks + step * scales.shape[2]
            absmax = formats.absmax(stored, gl.minimum(at, last_block) if RAGGED else at, nested)
            factors = gl.convert_layout(decode.repeated(absmax, FORMAT.block // 8), WORDS)
            weights = decode.code_book(codes, factors, tables, xs.dtype, True, False)
        left = gl.convert_layout(_operand(weights), gl.DotOperandLayout(0, SUMS, 2), True)
        right = _operand(inputs).permute(0, 2, 1)
        total = ampere.mma_v2(
            left, gl.convert_layout(right, gl.DotOperandLayout(1, SUMS, 2), True), total
        )
    return total, largest


@gluon.jit(do_not_specialize=["rows"])
def linear_4bit_staged_kernel(
    x: gl.tensor, words: gl.tuple, scales: gl.tuple, nested: gl.tuple, outs: gl.tuple,
    biases: gl.tuple, Lowered: gl.tuple, Ups: gl.tuple, Residuals: gl.tuple, rows: int,
    WIDTHS: gl.constexpr, RANKS: gl.constexpr, ACTIVATION: gl.constexpr, GATED: gl.constexpr,
    K: gl.constexpr, FORMAT: gl.constexpr, BM: gl.constexpr, BN: gl.constexpr, SPLITS: gl.constexpr,
    Before: gl.tuple, Total: gl.tensor, S: gl.constexpr, HELD: gl.constexpr,
    ALONG_K: gl.constexpr, ALONG_N: gl.constexpr, STAGES: gl.constexpr, PACE: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:  # fmt: skip
    BK: gl.constexpr = 128 * ALONG_K
    BLOCK: gl.constexpr = FORMAT.block
    STEPS: gl.constexpr = (K + BK * SPLITS - 1) // (BK * SPLITS)
    RAGGED: gl.constexpr = K % (BK * SPLITS) != 0
    # A copy moves at least four bytes.
    VECTOR: gl.constexpr = 4 if scales[0].dtype.element_ty == gl.uint8 else 128 // BLOCK
    spot = siblings.share(WIDTHS, PACE.counts, BM)
    start = gl.program_id(1) * (STEPS * BK)
    if PACE.ahead:
        EARLY: gl.constexpr = PACE.ahead * BK
        pacing.prefetch(words, scales, spot, start, K, FORMAT, GATED, BN, STEPS * BK, EARLY)

    DTYPE: gl.constexpr = x.dtype.element_ty
    if HELD:
        xs = gl.allocate_shared_memory(DTYPE, [STEPS, HELD, BK], _input_banks(HELD, BK))
        streams: gl.tuple = ()
    else:
        xs = gl.allocate_shared_memory(DTYPE, [STAGES, BM, BK], _input_banks(BM, BK))
        m, k = _copied(xs, 8)
        # Rows past the end repeat the last, which keeps their masks out of the loop.
        pointers = x + gl.minimum(spot[0] + m, rows - 1) * K + start + k
        streams = ((xs, pointers, BK, start + k, K),)

    WORD_BANKS: gl.constexpr = gl.SwizzledSharedLayout(16, 1, min(ALONG_K, 2), [1, 0])
    word_buffers = gl.allocate_shared_memory(gl.int32, [STAGES, BN, BK // 8], WORD_BANKS)
    n, word = _copied(word_buffers, 4)
    word += start // 8
    n, which = siblings.outputs(n, spot, BN, GATED)
    word_pointers = siblings.chosen(words, which) + n * (K // 8) + word
    word_stream = word_buffers, word_pointers, BK // 8, word, K // 8

    SCALE_BANKS: gl.constexpr = gl.SwizzledSharedLayout(VECTOR, 1, BK // BLOCK // VECTOR, [1, 0])
    SHAPE: gl.constexpr = [STAGES, BN, BK // BLOCK]
    scale_buffers = gl.allocate_shared_memory(scales[0].dtype.element_ty, SHAPE, SCALE_BANKS)
    row, block = _copied(scale_buffers, VECTOR)
    row, which = siblings.outputs(row, spot, BN, GATED)
    block += start // BLOCK
    offsets = formats.scale_offsets(row, block, K // BLOCK, FORMAT.swizzled)
    STRIDE: gl.constexpr = BK // BLOCK * (128 if FORMAT.swizzled else 1)
    scale_stream = (
        scale_buffers,
        siblings.chosen(scales, which) + offsets,
        STRIDE,
        block,
        K // BLOCK,
    )

    SCALES: gl.constexpr = _fragment_layout(BN, 128 // BLOCK, ALONG_K, ALONG_N, True)
    own_row, own_block = _indices(BN, BK // BLOCK, SCALES)
    own_row, which = siblings.outputs(own_row, spot, BN, GATED)
    blocks = own_row * (K // BLOCK) + start // BLOCK + own_block
    nested, last = siblings.chosen_nested(nested, which), spot[3] * (K // BLOCK) - 1

    overlap.wait(OVERLAP)
    streams += (word_stream, scale_stream)
    _begin(streams, STEPS, RAGGED)
    if HELD:
        holding.fill(xs, x, Before, Total, rows, K, S, 32)
    total, largest = _product(
        streams, xs, nested, blocks, last, PACE.admits, FORMAT, ALONG_N, BM, STEPS, RAGGED, True
    )
    if FORMAT.tables is None and gl.max(largest) > decode.LARGEST_QUICK_SCALE:
        _begin(streams, STEPS, RAGGED)
        total, _ = _product(
            streams, xs, nested, blocks, last, STEPS, FORMAT, ALONG_N, BM, STEPS, RAGGED, False
        )
    if PACE.admits >= STEPS:
        overlap.admit_next(OVERLAP)
    total, up, m, n = epilogue.totals(total, spot, rows, BM, 32, GATED)
    m = gl.where(n < spot[3], m, rows)  # later outputs are another workgroup's
    finishing.store(
        total, up if GATED else None, m, n, spot[2], rows,
        outs, biases, Lowered, Ups, Residuals, WIDTHS, RANKS, ACTIVATION,
    )  # fmt: skip


def _tiles(
    sizes: tuple[int, int, int],
    is_mxfp4: bool,
    is_plain: bool,
    joined: Joined | None,
    target: Target,
) -> list[tiles.WarpTile]:
    even = tiles.for_even_spread(*sizes[:2], target) if is_mxfp4 else []
    if is_plain:
        return [*dict.fromkeys(even + tiles.for_staged(*sizes, target))]
    whole = [*dict.fromkeys(even + tiles.for_staged_whole(*sizes, target))][:3]
    if holding.is_needed(joined):
        return holding.fitting(whole, *sizes, target)
    return tiles.whole_first(whole, tiles.for_staged(*sizes, target))


def _launch(call: launching.Call, target: Target, tile: list[int]) -> None:
    m, is_mxfp4 = len(call.x), call.format.tables is None
    if m > (_MOST_MXFP4_ROWS if is_mxfp4 else _MOST_CODE_BOOK_ROWS) and not tile:
        return triton_kernel.launch(call, target, tile)
    chosen = tile or _tiles(call.sizes, is_mxfp4, call.is_plain, call.joined, target)[0]
    bm, bn, along_k, along_n, stages, splits = chosen = tiles.WarpTile(*chosen)
    widths = (sum(call.widths),) if call.gated and splits == 1 else call.widths
    pace = pacing.of(chosen, widths, call.sizes[2], is_mxfp4, target)
    call.launch(
        linear_4bit_staged_kernel,
        target,
        BM=bm,
        BN=bn,
        ALONG_K=along_k,
        ALONG_N=along_n,
        STAGES=stages,
        SPLITS=splits,
        across=sum(pace.counts.value),
        hurries=is_mxfp4,
        PACE=pace,
        **holding.arguments(call.joined, m, call.total),
        num_warps=along_k * along_n,
    )


class StagedLinear4bit(launching.DecodingKernel):
    name = "gluon.linear_4bit"
    parts = parts.ALL
    op = staticmethod(launching.as_op("gluon_linear_4bit", _launch))

    def is_relevant(self, problem: Linear4bit, target: Target) -> bool:
        return target.vendor == "nvidia"

    def refusal(self, problem: Linear4bit, target: Target) -> str | None:
        if target.family != "sm_90":
            return f"its layouts are for sm_90, not {target.name}"
        weight, k, multiple, most = problem.weights[0], problem.x.shape[1], 128, _MOST_MXFP4_ROWS
        if isinstance(weight, CodeBookWeight):
            if weight.block != 64:
                return f"the blocks have {weight.block} elements, not 64"
            multiple, most = 128 if weight.absmax_book is None else 256, _MOST_CODE_BOOK_ROWS
        if k % multiple:
            return f"K={k} is not a multiple of {multiple}"
        reason = launching.why_too_many_rows(problem, most)
        reason = reason or super().refusal(problem, target) or why_no_gluon()
        return reason or holding.why_not(self, problem, target)

    def tiles(self, problem: Linear4bit, target: Target) -> Sequence[Tile]:
        is_mxfp4 = not isinstance(problem.weights[0], CodeBookWeight)
        return _tiles(problem.sizes, is_mxfp4, problem.is_plain, problem.joined, target)
