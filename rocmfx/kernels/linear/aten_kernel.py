"""Sibling projections as one call to the vendor's GEMM, on a stacked copy of their weights."""

import torch.nn.functional as F

from rocmfx.kernels.base import Kernel, Tensors, Tile
from rocmfx.kernels.linear import stacking
from rocmfx.problems.linear import Linear
from rocmfx.targets import Target

_MOST_ROWS = 512


class MergedLinear(Kernel[Linear]):
    name = "aten.merged_linear"
    is_differentiable = True  # and the backward reads the pack, not the weights

    def is_relevant(self, problem: Linear, target: Target) -> bool:
        return len(problem.weights) > 1

    def refusal(self, problem: Linear, target: Target) -> str | None:
        if len(problem.weights) == 1:
            return "there is one weight, so nothing to merge"
        return stacking.why_not_stacked(problem)

    def why_not_timed(self, problem: Linear, target: Target) -> str | None:
        if (rows := problem.x.shape[0]) > _MOST_ROWS:
            return f"M={rows} rows fill the GPU without merging, which pays up to {_MOST_ROWS}"
        return None

    def why_not_by_default(self, problem: Linear, target: Target) -> str | None:
        return "merging is no faster on a CPU" if target.vendor == "cpu" else None

    def why_by_default(self, problem: Linear, target: Target) -> str:
        rows, count = problem.x.shape[0], len(problem.weights)
        return f"M={rows} is at most {_MOST_ROWS} rows, so one product beats {count}"

    def pack(self, problem: Linear, target: Target) -> Tensors:
        return stacking.stacked(problem)

    def apply(self, problem: Linear, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        bias = stacking.stacked_bias(problem, packs)
        return stacking.unstacked(problem, F.linear(problem.x, packs[0], bias))
