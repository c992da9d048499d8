"""Few rows, with no shared memory on the way: from global memory to the matrix unit's registers.

It gives what the Triton kernel gives, but for the order of the sum. That one sends its decoded
weights through LDS on AMD. Here each lane loads 32 neighbouring codes in one 128-bit load, and
decodes them under their one scale into the registers that MFMA, WMMA or `mma` reads. Waves split K,
and meet only to add their sums.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from rocmfx._triton.gluon_language import gl, gluon
from rocmfx.kernels import matrix, overlap, parts
from rocmfx.kernels.base import Tile, why_no_gluon
from rocmfx.kernels.constants import Constants
from rocmfx.kernels.linear_4bit import (
    decode,
    epilogue,
    finishing,
    formats,
    holding,
    launching,
    siblings,
    tiles,
    triton_kernel,
)
from rocmfx.problems.linear_4bit import CodeBookWeight, Linear4bit
from rocmfx.problems.parts import Joined
from rocmfx.targets import Target

_MOST_ROWS = 32


class _Layouts(NamedTuple):
    unit: str | None  # with `version`, the target's matrix instruction
    version: int
    width: int  # the neighbours along K that a lane gives to it
    lanes: int
    sums: Any  # of `[waves, N, M]`
    words: Any  # of `[waves, N, 4 spans of K, 4 words]`
    inputs: Any  # of `[waves, M, 4 spans of K, 32 elements]`
    held: Any  # `inputs` as `[M, K of a step]`
    banks: Any  # of x in LDS
    in_place: bool  # whether each lane decodes the very weights that it gives to the product


@functools.cache
def _layouts(target: Target, rows: int, waves: int) -> Any:
    """The constants of a `_Layouts`."""
    grid, order = [waves, 1, 1], [3, 1, 2, 0]
    if target.matrix_unit == "mfma":
        shape = [16, 16, target.matrix_depth]
        sums = gl.amd.AMDMFMALayout(target.matrix_version, shape, False, grid)
        lanes, width = [1, 16, 4, 1], target.matrix_depth // 4
    elif target.matrix_unit == "wmma":
        sums = matrix.wmma_layout(target, False, grid)
        lanes, width = [1, 16, 2, 1], matrix.wmma_width(target)
    else:
        sums = gl.NVMMADistributedLayout([2, 0], grid, [1, 16, 8])
        lanes, width, order = [1, 8, 4, 1], 2, [3, 2, 1, 0]
    # On RDNA 3 both halves of a wave give the whole operand. Each loads all of x, but decodes only
    # half of the weights, since swapping them costs less than decoding them twice.
    is_doubled = width == 16
    chosen = _Layouts(
        unit=target.matrix_unit,
        version=target.matrix_version,
        width=width,
        lanes=target.lanes,
        sums=sums,
        words=gl.BlockedLayout([1, 1, 1, 4], lanes, [*grid, 1], order),
        inputs=gl.BlockedLayout([1, 1, 4 if is_doubled else 1, 32], lanes, [*grid, 1], order),
        held=_held_layout(target, rows, waves, lanes, is_doubled),
        banks=gl.SwizzledSharedLayout(8, 1, 8, [1, 0]),
        in_place=not is_doubled,
    )
    return Constants(chosen)


def _held_layout(target: Target, rows: int, waves: int, lanes: list[int], is_doubled: bool) -> Any:
    def doublings(first: int, end: int) -> list[int]:
        return [first << i for i in range((end // first).bit_length() - 1)]

    down = [[m, 0] for m in doublings(1, lanes[1])]
    along = [[0, 0 if is_doubled else k] for k in doublings(32, 32 * lanes[2])]
    own = [[0, k] for k in doublings(1, 128) if [0, k] not in along]
    return gl.DistributedLinearLayout(
        own + [[m, 0] for m in doublings(lanes[1], rows)],
        along + down if target.vendor == "nvidia" else down + along,
        [[0, k] for k in doublings(128, 128 * waves)],
        [],
        [rows, 128 * waves],
    )


@gluon.jit
def _along(SIZE: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Indices along one of four axes."""
    if AXIS == 0:
        at = gl.arange(0, SIZE, gl.SliceLayout(1, gl.SliceLayout(2, gl.SliceLayout(3, LAYOUT))))
        return at[:, None, None, None]
    elif AXIS == 1:
        at = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(2, gl.SliceLayout(3, LAYOUT))))
        return at[None, :, None, None]
    elif AXIS == 2:
        at = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(1, gl.SliceLayout(3, LAYOUT))))
        return at[None, None, :, None]
    else:
        at = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT))))
        return at[None, None, None, :]


