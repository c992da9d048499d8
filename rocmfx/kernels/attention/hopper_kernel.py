"""Flash attention in Gluon for NVIDIA's Hopper GPUs. `flash.py` states the contract.

The last stride of Q, K and V must be 1 and the others multiples of 8, for the copy engine (TMA).

One workgroup stays on each multiprocessor. A single warp takes jobs from a shared counter, since
masks make them uneven, and feeds tiles through shared memory to two warpgroups, which own 64 rows
each. A warpgroup starts the products of one tile before it finishes the softmax of the last.
"""

from collections.abc import Sequence

import torch

from rocmfx import _triton
from rocmfx._triton.gluon_language import TensorDescriptor, gl, gluon, hopper, mbarrier
from rocmfx.kernels import ring
from rocmfx.kernels.attention import rules, steps, tiles
from rocmfx.kernels.attention.flash import Arguments, Flash, flash_op
from rocmfx.kernels.attention.specialisation import Tile
from rocmfx.kernels.attention.views import View, on_boundary
from rocmfx.kernels.base import why_no_gluon
from rocmfx.problems.attention import Attention
from rocmfx.targets import Target

ROWS = gl.constexpr(64)  # of one warpgroup's matrix instruction
UPPER, LOWER = gl.constexpr(0), gl.constexpr(1)


