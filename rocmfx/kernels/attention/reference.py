"""Attention in plain PyTorch."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rocmfx import accuracy
from rocmfx.kernels.base import Tensors
from rocmfx.problems.attention import Attention, MaskOp, Term

_MOST_SCORES = 2**27  # held at once, so that checking a long sequence does not run out of memory


def reference(problem: Attention) -> Tensors:
    return (_by_rows(_attend, problem),)


def log_sums(problem: Attention) -> Tensor:
    """The log-sum-exp of each row, as `AttentionGradients` keeps it."""

    def of_rows(problem: Attention, k: Tensor, v: Tensor, rows: slice) -> Tensor:
        scores = _scores(problem, k, rows)
        peak = scores.amax(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).min)
        return torch.cat([peak, (scores - peak).logsumexp(-1, keepdim=True)], -1)

    return _by_rows(of_rows, problem.map(accuracy.widened)).float()


def gathered(cache: Tensor, table: Tensor | None) -> Tensor:
    """K or V as [B, Hk, Sk, D]."""
    return cache if table is None else cache[table].transpose(1, 2).flatten(2, 3)


def _by_rows(solve: Callable[..., Tensor], problem: Attention) -> Tensor:
    q, k, v = problem.q, gathered(problem.k, problem.table), gathered(problem.v, problem.table)
    step = max(1, _MOST_SCORES // max(1, q.shape[0] * q.shape[1] * k.shape[2]))
    starts = range(0, max(1, q.shape[2]), step)
    is_trained = torch.is_grad_enabled() and any(x.requires_grad for x in problem.tensors())
    if is_trained and len(starts) > 1:  # else autograd would hold all the scores
        solve = functools.partial(checkpoint, solve, use_reentrant=False)
    return torch.cat([solve(problem, k, v, slice(i, i + step)) for i in starts], 2)


def _by_group(left: Tensor, right: Tensor) -> Tensor:
    group = left.shape[1] // right.shape[1]
    folded = left.unflatten(1, (right.shape[1], group)).flatten(2, 3) @ right
    return folded.unflatten(2, (group, left.shape[2])).flatten(1, 2)


def _scores(problem: Attention, k: Tensor, rows: slice) -> Tensor:
    """With any sinks as their last column."""

    def part(tensor: Tensor) -> Tensor:
        return tensor if tensor.shape[2] == 1 else tensor[:, :, rows]

    q = part(problem.q)
    scores = _by_group(q, k.mT) * (q.shape[3] ** -0.5 if problem.scale is None else problem.scale)
    if problem.factor is not None:
        scores = scores * part(problem.factor)
    if problem.softcap is not None:
        scores = problem.softcap * torch.tanh(scores / problem.softcap)
    terms = [replace(term, tensor=part(term.tensor)) for term in problem.terms]
    scores = edited(scores, terms, rows.start if problem.causal else None)
    if problem.sinks is None:
        return scores
    return torch.cat([scores, part(problem.sinks).expand(*scores.shape[:3], 1)], -1)


def _attend(problem: Attention, k: Tensor, v: Tensor, rows: slice) -> Tensor:
    scores = _scores(problem, k, rows)
    if problem.zero_empty_rows:  # filled beforehand too, to keep NaN out of the gradients
        is_empty = scores.isneginf().all(-1, keepdim=True)
        weights = scores.masked_fill_(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)
    else:
        weights = scores.softmax(-1)
    return _by_group(weights[..., : k.shape[2]].to(v.dtype), v)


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
