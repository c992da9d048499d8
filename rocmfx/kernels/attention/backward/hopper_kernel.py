"""The sweeps in Gluon for NVIDIA's Hopper GPUs. `flash.py` states the contract.

As in the forward, the rows of Q, K and V must be aligned, one workgroup stays on each
multiprocessor, and a single warp takes jobs and feeds two warpgroups, which own 64 rows each. While
one works out its weights, the other's products keep the matrix units busy.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from rocmfx import _triton
from rocmfx._triton.gluon_language import TensorDescriptor, gl, gluon, hopper, mbarrier, tma
from rocmfx.kernels import ring
from rocmfx.kernels.attention import hopper_kernel as forward
from rocmfx.kernels.attention import steps
from rocmfx.kernels.attention.backward import notes, sweeps, tiles
from rocmfx.kernels.attention.backward.flash import Arguments, FlashBackward, sweep_op
from rocmfx.kernels.attention.backward.plan import Plan
from rocmfx.kernels.attention.hopper_kernel import LOWER, ROWS, UPPER, accumulator
from rocmfx.kernels.attention.tiles import width_of
from rocmfx.problems.attention import AttentionGradients
from rocmfx.targets import Target


@gluon.jit
def _feed(
    feed: gl.tuple,
    job: gl.tuple,
    step: gl.tensor,
    sizes: gl.tuple,
    S: gl.constexpr,
    W: gl.constexpr,
) -> None:
    """Copy one step's tiles into their rings. A sweep by key gets the queries' notes too."""
    other, flat_notes, length, rings, noted = feed
    route, batch, head, turn = job
    start, head = sweeps.start_at(route, step, sizes, W), sweeps.head_at(head, step, sizes, W)
    turn += step
    ring.fill(rings[0], turn, other[0], batch, head, start)
    ring.fill(rings[1], turn, other[1], batch, head, start)
    if W.by_key:
        KINDS: gl.constexpr = notes.KINDS if W.absorbs else notes.SHIFT + 1
        stage = turn % rings[0][0].shape[0]
        full, first = rings[0][1].index(stage), (batch * sizes[1] + head) * notes.KINDS
        mbarrier.expect(full, KINDS * W.other * 4)
        for kind in gl.static_range(KINDS):
            buffer = noted.index(stage * notes.KINDS + kind)
            tma.async_copy_global_to_shared(
                flat_notes, [(first + kind) * length + start], full, buffer
            )


@gluon.jit
def _produce(
    counter: gl.tuple,
    own: gl.tuple,
    held: gl.tuple,
    feed: gl.tuple,
    board: gl.shared_memory_descriptor,
    summary: gl.tuple,
    sizes: gl.tuple,
    jobs: int,
    S: gl.constexpr,
    W: gl.constexpr,
) -> None:
    """The single warp: take jobs, and copy their tiles into the rings."""
    job, done, turn = gl.program_id(0), 0, 0
    while job < jobs:
        batch, head, block = sweeps.locate(job, sizes, S, W)
        route, plain, last = sweeps.span(summary, batch, head, block, sizes, S, W)
        _feed(feed, (route, batch, head, turn), turn * 0, sizes, S, W)
        ring.await_empty(held[0], done)  # both warpgroups have read the board
        forward.post(board, (last, plain, batch, head, block))
        ring.fill(held[0], done, own[0], batch, head, block * W.own)
        ring.fill(held[1], done, own[1], batch, head, block * W.own)
        for step in range(1, last):
            _feed(feed, (route, batch, head, turn), step, sizes, S, W)
        job = forward.next_job(job, counter)
        done, turn = done + 1, turn + last
    ring.await_empty(held[0], done)
    forward.post(board, (done * 0,))  # a job with no steps is the end
    for _ in gl.static_range(2):  # for each of the two copies
        mbarrier.arrive(held[0][1].index(0))


@gluon.jit
def _note(work: gl.tuple, turn: gl.tensor, KIND: gl.constexpr, W: gl.constexpr) -> gl.tensor:
    """One of the notes on a step's queries, which broadcasts to its scores."""
    noted = work[0]
    if W.by_key:
        buffer = noted.index(turn * notes.KINDS % noted.shape[0] + KIND)
        return buffer.load(gl.SliceLayout(0, accumulator(W.other)))[None, :]
    else:
        return noted[KIND]


