"""aiter's raw backward ops: `fmha_v3_bwd` where it has assembly, and else CK's `mha_bwd`.

They take what aiter's forward trains on, in the layout [B, S, H, D], and always give all three
gradients. The assembly adds to Q's atomically, so it is not used where results have to repeat.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rocmfx import targets
from rocmfx.kernels import aiter_base, aiter_library
from rocmfx.kernels.attention.aiter_kernel import AiterAttention
from rocmfx.kernels.attention.aiter_variants import AttentionVariant, Lengths
from rocmfx.kernels.base import Tensors, Tile
from rocmfx.kernels.ops import opaque
from rocmfx.problems.attention import AttentionGradients
from rocmfx.targets import Target

_FORWARD = AiterAttention()
_FEW_QUERIES = 16  # which aiter leaves to CK
_NO_WINDOW = -1, -1


def _has_assembly(architecture: str, size: int, size_v: int) -> bool:
    if architecture == "gfx942":
        return size == size_v and 64 <= size <= 192
    is_served = (size == size_v and 64 < size <= 128) or (size, size_v) == (192, 128)
    return architecture == "gfx950" and is_served


def _allocate(operands: list[Tensor], *rest: object) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in operands[1:4]]


@opaque("attention_backward_aiter", _allocate)
def _gradients(
    operands: list[Tensor],
    log_sum: Tensor,
    scale: float | None,
    causal: bool,
    repeatable: bool,
    architecture: str,
) -> list[Tensor]:
    """The operands are `upstream`, Q, K, V and the result."""
    gradients = dq, dk, dv = _allocate(operands)
    if not all(x.numel() for x in operands):
        return [x.zero_() for x in gradients]
    aiter_base.check_size(*operands)
    operands = [x.contiguous() if x.stride(3) != 1 or 0 in x.stride() else x for x in operands]
    _, n_queries, _, size = dq.shape
    scale = size**-0.5 if scale is None else scale
    shared = *operands, log_sum.contiguous(), 0.0, scale, causal, *_NO_WINDOW, repeatable
    if (
        not repeatable
        and n_queries > _FEW_QUERIES
        and _has_assembly(architecture, size, dv.shape[3])
    ):
        sums_in_fp32, nearest_even = True, 0
        function = aiter_library.function("fmha_v3_bwd")
        function(*shared, sums_in_fp32, nearest_even, dq=dq.zero_(), dk=dk, dv=dv)
    else:
        aiter_library.function("mha_bwd")(*shared, dq=dq, dk=dk, dv=dv)
    return gradients


@dataclass(frozen=True)
class BackwardVariant(aiter_base.Variant[AttentionGradients]):
    """Its cases get what is kept from aiter's forward, which has modules of its own for that."""

    forward: AttentionVariant
    repeatable: bool
    architecture: str

    def __str__(self) -> str:
        return f"{self.forward}, training{' deterministically' * self.repeatable}"

    def cases(self, device: torch.device) -> Iterator[tuple[AttentionGradients, Tile]]:
        wanted, target = (True, True, True), targets.named(self.architecture)
        for whole, _ in self.forward.cases(device):
            lengths = [whole.q.shape[2]]
            if self.forward.lengths is Lengths.SHORT:
                lengths.append(_FEW_QUERIES - 1)
            for n_queries in lengths:
                # A lone causal query has no gradient to compare, and aiter drops its mask anyway.
                causal = whole.causal and n_queries > 1
                k, v = (x[:, :, :n_queries] if causal else x for x in (whole.k, whole.v))
                problem = replace(whole, q=whole.q[:, :, :n_queries], k=k, v=v, causal=causal)
                (out,), kept = _FORWARD.apply_keeping(problem, wanted, (), target, ())
                gradients = AttentionGradients(problem, wanted, (torch.randn_like(out),), kept)
                yield gradients, (int(self.repeatable),)


class AiterAttentionBackward(aiter_base.AiterKernel[AttentionGradients]):
    name = "aiter.mha_bwd"
    aiter_functions = ("mha_bwd", "fmha_v3_bwd", *_FORWARD.aiter_functions)

    def is_relevant(self, problem: AttentionGradients, target: Target) -> bool:
        return target.vendor == "amd"

    def refusal(self, problem: AttentionGradients, target: Target) -> str | None:
        forward = problem.forward
        return _FORWARD.why_not_trained(forward, target) or _FORWARD.refusal(forward, target)

    def why_unverified(self, problem: AttentionGradients, target: Target) -> str | None:
        if target.name in ("gfx942", "gfx950"):
            return None
        return f"CK's attention backward is unconfirmed on {target.name}"

    def why_not_by_default(self, problem: AttentionGradients, target: Target) -> str | None:
        return _FORWARD.why_not_by_default(problem.forward, target)

    def why_by_default(self, problem: AttentionGradients, target: Target) -> str:
        return _FORWARD.why_by_default(problem.forward, target)

    def variants(
        self, problem: AttentionGradients, target: Target, is_tuned: bool
    ) -> Sequence[aiter_base.Variant[AttentionGradients]]:
        repeatable = torch.are_deterministic_algorithms_enabled()
        forward = _FORWARD.variants(problem.forward, target, is_tuned)
        return [BackwardVariant(each, repeatable, target.name) for each in forward]

    def apply(
        self, problem: AttentionGradients, packs: Tensors, target: Target, tile: Tile
    ) -> Tensors:
        """Only a probe gives a tile. It says whether the process that asked is deterministic."""
        p, (out, log_sums) = problem.forward, problem.kept
        gradients = _gradients(
            [x.transpose(1, 2) for x in (*problem.upstream, p.q, p.k, p.v, out)],
            log_sums.sum(-1),
            scale=p.scale,
            causal=p.causal,
            repeatable=bool(tile[0]) if tile else torch.are_deterministic_algorithms_enabled(),
            architecture=target.name,
        )
        return tuple(x.transpose(1, 2) for x, wanted in zip(gradients, problem.wanted) if wanted)
