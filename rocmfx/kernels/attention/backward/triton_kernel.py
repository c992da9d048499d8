"""The sweeps in Triton, for every GPU. `flash.py` states the contract; any strides will do."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rocmfx import _triton
from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels.attention import steps
from rocmfx.kernels.attention.backward import notes, sweeps, tiles
from rocmfx.kernels.attention.backward.flash import Arguments, FlashBackward, sweep_op
from rocmfx.kernels.attention.backward.plan import Plan
from rocmfx.kernels.attention.views import view
from rocmfx.problems.attention import AttentionGradients
from rocmfx.targets import Target


@triton.jit
def _visit(
    sums: tl.tuple,
    work: tl.tuple,
    route: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    EDIT: tl.constexpr,
    S: tl.constexpr,
    W: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Add the steps from `first` to `last` to the sums. With EDIT, their tiles are edited ones."""
    of_scores, of_values = sums
    held, other, noted, terms, factor, batch, own_head, own, sizes, scale, softcap = work
    n_queries, n_keys = sizes[3], sizes[4]
    count = n_queries if W.by_key else n_keys
    RAGGED: tl.constexpr = W.ragged and (EDIT or W.by_key)
    IN_PARTS: tl.constexpr = EDIT and W.absorbs
    if not W.by_key:
        log_sum = sweeps.log_sums(noted, batch, own_head, own[:, None], IN_PARTS)
        mean = sweeps.note(noted, batch, own_head, notes.MEAN, own[:, None])
    # Looking one step ahead keeps the summary's latency out of the loads' pipeline.
    coming = sweeps.start_at(route, tl.maximum(tl.minimum(first, last - 1), 0), sizes, W)
    for step in range(first, last):
        start = coming if route.dtype.is_ptr() else sweeps.start_at(route, step, sizes, W)
        coming = sweeps.start_at(route, tl.minimum(step + 1, last - 1), sizes, W)
        row = tl.multiple_of(start, W.other) + tl.arange(0, W.other)
        met_head = sweeps.head_at(own_head, step, sizes, W)
        if W.by_key:
            head, query, key = met_head, row[None, :], own[:, None]
            log_sum = sweeps.log_sums(noted, batch, head, query, IN_PARTS)
            mean = sweeps.note(noted, batch, head, notes.MEAN, query)
        else:
            head, query, key = own_head, own[:, None], row[None, :]
        if W.ragged or not W.by_key:
            query = tl.minimum(query, n_queries - 1)
        if len(factor) > 0:
            by_row = tl.load(steps.address(factor, batch, head, query, batch * 0, S)).to(tl.float32)
        else:
            by_row = 1.0

        rows = other[0], batch, met_head, row, count
        paired_rows = other[1], batch, met_head, row, count
        if W.depth > 0:
            products = sweeps.product(held[0], rows, S.size, W.depth, S)
        else:
            met = sweeps.load(rows, S.size, S.width, RAGGED, S)
            products = tl.dot(held[0], met.T)
        products, unit = steps.scaled(products, scale * by_row, softcap, S)
        if EDIT:
            read = steps.read_terms(terms, (batch, head, query), key, n_keys, S)
            scores = steps.edited(products * unit, read, query, key, n_keys, S)
            weights = sweeps.weights(scores, 1.0, log_sum)
        else:
            read = ()
            weights = sweeps.weights(products, unit, log_sum)
        paired = sweeps.load(paired_rows, S.size_v, S.width_v, RAGGED, S)
        if W.of_values:
            of_values = tl.dot(steps.narrowed(weights, paired.dtype, S), paired, of_values)
        if W.of_scores:
            if W.depth > 0:
                second = sweeps.product(held[1], paired_rows, S.size_v, W.depth, S)
                met = sweeps.load(rows, S.size, S.width, RAGGED, S)
            else:
                second = tl.dot(held[1], paired.T)
            gradient = sweeps.slopes(weights, products, read, S) * (second - mean)
            if W.by_key:
                gradient *= by_row
            of_scores = tl.dot(steps.narrowed(gradient, met.dtype, S), met, of_scores)
    return of_scores, of_values


