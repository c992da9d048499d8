"""aiter's `fused_moe`, on shuffled copies of 16-bit weights.

It reports few mistakes. It drops biases, assumes the shuffle, takes int64 ids for garbage, and has
one place for each pair of a token and an expert. So it gets only plain SiLU or GELU gates, and ids
that are straight from a `topk`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rocmfx import _torch
from rocmfx.kernels import aiter_base, aiter_library
from rocmfx.kernels.base import DynamicSizes, Tensors, Tile, dtype_name, why_not_half
from rocmfx.kernels.experts.examples import random_experts
from rocmfx.kernels.linear.layout import shuffle_weight
from rocmfx.kernels.ops import opaque
from rocmfx.problems.experts import Experts, Gating
from rocmfx.targets import Target

_FUSED_MOE = "fused_moe.fused_moe"
_ARCHITECTURES = "gfx942", "gfx950"
_ACTIVATIONS = {"silu": "Silu", "gelu": "Gelu"}
_MOST_TOKENS = 2**14  # in one call, which keeps its buffers within 32-bit offsets
_MOST_CHOICES = 255


def _fake(x: Tensor, *unused: object) -> Tensor:
    return x.new_empty(x.shape)


@opaque("aiter_fused_moe", _fake)
def _fused_moe(
    x: Tensor, ids: Tensor, shares: Tensor, first: Tensor, second: Tensor, activation: str
) -> Tensor:
    if not len(x):
        return _fake(x)
    first, second = first.detach(), second.detach()
    first.is_shuffled = second.is_shuffled = True  # type: ignore[attr-defined]
    kind = getattr(aiter_library.function("ActivationType"), _ACTIVATIONS[activation])
    totals = [
        aiter_library.function(_FUSED_MOE)(
            hidden_states=rows,
            w1=first,
            w2=second,
            topk_weight=weights,
            topk_ids=choices,
            activation=kind,
        )
        for rows, choices, weights in zip(
            *(each.contiguous().split(_MOST_TOKENS) for each in (x, ids, shares))
        )
    ]
    return torch.cat(totals) if len(totals) > 1 else totals[0]


@dataclass(frozen=True)
class _Variant(aiter_base.Variant[Experts]):
    """aiter looks its kernels up by the exact sizes, and by the tokens' next power of two."""

    dtype: torch.dtype
    activation: str
    choice: tuple[int, int]
    widths: tuple[int, int]
    tokens: tuple[int, ...]

    def __str__(self) -> str:
        sizes = "{} of {} experts, H={}, I={}".format(*self.choice, *self.widths)
        return f"{dtype_name(self.dtype)} {self.activation}, {sizes}, to {self.tokens[-1]} tokens"

    def cases(self, device: torch.device) -> Iterator[tuple[Experts, Tile]]:
        for tokens in self.tokens:
            gating = Gating(self.activation)
            yield (
                random_experts(device, tokens, self.choice, self.widths, gating, dtype=self.dtype),
                (),
            )


class AiterFusedMoe(aiter_base.AiterKernel[Experts]):
    name = "aiter.fused_moe"
    aiter_functions = (_FUSED_MOE, "ActivationType")

    def is_relevant(self, problem: Experts, target: Target) -> bool:
        return target.name in _ARCHITECTURES

    def refusal(self, problem: Experts, target: Target) -> str | None:
        if not self.is_relevant(problem, target):
            return f"it runs on {' and '.join(_ARCHITECTURES)}, not {target.name}"
        if not aiter_library.has_ck():
            return "its kernels are Composable Kernel's, which ENABLE_CK=0 turns off"
        if torch.are_deterministic_algorithms_enabled():
            return "it sums in no fixed order, and deterministic algorithms are asked for"
        return why_not_half(problem.x.dtype) or _why_not_plain(problem) or _why_no_fit(problem)

    def why_not_by_default(self, problem: Experts, target: Target) -> str | None:
        return 'it needs a second copy of the experts, which only select="measure" can justify'

    def dynamic_sizes(self, problem: Experts) -> DynamicSizes:
        return DynamicSizes.UNSUITED  # a new number of tokens may make it compile for minutes

    def variants(
        self, problem: Experts, target: Target, is_tuned: bool
    ) -> Sequence[aiter_base.Variant[Experts]]:
        (tokens, k), (experts, outer, inner) = problem.ids.shape, problem.down.sizes
        powers = [2**power for power in range(_MOST_TOKENS.bit_length())]
        if _torch.surely(tokens <= _MOST_TOKENS) and not _torch.is_symbolic(tokens):
            powers = [next(count for count in powers if count >= tokens)]
        choice, widths = (int(k), int(experts)), (int(outer), int(inner))
        return [_Variant(problem.x.dtype, problem.gating.activation, choice, widths, tuple(powers))]

    def pack(self, problem: Experts, target: Target) -> Tensors:
        problem = problem.apart()
        gate = problem.gate.weight
        halves = (gate[:, ::2], gate[:, 1::2]) if problem.up is None else (gate, problem.up.weight)
        return shuffle_weight(torch.cat(halves, 1)), shuffle_weight(problem.down.weight)

    def apply(self, problem: Experts, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        x, shares = problem.x, problem.shares
        if problem.shares_scale_input:
            x, shares = (x * shares).to(x.dtype), torch.ones_like(shares)
        ids, activation = problem.ids.int(), problem.gating.activation
        return (_fused_moe(x, ids, shares.float(), packs[0], packs[1], activation),)


def _why_not_plain(problem: Experts) -> str | None:
    gating = problem.gating
    if (bits := min(bank.bits for bank in problem.banks)) < 16:
        return f"with {bits}-bit weights it would round the activations too"
    if any(bank.bias is not None for bank in problem.banks):
        return "it would drop the biases"
    is_plain = gating == Gating(gating.activation, interleaved=gating.interleaved)
    if not (is_plain and gating.activation in _ACTIVATIONS and problem.has_up):
        return "it has only SiLU and exact GELU gates, with no clamp"
    if not problem.are_ids_top_k or problem.mask is not None:
        return "its ids are not straight from a topk, and it mishandles repeated or absent ones"
    if problem.shares_scale_input and problem.ids.shape[1] > 1:
        return "it cannot scale the input differently for each of a token's experts"
    return "it sums in 16 bits, and the result is fp32" if problem.is_result_wide else None


def _why_no_fit(problem: Experts) -> str | None:
    (experts, outer, inner), k = problem.down.sizes, problem.ids.shape[1]
    if problem.x.shape[1] != outer:
        return "its input and its result differ in width"
    if outer % 128 or inner % (128 if inner > 192 else 64):
        return f"the widths, {outer} and {inner}, are not multiples of 128"
    if k > _MOST_CHOICES:
        return f"each token has {k} experts, which is over {_MOST_CHOICES}"
    elements = max(2 * experts * outer * inner, _MOST_TOKENS * k * max(outer, 2 * inner))
    if 2 * elements >= aiter_base.ADDRESSABLE_BYTES:
        return "a weight or buffer would span 4 GiB, which aiter's 32-bit offsets cannot reach"
    return None