@gluon.jit
def allocate_board() -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.int32, [5, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def post(board: gl.shared_memory_descriptor, numbers: gl.tuple) -> None:
    """Write a job's numbers to shared memory, where the warpgroups read them with `posted`."""
    for i in gl.static_range(len(numbers)):
        board.index(i).store(
            gl.full([1], numbers[i], gl.int32, gl.BlockedLayout([1], [32], [1], [0]))
        )


@gluon.jit
def posted(board: gl.shared_memory_descriptor, i: gl.constexpr) -> gl.tensor:
    return gl.sum(board.index(i).load(gl.BlockedLayout([1], [32], [4], [0])), 0)


@gluon.jit
def next_job(job: gl.tensor, counter: gl.tuple) -> gl.tensor:
    if len(counter) > 0:
        job = gl.atomic_add(counter[0], 1, sem="relaxed")
    return job + gl.num_programs(0)


@gluon.jit
def _produce(
    counter: gl.tuple,
    sources: gl.tuple,
    rings: gl.tuple,
    board: gl.shared_memory_descriptor,
    summary: gl.tuple,
    sizes: gl.tuple,
    jobs: int,
    S: gl.constexpr,
) -> None:
    """The single warp: take jobs, and copy their tiles of Q, K and V into the rings."""
    q, k, v = sources
    queries, keys, values = rings
    job, done, turn = gl.program_id(0), 0, 0
    while job < jobs:
        batch, head, block = steps.locate(job, sizes, S)
        route, _, plain, last = steps.key_range(summary, batch, head, block, sizes, S)
        start, shared = steps.tile_at(route, 0) * S.keys, head // sizes[2]
        ring.fill(keys, turn, k, batch, shared, start)
        ring.await_empty(queries, done)  # both warpgroups have read the board
        post(board, (last, plain, batch, head, block))
        ring.fill(queries, done, q, batch, head, block * S.rows)
        for step in range(1, last):
            following = steps.tile_at(route, step) * S.keys
            ring.fill(keys, turn + step, k, batch, shared, following)
            ring.fill(values, turn + step - 1, v, batch, shared, start)
            start = following
        job = next_job(job, counter)
        ring.fill(values, turn + last - 1, v, batch, shared, start)
        done, turn = done + 1, turn + last
    ring.await_empty(queries, done)
    post(board, (done * 0,))  # a job with no steps is the end
    mbarrier.arrive(queries[1].index(0))


@gluon.constexpr_function
def accumulator(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def start_scores(q: gl.shared_memory_descriptor, k: gl.shared_memory_descriptor) -> gl.tensor:
    KEYS: gl.constexpr = k.shape[0]
    unused = gl.zeros([ROWS, KEYS], gl.float32, accumulator(KEYS))
    return hopper.warpgroup_mma(q, k.permute([1, 0]), unused, use_acc=False, is_async=True)


@gluon.jit
def _softmax(
    pending: gl.tensor,
    peak: gl.tensor,
    work: gl.tuple,
    turn: gl.tensor,
    step: gl.tensor,
    LATER: gl.constexpr,
    EDIT: gl.constexpr,
    S: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    """Wait for the scores, and return their weights and the new maximum.

    LATER is the number of products started after them, which may stay in flight.
    """
    keys, route, terms, place, n_keys, scale, softcap = work
    if EDIT:
        key = gl.arange(0, S.keys, gl.SliceLayout(0, accumulator(S.keys)))[None, :]
        key += steps.tile_at(route, step) * S.keys
        read = steps.read_terms(terms, place, key, n_keys, S)
    products = hopper.warpgroup_mma_wait(LATER, [pending])
    ring.release(keys, turn + step)
    products, unit = steps.scaled(products, scale, softcap, S)
    if EDIT:
        return steps.edited_weights(
            steps.edited(products * unit, read, place[2], key, n_keys, S), peak
        )
    else:
        return steps.plain_weights(products, unit, peak)


@gluon.jit
def operand(weights: gl.tensor, like: gl.shared_memory_descriptor) -> gl.tensor:
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, accumulator(like.shape[4]), 2)
    return gl.convert_layout(weights.to(like.dtype), LAYOUT)


@gluon.jit
def _by_row(numbers: gl.tensor, acc: gl.tensor) -> gl.tensor:
    return gl.convert_layout(numbers, gl.SliceLayout(1, acc.type.layout))


@gluon.jit
def _visit(
    state: gl.tuple,
    q: gl.shared_memory_descriptor,
    values: gl.tuple,
    work: gl.tuple,
    turn: gl.tensor,
    first: gl.tensor,
    last: gl.tensor,
    EDIT: gl.constexpr,
    S: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    acc, peak, total, weights = state
    for step in range(first, last):
        ring.await_full(work[0], turn + step)
        scores = start_scores(q, ring.tile(work[0], turn + step))
        pending = hopper.warpgroup_mma(
            weights, ring.tile(values, turn + step - 1), acc, is_async=True
        )
        following, new_peak = _softmax(scores, peak, work, turn, step, 1, EDIT, S)
        decay = steps.decay(peak, new_peak)
        peak, total = new_peak, total * decay + gl.sum(following, 1)
        # This wait is a loop, across which the assembler cannot move the next above the softmax.
        ring.await_full(values, turn + step)
        acc, weights, total = hopper.warpgroup_mma_wait(0, [pending, weights, total])
        ring.release(values, turn + step - 1)
        acc *= _by_row(decay, acc)[:, None]
        weights = operand(following, values[0])
    return acc, peak, total, weights


@gluon.jit
def store(
    out: gl.tuple, acc: gl.tensor, place: gl.tuple, SIZE: gl.constexpr, S: gl.constexpr
) -> None:
    """Write a warpgroup's rows. `place` is their batch, head and first row, and the rows in all."""
    batch, head, top, count = place
    WIDTH: gl.constexpr = acc.shape[1]
    ACROSS: gl.constexpr = min(WIDTH // 8, 8)
    STORED: gl.constexpr = gl.BlockedLayout([1, 8], [32 // ACROSS, ACROSS], [4, 1], [1, 0])
    result = gl.convert_layout(acc.to(out[0].dtype.element_ty), STORED)
    row = top + gl.arange(0, ROWS, gl.SliceLayout(1, STORED))[:, None]
    column = gl.arange(0, WIDTH, gl.SliceLayout(0, STORED))[None, :]
    packed = out[0], out[1], out[2], out[3], 1
    pointers = steps.address(steps.aligned(packed, S), batch, head, row, column, S)
    gl.store(pointers, result, (row < count) & (column < SIZE))


@gluon.jit
def _consume(
    out: gl.tuple,
    rings: gl.tuple,
    board: gl.shared_memory_descriptor,
    terms: gl.tuple,
    sinks: gl.tuple,
    summary: gl.tuple,
    sizes: gl.tuple,
    scale: float,
    softcap: float,
    HALF: gl.constexpr,
    S: gl.constexpr,
) -> None:
    """A warpgroup: compute and store one half of each job's rows."""
    SCORES: gl.constexpr = accumulator(S.keys)
    queries, keys, values = rings
    n_queries, n_keys = sizes[3], sizes[4]
    done, turn = 0, 0
    ring.await_full(queries, done)
    q = ring.tile(queries, done).slice(HALF * ROWS, ROWS)
    last = posted(board, 0)
    while last > 0:
        plain, batch = posted(board, 1), posted(board, 2)
        head, block = posted(board, 3), posted(board, 4)
        top = block * S.rows + HALF * ROWS
        query = gl.minimum(top + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES)), n_queries - 1)
        route = steps.route_of(summary, batch, head, block)
        work = keys, route, terms, (batch, head, query[:, None]), n_keys, scale, softcap

        peak = gl.full([ROWS], steps.LOWEST, gl.float32, gl.SliceLayout(1, SCORES))
        ring.await_full(keys, turn)
        k = ring.tile(keys, turn)
        if (len(S.edits) > 0 or S.causal or S.ragged) and plain == 0:
            weights, peak = _softmax(start_scores(q, k), peak, work, turn, plain, 0, True, S)
        else:
            weights, peak = _softmax(start_scores(q, k), peak, work, turn, 0, 0, False, S)
        ring.await_full(values, turn)
        acc = gl.zeros([ROWS, S.width_v], gl.float32, accumulator(S.width_v))
        state = acc, peak, gl.sum(weights, 1), operand(weights, values[0])
        state = _visit(state, q, values, work, turn, 1, plain, False, S)
        if len(S.edits) > 0 or S.causal or S.ragged:
            state = _visit(state, q, values, work, turn, gl.maximum(plain, 1), last, True, S)
        ring.release(queries, done)
        acc, peak, total, weights = state
        done, turn = done + 1, turn + last
        acc = hopper.warpgroup_mma(weights, ring.tile(values, turn - 1), acc)
        ring.release(values, turn - 1)

        if len(sinks) > 0:
            total = steps.with_sink(total, peak, sinks, (batch, head, query), S)
        if len(out[4]) > 0:  # the log-sums
            live = top + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES)) < n_queries
            steps.keep(out[4], peak, total, (batch, head, query), live, S)
        acc = steps.normalised(acc, _by_row(total, acc)[:, None], S.zero_empty_rows)
        store(out, acc, (batch, head, top, n_queries), S.size_v, S)
        ring.await_full(queries, done)
        last = posted(board, 0)


@gluon.jit
def _attention(
    Out: gl.tensor,
    out_strides: gl.tuple,
    log_sums: gl.tuple,
    counter: gl.tuple,
    q: gl.tensor,
    k: gl.tensor,
    v: gl.tensor,
    terms: gl.tuple,
    sinks: gl.tuple,
    summary: gl.tuple,
    sizes: gl.tuple,
    jobs: int,
    scale: float,
    softcap: float,
    S: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    rings = ring.allocate(q, 1, 2), ring.allocate(k, STAGES, 2), ring.allocate(v, STAGES, 2)
    board = allocate_board()
    hopper.fence_async_shared()
    out = Out, out_strides[0], out_strides[1], out_strides[2], log_sums
    gl.warp_specialize(
        [
            (
                _consume,
                (out, rings, board, terms, sinks, summary, sizes, scale, softcap, UPPER, S),
            ),
            (
                _consume,
                (out, rings, board, terms, sinks, summary, sizes, scale, softcap, LOWER, S),
            ),
            (_produce, (counter, (q, k, v), rings, board, summary, sizes, jobs, S)),
        ],
        [4, 1],
        [232, 40],  # registers: the three partitions share 504 a thread
    )


def described(given: View, rows: int, width: int) -> TensorDescriptor:
    tensor, *strides = on_boundary(given)
    # Only an axis of size 1 can have a stride that is out of line, and there it is never used.
    strides = [step & -8 for step in strides[:3]] + [1]
    return ring.described(tensor, tensor.shape, strides, rows, width)


def _start(grid: tuple[int, int], a: Arguments, target: Target, tile: Tile) -> None:
    width, width_v = a.S.width.value, a.S.width_v.value
    q, k = described(a.q, tile.rows, width), described(a.k, tile.keys, width)
    v = described(a.v, tile.keys, width_v)
    is_uneven = (a.summary or a.S.causal.value) and grid[0] > target.compute_units
    counter = (a.Out.new_zeros(1, dtype=torch.int32),) if is_uneven else ()
    _triton.launch(
        _attention,
        (min(grid[0], target.compute_units),),
        a.Out,
        out_strides=a.out_strides,
        log_sums=a.log_sums,
        counter=counter,
        q=q,
        k=k,
        v=v,
        terms=a.terms,
        sinks=a.sinks,
        summary=a.summary,
        sizes=a.sizes,
        jobs=grid[0],
        scale=a.scale,
        softcap=a.softcap,
        S=a.S,
        STAGES=tile.stages,
        num_warps=4,
    )


class HopperAttention(Flash):
    name = "gluon.attention_hopper"
    op = flash_op("attention_hopper", _start)
    keeping_op = flash_op("attention_hopper_keeping", _start, keeps=True)

    def is_relevant(self, problem: Attention, target: Target) -> bool:
        return target.warpgroups and problem.table is None and not rules.is_decoding(problem)

    def refusal(self, problem: Attention, target: Target) -> str | None:
        if not self.is_relevant(problem, target):
            return "it serves many queries and unpaged keys, on sm_90"
        if problem.factor is not None:
            return "it takes the scale only as a number"
        reason = super().refusal(problem, target) or why_no_gluon()
        return reason or rules.why_unaligned(Q=problem.q, K=problem.k, V=problem.v)

    def why_not_timed(self, problem: Attention, target: Target) -> str | None:
        if problem.n_keys * tiles.width_of(problem) <= 2**15:
            return f"{problem.n_keys} keys are too few to fill its pipeline"
        return None

    def tiles(self, problem: Attention, target: Target) -> Sequence[Tile]:
        return [tiles.HOPPER[tiles.width_of(problem)]]