@triton.jit
def _store(
    out: tl.tuple, sums: tl.tensor, place: tl.tuple, SIZE: tl.constexpr, S: tl.constexpr
) -> None:
    batch, head, row, count = place
    column = tl.arange(0, sums.shape[1])[None, :]
    pointers = steps.address(steps.aligned(out, S), batch, head, row, column, S)
    tl.store(pointers, sums.to(out[0].dtype.element_ty), (row < count) & (column < SIZE))


@triton.jit
def _sweep(
    First: tl.tensor,
    outs: tl.tuple,
    own: tl.tuple,
    other: tl.tuple,
    noted: tl.tuple,
    terms: tl.tuple,
    factor: tl.tuple,
    summary: tl.tuple,
    sizes: tl.tuple,
    scale: float,
    softcap: float,
    S: tl.constexpr,
    W: tl.constexpr,
) -> None:
    """The grid's second axis shares out each job's steps. Shares lie along the batch of `outs`."""
    batch, head, block = sweeps.locate(tl.program_id(0), sizes, S, W)
    route, plain, last = sweeps.span(summary, batch, head, block, sizes, S, W)
    share = (last + tl.num_programs(1) - 1) // tl.num_programs(1)
    first = tl.minimum(tl.program_id(1) * share, last)
    last = tl.minimum(first + share, last)
    plain = tl.minimum(tl.maximum(plain, first), last)

    row, count = block * W.own + tl.arange(0, W.own), sizes[4] if W.by_key else sizes[3]
    held = (own[0], batch, head, row, count), (own[1], batch, head, row, count)
    if W.depth == 0:
        held = (
            sweeps.load(held[0], S.size, S.width, True, S),
            sweeps.load(held[1], S.size_v, S.width_v, True, S),
        )
    work = held, other, noted, terms, factor, batch, head, row, sizes, scale, softcap
    sums = tl.zeros((W.own, S.width), tl.float32), tl.zeros((W.own, S.width_v), tl.float32)
    if len(summary) > 0 or len(S.edits) == 0:
        sums = _visit(sums, work, route, first, plain, False, S, W)
    if W.edits:
        sums = _visit(sums, work, route, plain, last, True, S, W)
    place = tl.program_id(1) * sizes[0] + batch, head, row[:, None], count
    if W.of_scores:
        _store(outs[0], sums[0] * scale, place, S.size, S)
    if W.of_values:
        _store(outs[len(outs) - 1], sums[1], place, S.size_v, S)


def _start(plan: Plan, gradients: list[Tensor], arguments: Arguments) -> None:
    shares, written = plan.shares, gradients
    if shares > 1:
        written = [_allocate_shares(x, shares) for x in gradients]
    options = plan.tile.options(plan.target)
    outs = tuple(map(view, written))
    _triton.launch(
        _sweep, (plan.jobs, shares), written[0], outs, *arguments, plan.S, plan.W, **options
    )
    if shares > 1:
        for gradient, parts in zip(gradients, written):
            gradient.copy_(parts.unflatten(0, (shares, -1)).sum(0))


def _allocate_shares(gradient: Tensor, shares: int) -> Tensor:
    """With the gradient's own strides, for which the kernel is specialised."""
    batch, *rest = gradient.shape
    strides = gradient.numel() // batch, *gradient.stride()[1:]
    return gradient.new_empty_strided((shares * batch, *rest), strides, dtype=torch.float32)


class TritonAttentionBackward(FlashBackward):
    name = "triton.attention_backward"
    op = sweep_op("attention_backward_triton", _start)

    def tiles(self, problem: AttentionGradients, target: Target) -> Sequence[tiles.Tiles]:
        return [tiles.pick(problem.forward, target)]
