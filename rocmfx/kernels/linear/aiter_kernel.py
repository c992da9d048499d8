"""aiter's GEMMs on a preshuffled weight: hipBLASLt on gfx942, and assembly on gfx950.

Both accumulate in fp32 and add the bias before rounding, except in the assembly's largest tile,
after which it is added apart. Neither checks much, and a HIP error in either ends the process, so
each is given only what its contract allows: contiguous rows, at least one of them, and a
contiguous bias of the output's dtype.
"""

from collections.abc import Sequence
from typing import ClassVar

import torch

from rocmfx import _torch
from rocmfx.kernels.aiter_base import AiterKernel, Variant
from rocmfx.kernels.base import Tensors, Tile, dtype_name
from rocmfx.kernels.linear import aiter_assembly, aiter_hipblaslt, frozen, layout, stacking
from rocmfx.problems.linear import Linear
from rocmfx.targets import Target

_MOST_ASSEMBLY_TILES = 3


class _AiterGemm(AiterKernel[Linear]):
    architectures: ClassVar[tuple[str, ...]]
    """Where aiter supports it on a preshuffled weight."""

    def is_relevant(self, problem: Linear, target: Target) -> bool:
        return target.name in self.architectures

    def refusal(self, problem: Linear, target: Target) -> str | None:
        if not self.is_relevant(problem, target):
            return f"it runs on {' and '.join(self.architectures)}, not {target.name}"
        return layout.why_ineligible(problem) or stacking.why_not_stacked(problem)

    def why_not_timed(self, problem: Linear, target: Target) -> str | None:
        return layout.why_too_small(sum(problem.widths), problem.x.shape[1])

    def why_by_default(self, problem: Linear, target: Target) -> str:
        size = layout.why_large_enough(sum(problem.widths), problem.x.shape[1])
        return f"{size}, enough to gain from a preshuffled weight"

    def why_not_trained(self, problem: Linear, target: Target) -> str | None:
        return frozen.PACK_GOES_STALE

    def pack(self, problem: Linear, target: Target) -> Tensors:
        weight, *bias = stacking.stacked(problem)
        return layout.shuffle_weight(weight), *bias


def _has_bias(problem: Linear) -> bool:
    return any(bias is not None for bias in problem.biases)


class AiterHipbMm(_AiterGemm):
    name = "aiter.hipb_mm"
    aiter_functions = ("hipb_mm", "hipb_create_extension")
    architectures = ("gfx942",)

    def variants(
        self, problem: Linear, target: Target, is_tuned: bool
    ) -> Sequence[Variant[Linear]]:
        variant = aiter_hipblaslt.HipblasltVariant(
            dtype=problem.x.dtype, has_bias=_has_bias(problem), lists_solutions=is_tuned
        )
        return [variant]

    def why_not_ready(self, device: torch.device) -> str | None:
        return aiter_hipblaslt.extension.why_unavailable(device)

    def tiles(self, problem: Linear, target: Target) -> Sequence[Tile]:
        return [aiter_hipblaslt.HEURISTIC]

    def tiles_to_time(
        self, problem: Linear, target: Target, device: torch.device
    ) -> Sequence[Tile]:
        return aiter_hipblaslt.solutions(problem, device)

    def apply(self, problem: Linear, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        (solution,) = tile or aiter_hipblaslt.HEURISTIC
        bias = stacking.stacked_bias(problem, packs)
        product = aiter_hipblaslt.gemm(problem.x, packs[0], bias=bias, solution=solution)
        return stacking.unstacked(problem, product)


class AiterAssemblyGemm(_AiterGemm):
    name = "aiter.gemm_a16w16_asm"
    aiter_functions = ("gemm_a16w16_asm",)
    architectures = ("gfx950",)

    def refusal(self, problem: Linear, target: Target) -> str | None:
        if reason := super().refusal(problem, target):
            return reason
        if problem.x.dtype != torch.bfloat16:  # it would take fp16, and read it as bf16
            return f"its kernels are bf16, and the dtype is {dtype_name(problem.x.dtype)}"
        n, k = sum(problem.widths), problem.x.shape[1]
        return layout.why_not_shuffled(n, k, (64, 32)) or aiter_assembly.why_weight_too_large(n, k)

    def why_not_by_default(self, problem: Linear, target: Target) -> str | None:
        busy = aiter_assembly.NARROW[0].workgroups(problem.x.shape[0], sum(problem.widths))
        if 2 * busy < target.compute_units:
            return f"it may not split K, so it would use {busy} of {target.compute_units} CUs"
        return None

    def variants(
        self, problem: Linear, target: Target, is_tuned: bool
    ) -> Sequence[Variant[Linear]]:
        found = [aiter_assembly.AssemblyVariant(is_large=False, has_bias=_has_bias(problem))]
        rows, outputs = problem.x.shape[0], sum(problem.widths)
        if _torch.is_symbolic(rows) or _torch.is_symbolic(outputs):
            may_be_large = outputs % aiter_assembly.LARGE.outputs == 0
        else:
            may_be_large = aiter_assembly.LARGE in self.tiles(problem, target)
        if may_be_large:
            found.append(aiter_assembly.AssemblyVariant(is_large=True, has_bias=False))
        return found

    def tiles(self, problem: Linear, target: Target) -> Sequence[Tile]:
        rows, outputs = int(problem.x.shape[0]), int(sum(problem.widths))
        ranked = aiter_assembly.ranked_tiles(rows, outputs, target.compute_units)
        return ranked[:_MOST_ASSEMBLY_TILES]

    def apply(self, problem: Linear, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        bias = stacking.stacked_bias(problem, packs)
        # Out here, Inductor can fuse the bias that the large tile cannot add with what follows.
        late_bias = bias if tile == aiter_assembly.LARGE else None
        product = aiter_assembly.gemm(
            problem.x,
            packs[0],
            bias=bias if late_bias is None else None,
            tile=list(tile),
            compute_units=target.compute_units,
        )
        return stacking.unstacked(problem, product if late_bias is None else product + late_bias)
