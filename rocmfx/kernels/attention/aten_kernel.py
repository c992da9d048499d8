"""Hand-written attention as PyTorch's own SDPA.

Inductor would make this change too, but rocmfx keeps its fusion away, because that also takes
spellings that mean something else. Here the pass has read every constant.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from rocmfx.kernels.base import Kernel, Tensors, Tile
from rocmfx.problems.attention import Attention, MaskOp, Term
from rocmfx.targets import Target

# Adding this swallows any score, as the lowest float would, yet leaves a kernel room to scale it.
_FLOOR = -1e30
_LIFT = 2.0**-29  # brings the lowest float above the floor, and rounds nothing


class Sdpa(Kernel[Attention]):
    name = "aten.sdpa"
    stands_in_for_inductor = True
    is_differentiable = True

    def is_relevant(self, problem: Attention, target: Target) -> bool:
        return target.vendor != "cpu" and not problem.is_fused_already and not _why_not(problem)

    def refusal(self, problem: Attention, target: Target) -> str | None:
        return "it is SDPA already" if problem.is_fused_already else _why_not(problem)

    def why_unverified(self, problem: Attention, target: Target) -> str | None:
        return "PyTorch picks its kernel by the GPU"

    def why_not_trained(self, problem: Attention, target: Target) -> str | None:
        for term in problem.terms:
            is_added = term.edit == MaskOp.ADD
            if problem.q.dtype != torch.float16 if is_added else term.number != -math.inf:
                return (
                    "SDPA's gradients are wrong for a row that a huge finite value hides throughout"
                )
        return None

    def apply(self, problem: Attention, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        p = problem
        bias, is_empty = _bias(_joined(p), p) if p.terms else (None, None)
        k, v = (x.repeat_interleave(p.group, 1) if p.group > 1 else x for x in (p.k, p.v))
        result = F.scaled_dot_product_attention(p.q, k, v, bias, is_causal=p.causal, scale=p.scale)
        if is_empty is None:
            return (result,)
        return (result.masked_fill(is_empty, 0 if p.zero_empty_rows else math.nan),)


def _why_not(problem: Attention) -> str | None:
    if problem.softcap is not None or problem.factor is not None or problem.table is not None:
        return "SDPA takes no soft cap, scale tensor or page table"
    if problem.sinks is not None:
        return "SDPA takes no sinks"
    if problem.scale is not None and not problem.scale > 0:
        return "SDPA's kernels need a positive scale"
    if problem.terms and problem.causal:
        return "SDPA takes a mask or is causal, and not both"
    for term in problem.terms:
        if term.edit == MaskOp.ADD and (term.tensor.dtype != problem.q.dtype or term.number != 1):
            return "SDPA takes a bias unscaled, and in the dtype of the queries"
        swallows = term.number <= _FLOOR and problem.q.dtype in (torch.bfloat16, torch.float32)
        if term.edit != MaskOp.ADD and term.number != -math.inf and not swallows:
            return f"SDPA adds its mask, which differs from filling with {term.number:g}"
    return None


def _joined(problem: Attention) -> Term:
    """All the terms as one. Each fill swallows the score that it replaces, so it can be added."""
    if len(problem.terms) == 1:
        return problem.terms[0]
    bias, lowest = problem.q.new_zeros(()), torch.finfo(problem.q.dtype).min
    for term in problem.terms:
        if term.edit == MaskOp.ADD:
            bias = bias + term.tensor
        else:
            hidden = term.tensor if term.edit == MaskOp.DROP else ~term.tensor
            fill = term.number if term.number == -math.inf else max(term.number, lowest)
            bias = torch.where(hidden, bias.new_full((), fill), bias)
    return Term(MaskOp.ADD, bias, 1.0)


def _bias(term: Term, problem: Attention) -> tuple[Tensor, Tensor]:
    """What to add to the scores, and the rows in which every key is at minus infinity."""
    bias = tensor = term.tensor
    dtype = problem.q.dtype
    if term.edit != MaskOp.ADD:
        hidden = tensor if term.edit == MaskOp.DROP else ~tensor
        fill = term.number if term.number == -math.inf else _FLOOR
        bias = torch.zeros_like(hidden, dtype=dtype).masked_fill(hidden, fill)
    best = bias.amax(-1, keepdim=True)
    if term.edit == MaskOp.ADD and torch.finfo(dtype).min < _FLOOR:
        # A row that lies wholly at the floor or below still attends to its highest keys alone.
        bias = torch.where(best <= _FLOOR, bias * _LIFT, bias).clamp(min=_FLOOR)
    return bias.expand(-1, -1, -1, problem.n_keys), best.isneginf()