@gluon.jit
def _rows(tile: gl.tensor) -> gl.tensor:
    return tile.reshape(tile.shape[0] * tile.shape[1], 4 * tile.shape[3])


@gluon.jit
def _operand(tile: gl.tensor, WAVES: gl.constexpr, WIDTH: gl.constexpr) -> gl.tensor:
    """`[waves, rows, 128]`, with K in the order in which the matrix unit deals it to lanes.

    A sum does not care about that order, so long as both operands have it. No data moves.
    """
    ROWS: gl.constexpr = tile.shape[0] // WAVES
    by_lane = tile.reshape(WAVES, ROWS, 4, 32 // WIDTH, WIDTH).permute(0, 1, 3, 2, 4)
    return by_lane.reshape(WAVES, ROWS, 128)


@gluon.jit
def _fetch(
    source: gl.tuple, span: gl.tensor, K: gl.constexpr, FORMAT: gl.constexpr, RAGGED: gl.constexpr
) -> gl.tuple:
    """Each lane's codes and scale, for the run of 32 elements of K that `span` counts to."""
    words, scales, n, quarter = source
    inside = span < K // 32
    codes = formats.load(words + n * (K // 8) + span * 4 + quarter, inside, RAGGED)
    block = (gl.where(inside, span, 0) if RAGGED else span) // (FORMAT.block // 32)
    at = formats.scale_offsets(n, block, K // FORMAT.block, FORMAT.swizzled)
    return codes, formats.load(scales + at, inside, RAGGED), at


@gluon.jit(do_not_specialize=["rows"])
def linear_4bit_direct_kernel(
    x: gl.tensor, words: gl.tuple, scales: gl.tuple, nested: gl.tuple, outs: gl.tuple,
    biases: gl.tuple, Lowered: gl.tuple, Ups: gl.tuple, Residuals: gl.tuple, rows: int,
    WIDTHS: gl.constexpr, RANKS: gl.constexpr, ACTIVATION: gl.constexpr, GATED: gl.constexpr,
    K: gl.constexpr, FORMAT: gl.constexpr, BM: gl.constexpr, BN: gl.constexpr, SPLITS: gl.constexpr,
    Before: gl.tuple, Total: gl.tensor, S: gl.constexpr, HELD: gl.constexpr,
    AHEAD: gl.constexpr, L: gl.constexpr, PTX: gl.constexpr, NATIVE: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:  # fmt: skip
    DTYPE: gl.constexpr = x.dtype.element_ty
    TABLES: gl.constexpr = FORMAT.tables
    WAVES: gl.constexpr = gl.num_warps()
    SUMS: gl.constexpr = L.sums
    WORDS: gl.constexpr = L.words
    INPUTS: gl.constexpr = L.inputs
    WIDTH: gl.constexpr = L.width
    TURN: gl.constexpr = 128 * WAVES * AHEAD * SPLITS
    STEPS: gl.constexpr = (K + TURN - 1) // TURN * AHEAD
    RAGGED: gl.constexpr = K % TURN != 0
    spot = siblings.place(WIDTHS, GATED, BM, BN, 1)
    first_row = spot[0]
    first_span = gl.program_id(1) * (STEPS * WAVES * 4)

    n, which = siblings.outputs(_along(BN, 1, WORDS), spot, BN, GATED)
    span = first_span + _along(WAVES, 0, WORDS) * 4 + _along(4, 2, WORDS)
    source = siblings.chosen(words, which), siblings.chosen(scales, which), n, _along(4, 3, WORDS)
    nested = siblings.chosen_nested(nested, which)
    k = (first_span + _along(WAVES, 0, INPUTS) * 4 + _along(4, 2, INPUTS)) * 32
    x += first_row * K
    # Rows past the end repeat the last, which keeps their masks out of the loop.
    m = gl.minimum(_along(BM, 1, INPUTS), (rows - first_row - 1).to(gl.int32))
    x_offsets = m * K + k + _along(32, 3, INPUTS)
    if TABLES is not None:
        tables = decode.tables_in_registers(TABLES, PTX)
    overlap.wait(OVERLAP)

    queue: gl.tuple = ()
    for early in gl.static_range(AHEAD):
        queue += (_fetch(source, span + early * WAVES * 4, K, FORMAT, RAGGED),)
    if HELD:
        held = gl.allocate_shared_memory(DTYPE, [STEPS, HELD, 128 * WAVES], L.banks)
        holding.fill(held, x, Before, Total, rows, K, S, L.lanes)
    total = gl.zeros((WAVES, BN, BM), gl.float32, SUMS)
    for turn in range(0, STEPS, AHEAD):
        for i in gl.static_range(AHEAD):  # unrolled, so that the queue turns without moves
            if HELD:
                by_wave = holding.load(held, turn + i, BM, L.held).reshape(BM, WAVES, 4, 32)
                inputs = _rows(by_wave.permute(1, 0, 2, 3))
            else:
                start = (turn + i) * WAVES * 128
                inputs = _rows(formats.load(x + start + x_offsets, k + start < K, RAGGED))
            codes, stored, at = queue[0]
            later = gl.minimum(turn + i + AHEAD, STEPS - 1) * WAVES * 4
            queue = queue[1:] + (_fetch(source, span + later, K, FORMAT, RAGGED),)  # noqa: RUF005

            factors = stored.to(gl.int32) if TABLES is None else formats.absmax(stored, at, nested)
            codes, factors = _rows(codes), _rows(factors.broadcast_to(codes.shape))
            if TABLES is not None:
                weights = decode.code_book(codes, factors, tables, DTYPE, PTX, NATIVE)
            elif PTX:
                weights = decode.mxfp4_crossed(codes, factors, DTYPE, False)
                inputs = decode.crossed(inputs)
            else:
                weights = decode.mxfp4(codes, factors, DTYPE, NATIVE)
            left, right = _operand(weights, WAVES, WIDTH), _operand(inputs, WAVES, WIDTH)
            left = gl.convert_layout(left, gl.DotOperandLayout(0, SUMS, WIDTH), L.in_place)
            right = gl.convert_layout(
                right.permute(0, 2, 1), gl.DotOperandLayout(1, SUMS, WIDTH), True
            )
            total = matrix.product(left, right, total, L.unit, L.version)

    total, up, m, n = epilogue.totals(total, spot, rows, BM, L.lanes, GATED)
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
) -> list[tiles.DirectTile]:
    if is_plain:
        return tiles.for_direct(*sizes, target)
    whole = tiles.for_direct_whole(*sizes, is_mxfp4, target)
    if holding.is_needed(joined):
        return holding.fitting(whole, *sizes, target)
    return tiles.whole_first(whole, tiles.for_direct(*sizes, target))


def _launch(call: launching.Call, target: Target, tile: list[int]) -> None:
    if (m := len(call.x)) > _MOST_ROWS and not tile:
        return triton_kernel.launch(call, target, tile)
    is_mxfp4 = call.format.tables is None
    chosen = tile or _tiles(call.sizes, is_mxfp4, call.is_plain, call.joined, target)[0]
    bm, bn, waves, ahead, splits = chosen
    call.launch(
        linear_4bit_direct_kernel,
        target,
        BM=bm,
        BN=bn,
        AHEAD=ahead,
        SPLITS=splits,
        **holding.arguments(call.joined, m, call.total),
        L=_layouts(target, bm, waves),
        PTX=target.vendor == "nvidia",
        NATIVE=target.fp4_conversion,
        num_warps=waves,
    )


class DirectLinear4bit(launching.DecodingKernel):
    name = "gluon.linear_4bit_direct"
    uses_matrix_unit = True
    parts = parts.ALL
    op = staticmethod(launching.as_op("gluon_linear_4bit_direct", _launch))

    def is_relevant(self, problem: Linear4bit, target: Target) -> bool:
        return target.matrix_unit == "mfma" or target.is_rdna or target.family == "sm_90"

    def refusal(self, problem: Linear4bit, target: Target) -> str | None:
        if not self.is_relevant(problem, target):
            return f"it has no layouts for {target.name}"
        if problem.input_scale_mode and target.fp4_matrix:
            return f"{target.name} multiplies W4A4 without decoding it"
        reason = launching.why_too_many_rows(problem, _MOST_ROWS)
        reason = reason or super().refusal(problem, target) or why_no_gluon()
        return reason or holding.why_not(self, problem, target)

    def tiles(self, problem: Linear4bit, target: Target) -> Sequence[Tile]:
        is_mxfp4 = not isinstance(problem.weights[0], CodeBookWeight)
        return _tiles(problem.sizes, is_mxfp4, problem.is_plain, problem.joined, target)
