"""Attention in plain PyTorch."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rocmfx.kernels.base import Tensors
from rocmfx.problems.attention import Attention, MaskOp, Term

_MOST_SCORES = 2**27  # held at once, so that checking a long sequence does not run out of memory


def reference(problem: Attention) -> Tensors:
    q, k, v = problem.q, gathered(problem.k, problem.table), gathered(problem.v, problem.table)
    step = max(1, _MOST_SCORES // max(1, q.shape[0] * q.shape[1] * k.shape[2]))
    starts = range(0, max(1, q.shape[2]), step)
    return (torch.cat([_attend(problem, k, v, slice(i, i + step)) for i in starts], 2),)


def gathered(cache: Tensor, table: Tensor | None) -> Tensor:
    """K or V as [B, Hk, Sk, D]."""
    return cache if table is None else cache[table].transpose(1, 2).flatten(2, 3)


def _attend(problem: Attention, k: Tensor, v: Tensor, rows: slice) -> Tensor:
    def part(tensor: Tensor) -> Tensor:
        return tensor if tensor.shape[2] == 1 else tensor[:, :, rows]

    def by_group(left: Tensor, right: Tensor) -> Tensor:
        folded = left.unflatten(1, (k.shape[1], problem.group)).flatten(2, 3) @ right
        return folded.unflatten(2, (problem.group, left.shape[2])).flatten(1, 2)

    q = part(problem.q)
    scores = by_group(q, k.mT) * (q.shape[3] ** -0.5 if problem.scale is None else problem.scale)
    if problem.factor is not None:
        scores = scores * part(problem.factor)
    if problem.softcap is not None:
        scores = problem.softcap * torch.tanh(scores / problem.softcap)
    terms = [replace(term, tensor=part(term.tensor)) for term in problem.terms]
    scores = edited(scores, terms, rows.start if problem.causal else None)
    if problem.sinks is not None:
        scores = torch.cat([scores, part(problem.sinks).expand(*scores.shape[:3], 1)], -1)
    weights = scores.softmax(-1)
    if problem.zero_empty_rows:
        weights = weights.masked_fill(scores.isneginf().all(-1, keepdim=True), 0)
    return by_group(weights[..., : k.shape[2]].to(v.dtype), v)


def edited(scores: Tensor, terms: Sequence[Term], first_query: int | None) -> Tensor:
    """The scores after each term, and then a causal mask if their first query is given."""
    for term in terms:
        if term.edit == MaskOp.ADD:
            scores = scores + term.number * term.tensor
        else:
            hidden = term.tensor if term.edit == MaskOp.DROP else ~term.tensor
            scores = torch.where(hidden, scores.new_tensor(term.number), scores)
    if first_query is None:
        return scores
    above = scores.new_ones(scores.shape[2:], dtype=torch.bool).triu(first_query + 1)
    return scores.masked_fill(above, -math.inf)