@gluon.jit
def _visit(
    sums: gl.tuple,
    held: gl.tuple,
    rings: gl.tuple,
    work: gl.tuple,
    first: gl.tensor,
    last: gl.tensor,
    EDIT: gl.constexpr,
    S: gl.constexpr,
    W: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    """Add the steps from `first` to `last` to the sums. With EDIT, their tiles are edited ones."""
    of_scores, of_values = sums
    _, route, terms, batch, own_head, own, begun, sizes, scale, softcap = work
    # Until the terms have been applied, they take the registers of the second product.
    LATE: gl.constexpr = EDIT and len(S.edits) > 0
    for step in range(first, last):
        turn, read = begun + step, ()
        if EDIT:
            row = gl.arange(0, W.other, gl.SliceLayout(0, accumulator(W.other)))[None, :]
            row += sweeps.start_at(route, step, sizes, W)
            if W.by_key:
                head, query, key = sweeps.head_at(own_head, step, sizes, W), row, own
            else:
                head, query, key = own_head, own, row
            if W.ragged or not W.by_key:
                query = gl.minimum(query, sizes[3] - 1)
            read = steps.read_terms(terms, (batch, head, query), key, sizes[4], S)
        ring.await_full(rings[0], turn)
        met, paired = ring.tile(rings[0], turn), ring.tile(rings[1], turn)
        products = forward.start_scores(held[0], met)
        if W.of_scores and not LATE:
            second = forward.start_scores(held[1], paired)
        products = hopper.warpgroup_mma_wait(1 if W.of_scores and not LATE else 0, [products])
        products, unit = steps.scaled(products, scale, softcap, S)
        if EDIT:
            scores, unit = steps.edited(products * unit, read, query, key, sizes[4], S), 1.0
        else:
            scores = products
        if W.of_scores and LATE:
            second = forward.start_scores(held[1], paired)
        if EDIT and W.absorbs:
            log_sum = _note(work, turn, notes.PEAK, W), _note(work, turn, notes.LOG_TOTAL, W)
        else:
            log_sum = (_note(work, turn, notes.SHIFT, W),)  # type: ignore[assignment]
        weights = sweeps.weights(scores, unit, log_sum)

        if W.of_values:
            narrow = forward.operand(weights, rings[1][0])
            pending_values = hopper.warpgroup_mma(narrow, paired, of_values, is_async=True)
        if W.of_scores:
            slopes = sweeps.slopes(weights, products, read, S)
            second, slopes = hopper.warpgroup_mma_wait(1 if W.of_values else 0, [second, slopes])
            slopes *= second - _note(work, turn, notes.MEAN, W)
            gradient = forward.operand(slopes, rings[0][0])
            pending = hopper.warpgroup_mma(gradient, met, of_scores, is_async=True)
            of_scores, gradient = hopper.warpgroup_mma_wait(0, [pending, gradient])
        if W.of_values:
            of_values, narrow = hopper.warpgroup_mma_wait(0, [pending_values, narrow])
        ring.release(rings[0], turn)
    return of_scores, of_values


@gluon.jit
def _consume(
    outs: gl.tuple,
    own_rings: gl.tuple,
    rings: gl.tuple,
    noted: gl.tuple,
    board: gl.shared_memory_descriptor,
    given: gl.tuple,
    HALF: gl.constexpr,
    S: gl.constexpr,
    W: gl.constexpr,
) -> None:
    """A warpgroup: compute and store one half of each job's rows."""
    terms, summary, sizes, scale, softcap = given
    done, turn = 0, 0
    ring.await_full(own_rings[0], done)
    held = (
        ring.tile(own_rings[0], done).slice(HALF * ROWS, ROWS),
        ring.tile(own_rings[1], done).slice(HALF * ROWS, ROWS),
    )
    last = forward.posted(board, 0)
    while last > 0:
        plain, batch = forward.posted(board, 1), forward.posted(board, 2)
        head, block = forward.posted(board, 3), forward.posted(board, 4)
        top = block * W.own + HALF * ROWS
        row = top + gl.arange(0, ROWS, gl.SliceLayout(1, accumulator(W.other)))[:, None]
        if W.by_key:
            known = noted[1]
        else:
            known = ()
            for kind in gl.static_range(notes.KINDS):
                known += (sweeps.note(noted[0], batch, head, kind, row),)
        route = steps.route_of(summary, batch, head, block)
        work = known, route, terms, batch, head, row, turn, sizes, scale, softcap
        sums = (
            gl.zeros([ROWS, S.width], gl.float32, accumulator(S.width)),
            gl.zeros([ROWS, S.width_v], gl.float32, accumulator(S.width_v)),
        )
        if len(summary) > 0 or len(S.edits) == 0:
            sums = _visit(sums, held, rings, work, 0, plain, False, S, W)
        if W.edits:
            sums = _visit(sums, held, rings, work, plain, last, True, S, W)
        ring.release(own_rings[0], done)
        done, turn = done + 1, turn + last

        place = batch, head, top, sizes[4] if W.by_key else sizes[3]
        if W.of_scores:
            forward.store(outs[0], sums[0] * scale, place, S.size, S)
        if W.of_values:
            forward.store(outs[len(outs) - 1], sums[1], place, S.size_v, S)
        ring.await_full(own_rings[0], done)
        last = forward.posted(board, 0)


@gluon.jit
def _pair(sources: gl.tuple, STAGES: gl.constexpr, SOURCES: gl.constexpr) -> tuple[gl.tuple, ...]:
    """Two rings that turn together."""
    first = ring.allocate(sources[0], STAGES, 2, SOURCES)
    return first, (ring.buffers_for(sources[1], STAGES), first[1], first[2])


@gluon.jit
def _sweep(
    First: gl.tensor,
    outs: gl.tuple,
    counter: gl.tuple,
    own_first: gl.tensor,
    own_second: gl.tensor,
    other_first: gl.tensor,
    other_second: gl.tensor,
    flat_notes: gl.tensor,
    noted: gl.tuple,
    terms: gl.tuple,
    summary: gl.tuple,
    sizes: gl.tuple,
    jobs: int,
    scale: float,
    softcap: float,
    S: gl.constexpr,
    W: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    own, other = (own_first, own_second), (other_first, other_second)
    held, rings = _pair(own, 1, 2), _pair(other, STAGES, 3 if W.by_key else 2)
    buffers = gl.allocate_shared_memory(
        gl.float32, [STAGES * notes.KINDS, W.other], flat_notes.layout
    )
    board = forward.allocate_board()
    hopper.fence_async_shared()
    feed = other, flat_notes, noted[3], rings, buffers
    given = terms, summary, sizes, scale, softcap
    gl.warp_specialize(
        [
            (_consume, (outs, held, rings, (noted, buffers), board, given, UPPER, S, W)),
            (_consume, (outs, held, rings, (noted, buffers), board, given, LOWER, S, W)),
            (_produce, (counter, own, held, feed, board, summary, sizes, jobs, S, W)),
        ],
        [4, 1],
        [232, 40],  # registers: the three partitions share 504 a thread
    )


def _flat(noted: Tensor, count: int) -> TensorDescriptor:
    """The notes as one long row, which is read `count` numbers at a time."""
    return TensorDescriptor(
        noted, [noted.numel()], [1], [count], gl.NVMMASharedLayout(0, 32, rank=1)
    )


def _start(plan: Plan, gradients: list[Tensor], a: Arguments) -> None:
    widths, units = (plan.S.width.value, plan.S.width_v.value), plan.target.compute_units
    own, other = (
        [forward.described(view, rows.value, width) for view, width in zip(views, widths)]
        for views, rows in ((a.own, plan.W.own), (a.other, plan.W.other))
    )
    is_uneven = (a.summary or plan.S.causal.value) and plan.jobs > units
    _triton.launch(
        _sweep,
        (min(plan.jobs, units),),
        gradients[0],
        tuple((x, *x.stride()[:3]) for x in gradients),
        (gradients[0].new_zeros(1, dtype=torch.int32),) if is_uneven else (),
        *own,
        *other,
        _flat(a.noted[0], plan.W.other.value),
        noted=a.noted,
        terms=a.terms,
        summary=a.summary,
        sizes=a.sizes,
        jobs=plan.jobs,
        scale=a.scale,
        softcap=a.softcap,
        S=plan.S,
        W=plan.W,
        STAGES=plan.tile.stages,
        num_warps=4,
    )


class HopperAttentionBackward(FlashBackward):
    name = "gluon.attention_backward_hopper"
    op = sweep_op("attention_backward_hopper", _start)

    def is_relevant(self, problem: AttentionGradients, target: Target) -> bool:
        return forward.HopperAttention().is_relevant(problem.forward, target)

    def refusal(self, problem: AttentionGradients, target: Target) -> str | None:
        return forward.HopperAttention().refusal(problem.forward, target)

    def tiles(self, problem: AttentionGradients, target: Target) -> Sequence[tiles.Tiles]:
        return tiles.HOPPER[width_of(problem.forward)]
