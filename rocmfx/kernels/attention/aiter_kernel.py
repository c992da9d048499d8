"""aiter's `flash_attn_func`: CK's FlashAttention-2, or an assembly kernel where aiter has one.

It takes fp16 or bf16 views of Q, K and V, GQA, and one additive bias [Sq, Sk] for all batches and
heads. Its causal triangle ends in the bottom-right corner, where PyTorch's starts in the top-left.
CK truncates to bf16 where PyTorch rounds.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rocmfx import _torch
from rocmfx.kernels import aiter_base, aiter_library
from rocmfx.kernels.attention import aiter_variants, rules
from rocmfx.kernels.base import Tensors, Tile, dtype_name
from rocmfx.kernels.ops import opaque
from rocmfx.problems.attention import Attention, MaskOp
from rocmfx.targets import Target


class _Support(NamedTuple):
    """What aiter has for one target. The head sizes are for bf16 with no bias."""

    is_ck_confirmed: bool
    never_ck: int | None = None
    """A head size that goes to assembly at every length."""
    splits_keys: int | None = None
    """A head size at which it may split the keys among workgroups."""


_SUPPORT = {
    "gfx90a": _Support(is_ck_confirmed=False),
    "gfx942": _Support(is_ck_confirmed=True, splits_keys=64),
    "gfx950": _Support(is_ck_confirmed=True),
    "gfx1250": _Support(is_ck_confirmed=False, never_ck=128),
}
_ABSORBING = -1e30  # adding this to a score is the same as replacing the score


def _allocate(q: Tensor, k: Tensor, v: Tensor, *rest: object) -> Tensor:
    return q.new_empty((*q.shape[:3], v.shape[3]))


@opaque("attention_aiter", _allocate)
def _attend(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float | None, causal: bool
) -> Tensor:
    """In aiter's layout, [B, S, H, D]."""
    if not q.numel() or not k.numel():
        return _allocate(q, k, v).zero_()
    aiter_base.check_size(q, k, v, bias)
    out = _call(q=q, k=k, v=v, softmax_scale=scale, causal=causal, bias=bias)
    return out.contiguous()  # it is a slice where aiter has padded the head size


def _allocate_keeping(q: Tensor, k: Tensor, v: Tensor, *rest: object) -> list[Tensor]:
    batch, n_queries, heads, _ = q.shape
    return [_allocate(q, k, v), q.new_empty((batch, heads, n_queries), dtype=torch.float32)]


@opaque("attention_aiter_keeping", _allocate_keeping)
def _attend_keeping(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, causal: bool
) -> list[Tensor]:
    """`_attend`, and the log-sum-exp as [B, H, S]."""
    if not q.numel() or not k.numel():
        return [x.zero_() for x in _allocate_keeping(q, k, v)]
    aiter_base.check_size(q, k, v)
    results = _call(q=q, k=k, v=v, softmax_scale=scale, causal=causal, return_lse=True)
    return [x.contiguous() for x in results]


def _call(**arguments: Any) -> Any:
    with torch.no_grad():  # else it would record a backward pass of its own
        return aiter_library.function("flash_attn_func")(**arguments, how_v3_bf16_cvt=0)


def _bias(problem: Attention) -> Tensor | None:
    if not problem.terms:
        return None
    (term,), q = problem.terms, problem.q
    bias = term.tensor[0, 0]
    if term.edit != MaskOp.ADD:
        hidden = bias if term.edit == MaskOp.DROP else ~bias
        fill = _ABSORBING if math.isfinite(term.number) else term.number
        bias = q.new_zeros(bias.shape).masked_fill(hidden, fill)
    elif q.dtype == torch.bfloat16:
        # Scaled to base 2, the lowest finite value would be infinite, and its row would be zero.
        bias = torch.maximum(bias, bias / 4 - 2.0**124)
    if not problem.zero_empty_rows:
        bias = bias.masked_fill(bias.isneginf().all(-1, keepdim=True), math.nan)
    return bias.expand(q.shape[2], problem.n_keys).contiguous()


def _why_not_bias(problem: Attention) -> str | None:
    if len(problem.terms) > 1:
        return f"aiter takes one mask or bias, not {len(problem.terms)}"
    for term in problem.terms:
        if term.tensor.shape[0] != 1 or term.tensor.shape[1] != 1:
            return "aiter takes only a mask or bias that all batches and heads share"
        if term.edit != MaskOp.ADD:
            is_held = problem.q.dtype == torch.bfloat16 and term.number <= _ABSORBING
            if not (is_held or term.number == -math.inf):
                return f"aiter adds a bias, and cannot replace scores by {term.number:g}"
        elif term.number != 1:
            return f"aiter cannot multiply its bias by {term.number:g}"
        elif term.tensor.dtype != problem.q.dtype:
            dtypes = dtype_name(term.tensor.dtype), dtype_name(problem.q.dtype)
            return "the bias is {}, and aiter would read it as {}".format(*dtypes)
    return None


