"""Our FP8 GEMM for Hopper: which problems it takes, and how it is called. See `hopper.py`."""

from collections.abc import Sequence

from rocmfx import _torch
from rocmfx.kernels.base import DynamicSizes, Tensors, Tile, why_no_gluon
from rocmfx.kernels.linear.tiles import FEW_ROWS
from rocmfx.kernels.linear_8bit import hopper, launching, operands
from rocmfx.kernels.linear_8bit.triton_kernel import TritonLinear8bit
from rocmfx.problems.linear_8bit import Linear8bit
from rocmfx.targets import Target


class HopperLinear8bit(TritonLinear8bit):
    """Where the sizes vary, it leaves calls of few rows to the Triton kernel."""

    name = "gluon.linear_8bit_hopper"
    parts = frozenset()

    def is_relevant(self, problem: Linear8bit, target: Target) -> bool:
        is_coded = operands.formats(problem, target)[0] is not None
        return target.warpgroups and is_coded and not _torch.surely(problem.rows <= FEW_ROWS)

    def refusal(self, problem: Linear8bit, target: Target) -> str | None:
        if not self.is_relevant(problem, target):
            return f"it serves an input in FP8 of over {FEW_ROWS} rows, on sm_90"
        return super().refusal(problem, target) or why_no_gluon() or hopper.why_not(problem, target)

    def why_not_by_default(self, problem: Linear8bit, target: Target) -> str | None:
        if operands.block_depths(problem):
            return None
        return "PyTorch has a GEMM of its own for scales that do not change along K"

    def why_by_default(self, problem: Linear8bit, target: Target) -> str:
        return f"it scales each block's sums on the chip, at any of M={problem.rows} rows"

    def dynamic_sizes(self, problem: Linear8bit) -> DynamicSizes:
        return DynamicSizes.ADAPTS

    def tiles(self, problem: Linear8bit, target: Target) -> Sequence[Tile]:
        return [hopper.TILE]

    def apply(self, problem: Linear8bit, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        return tuple(launching.solve(operands.coded(problem, packs, target), target, tile, True))
