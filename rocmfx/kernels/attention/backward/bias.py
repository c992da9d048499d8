"""The gradient of a learned bias, in Triton.

A workgroup owns one tile of the bias, and adds up the scores' gradients in every tile that it was
broadcast to. So it takes no more memory than the bias does, and no two workgroups add to one sum.
"""

import math
from typing import Any

import torch
from torch import Tensor

from rocmfx import _triton
from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels.attention import steps
from rocmfx.kernels.attention.backward import notes, sweeps, tiles
from rocmfx.kernels.attention.backward.plan import Q, Request, make_plan, shares_for
from rocmfx.kernels.attention.views import broadcast_view, geometry, view
from rocmfx.kernels.ops import launcher
from rocmfx.problems.attention import Attention
from rocmfx.targets import Target

_RESIDENT = 2  # workgroups on a compute unit


@triton.jit
def _unravel(flat: tl.tensor, counts: tl.tuple) -> tuple[tl.tensor, ...]:
    tile, flat = flat % counts[3], flat // counts[3]
    block, flat = flat % counts[2], flat // counts[2]
    return flat // counts[1], flat % counts[1], block, tile


@triton.jit
def _bias_gradient(
    Out: tl.tensor,
    operands: tl.tuple,
    noted: tl.tuple,
    terms: tl.tuple,
    factor: tl.tuple,
    owned: tl.tuple,
    shared: tl.tuple,
    sizes: tl.tuple,
    scale: float,
    softcap: float,
    TERM: tl.constexpr,
    BY_KEY: tl.constexpr,
    DEPTH: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """Of the batches, heads, blocks and tiles, `owned` counts the bias's and `shared` the rest."""
    q, k, v, upstream = operands
    _, _, group, n_queries, n_keys, _ = sizes
    own = _unravel(tl.program_id(0), owned)
    sums = tl.zeros((S.rows, S.keys), tl.float32)
    count = shared[0] * shared[1] * shared[2] * shared[3]
    for step in range(tl.program_id(1), count, tl.num_programs(1)):
        met = _unravel(step, shared)
        batch, head = own[0] + met[0], own[1] + met[1]
        row = (own[2] + met[2]) * S.rows + tl.arange(0, S.rows)
        key = (own[3] + met[3]) * S.keys + tl.arange(0, S.keys)
        query, unit = tl.minimum(row, n_queries - 1)[:, None], scale
        if len(factor) > 0:
            unit *= tl.load(steps.address(factor, batch, head, query, batch * 0, S)).to(tl.float32)
        queries, keys = (q, batch, head, row, n_queries), (k, batch, head // group, key, n_keys)
        products = sweeps.product(queries, keys, S.size, DEPTH, S)
        products, unit = steps.scaled(products, unit, softcap, S)
        read = steps.read_terms(terms, (batch, head, query), key[None, :], n_keys, S)
        scores = steps.edited(products * unit, read, query, key[None, :], n_keys, S)
        log_sum = sweeps.log_sums(noted, batch, head, row[:, None], True)
        weights = sweeps.before_terms(sweeps.weights(scores, 1.0, log_sum), read, TERM + 1, S)
        above, values = (
            (upstream, batch, head, row, n_queries),
            (v, batch, head // group, key, n_keys),
        )
        second = sweeps.product(above, values, S.size_v, DEPTH, S)
        mean = sweeps.note(noted, batch, head, notes.MEAN, row[:, None])
        sums += weights * (second - mean)

    if not S.by_row[TERM]:
        sums, n_queries = tl.sum(sums, 0)[None, :], 1
    if not BY_KEY:
        sums, n_keys = tl.sum(sums, 1)[:, None], 1
    at_row = own[2] * S.rows + tl.arange(0, sums.shape[0])[:, None]
    at_key = own[3] * S.keys + tl.arange(0, sums.shape[1])[None, :]
    matrix = ((tl.program_id(1) * owned[0] + own[0]) * owned[1] + own[1]).to(tl.int64)
    pointers = Out + (matrix * n_queries + at_row) * n_keys + at_key
    result = (sums * S.numbers[TERM]).to(Out.dtype.element_ty)
    tl.store(pointers, result, (at_row < n_queries) & (at_key < n_keys))


def _allocate(operands: list[Tensor], terms: list[Tensor], index: int, *rest: Any) -> Tensor:
    return terms[index].new_empty(terms[index].shape)


@launcher("attention_bias_gradient", _allocate)
def _gradient(
    operands: list[Tensor],
    terms: list[Tensor],
    index: int,
    edits: list[int],
    numbers: list[float],
    noted: Tensor,
    factor: Tensor | None,
    scale: float | None,
    softcap: float | None,
    causal: bool,
    target: str,
    tile: list[int],
) -> Tensor:
    out = _allocate(operands, terms, index)
    if not all(x.numel() for x in operands):
        return out.zero_()
    request = Request(
        operands=tuple(map(geometry, operands)),
        terms=tuple(map(geometry, terms)),
        edits=tuple(edits),
        numbers=tuple(numbers),
        capped=softcap is not None,
        causal=causal,
        wanted=(Q,),
        target=target,
        tile=tuple(tile),
    )
    plan = make_plan(request)
    batch, heads, n_queries, size = operands[Q].shape
    counts = batch, heads, -(-n_queries // plan.tile.own), plan.steps
    owned = tuple(count if n > 1 else 1 for count, n in zip(counts, out.shape))
    shared = tuple(count // n for count, n in zip(counts, owned))
    jobs = math.prod(owned)
    shares = shares_for(jobs, math.prod(shared), _RESIDENT * plan.target.compute_units)
    written = out if shares == 1 else out.new_empty((shares, *out.shape), dtype=torch.float32)
    _triton.launch(
        _bias_gradient,
        (jobs, shares),
        written,
        operands=tuple(map(view, operands)),
        noted=view(noted),
        terms=tuple(map(broadcast_view, terms)),
        factor=broadcast_view(factor),
        owned=owned,
        shared=shared,
        sizes=plan.sizes,
        scale=size**-0.5 if scale is None else scale,
        softcap=softcap or 0.0,
        TERM=index,
        BY_KEY=out.shape[3] > 1,
        DEPTH=plan.tile.depth,
        S=plan.S,
        **plan.tile.options(plan.target),
    )
    return out if shares == 1 else out.copy_(written.sum(0))


def gradient(p: Attention, index: int, upstream: Tensor, noted: Tensor, target: Target) -> Tensor:
    """That of the term at `index`."""
    return _gradient(
        [p.q, p.k, p.v, upstream],
        terms=p.masks(),
        index=index,
        edits=[int(term.edit) for term in p.terms],
        numbers=[term.number for term in p.terms],
        noted=noted,
        factor=p.factor,
        scale=p.scale,
        softcap=p.softcap,
        causal=p.causal,
        target=target.key,
        tile=list(tiles.for_bias(p, target)),
    )