def _why_not_one_query(problem: Attention) -> str | None:
    """aiter turns the heads of a lone query's group into queries, and gives them Q's size."""
    q, k, v = problem.q, problem.k, problem.v
    # The number of queries comes first: a symbolic one is known not to be 1 without a guard.
    is_regrouped = not problem.terms and q.shape[2] == 1 and q.shape[1] != k.shape[1]
    if is_regrouped and _padded(q.shape[3]) != _padded(v.shape[3]):
        sizes = _torch.hint(q.shape[3]), _torch.hint(v.shape[3])
        return "with one query and GQA, aiter needs one head size, not {} and {}".format(*sizes)
    return None


def _is_plain_bf16(problem: Attention, head_size: int | None) -> bool:
    if head_size is None or problem.q.dtype != torch.bfloat16 or problem.terms:
        return False
    return all(_padded(x.shape[3]) == head_size for x in (problem.q, problem.v))


def _padded(head_size: int) -> int:
    """As aiter's kernels get it."""
    return (head_size + 7) // 8 * 8


class AiterAttention(aiter_base.AiterKernel[Attention]):
    name = "aiter.flash_attn_func"
    aiter_functions = ("flash_attn_func",)

    def is_relevant(self, problem: Attention, target: Target) -> bool:
        return target.vendor == "amd"

    def refusal(self, problem: Attention, target: Target) -> str | None:
        if target.name not in _SUPPORT:
            return f"aiter has no attention for {target.name}"
        if reason := rules.why_illegal(problem) or _why_not_bias(problem):
            return reason
        if problem.softcap is not None:
            return "aiter's flash_attn_func has no soft-capping"
        if problem.sinks is not None:
            return "aiter may pick an assembly kernel, which would ignore the sinks"
        if problem.factor is not None or (problem.scale is not None and not problem.scale > 0):
            return "aiter takes the scale only as a positive number"
        if problem.table is not None:
            return "aiter's flash_attn_func does not read pages"
        if problem.causal and problem.q.shape[2] > problem.n_keys:
            sizes = _torch.hint(problem.q.shape[2]), _torch.hint(problem.n_keys)
            return "with {} queries and {} keys, aiter's causal mask is not PyTorch's".format(
                *sizes
            )
        if not aiter_library.has_ck():
            return "this aiter runs without CK (ENABLE_CK=0), so it has no kernel to add to ours"
        return _why_not_one_query(problem) or aiter_base.why_too_large(*problem.tensors())

    def why_unverified(self, problem: Attention, target: Target) -> str | None:
        support = _SUPPORT.get(target.name)
        if not support or support.is_ck_confirmed or _is_plain_bf16(problem, support.never_ck):
            return None
        return f"CK's attention is unconfirmed on {target.name}"

    def variants(
        self, problem: Attention, target: Target, is_tuned: bool
    ) -> Sequence[aiter_variants.AttentionVariant]:
        can_split_keys = _is_plain_bf16(problem, _SUPPORT[target.name].splits_keys)
        return aiter_variants.reachable(problem, can_split_keys)

    def why_not_by_default(self, problem: Attention, target: Target) -> str | None:
        if problem.terms:
            return "aiter reads a mask in full, and skips none of the tiles that it hides"
        if rules.is_decoding(problem):
            return "aiter gives a few queries too few workgroups to fill the GPU"
        return rules.why_too_small(problem)

    def why_by_default(self, problem: Attention, target: Target) -> str:
        return f"it has no mask tensor, and {rules.why_large_enough(problem)}"

    def apply(self, problem: Attention, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        q, k, v, bias = problem.q, problem.k, problem.v, _bias(problem)
        if problem.causal and not _torch.surely(q.shape[2] == k.shape[2]):
            # No query sees a later key, and in a square the two triangles are one.
            k, v = (x.narrow(2, 0, q.shape[2]) for x in (k, v))
            bias = None if bias is None else bias.narrow(1, 0, q.shape[2])
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out = _attend(q, k, v, bias=bias, scale=problem.scale, causal=problem.causal)
        return (out.transpose(1, 2),)

    def why_not_trained(self, problem: Attention, target: Target) -> str | None:
        """These are the limits of aiter's backward, whose probe covers `apply_keeping` too."""
        if problem.terms:
            return "aiter's one log-sum-exp loses the sum of a row that a mask fills"
        if problem.causal and not _torch.surely(problem.q.shape[2] == problem.n_keys):
            return "aiter's causal mask is PyTorch's only with as many queries as keys"
        for size in (problem.q.shape[3], problem.v.shape[3]):
            if size % 8 != 0:
                return (
                    f"aiter's backward needs a head size in multiples of 8, not {_torch.hint(size)}"
                )
        return None

    def apply_keeping(
        self,
        problem: Attention,
        wanted: tuple[bool, ...],
        packs: Tensors,
        target: Target,
        tile: Tile,
    ) -> tuple[Tensors, Tensors]:
        q, k, v = (x.transpose(1, 2) for x in (problem.q, problem.k, problem.v))
        out, log_sum = _attend_keeping(q, k, v, scale=problem.scale, causal=problem.causal)
        out = out.transpose(1, 2)
        return (out,), (out, torch.stack([log_sum, torch.zeros_like(log_sum)], -1))
