"""Our few-row GEMM: which problems it takes, and how it is called. See `few_rows.py`."""

from collections.abc import Sequence

from rocmfx import _torch
from rocmfx.kernels import parts
from rocmfx.kernels.base import (
    DynamicSizes,
    Kernel,
    Tensors,
    Tile,
    why_no_matrix_product,
    why_not_gpu,
)
from rocmfx.kernels.linear import frozen, launching, layout
from rocmfx.kernels.linear.few_rows import WIDEST_STRIDE
from rocmfx.kernels.linear.tiles import FEW_ROWS, tiles
from rocmfx.kernels.parts import flat, rules
from rocmfx.problems.linear import Linear
from rocmfx.targets import Target


class _TritonLinear(Kernel[Linear]):
    shuffled: bool
    uses_matrix_unit = True
    parts = parts.ALL

    def refusal(self, problem: Linear, target: Target) -> str | None:
        if reason := layout.why_ineligible(problem, self.shuffled) or why_not_gpu(target):
            return reason
        if (depth := problem.x.shape[1]) > WIDEST_STRIDE:
            return f"K={depth} is over {WIDEST_STRIDE}"
        return rules.why_not(problem.joined) or why_no_matrix_product(target)

    def why_not_timed(self, problem: Linear, target: Target) -> str | None:
        if (rows := problem.x.shape[0]) > FEW_ROWS:
            return f"M={rows} rows: the vendor's GEMM is faster above {FEW_ROWS}"
        return None

    def why_not_by_default(self, problem: Linear, target: Target) -> str | None:
        rows, depth = problem.x.shape
        too_small = layout.why_too_small(sum(problem.widths), depth)
        return too_small or rules.why_not_by_default(problem.joined, rows)

    def why_by_default(self, problem: Linear, target: Target) -> str:
        rows, depth = problem.x.shape
        size = layout.why_large_enough(sum(problem.widths), depth)
        return f"M={rows} is at most {FEW_ROWS} rows and {size}, so reading the weight dominates"

    def tiles(self, problem: Linear, target: Target) -> Sequence[Tile]:
        rows, depth = problem.x.shape
        return tiles(
            rows, problem.widths, depth, problem.gated, self.shuffled, target, problem.joined
        )

    def apply(self, problem: Linear, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        tensors, constants = flat.flattened(problem.joined)
        results = launching.linear(
            problem.x,
            weights=packs or problem.weights,
            biases=problem.biases,
            shuffled=self.shuffled,
            activation=problem.activation,
            gated=problem.gated,
            parts=tensors,
            constants=constants,
            scale=problem.scale,
            target=target.key,
            tile=tile,
        )
        return tuple(results)


class ShuffledLinear(_TritonLinear):
    """Reads preshuffled copies of the weights."""

    name = "triton.linear"
    shuffled = True

    def dynamic_sizes(self, problem: Linear) -> DynamicSizes:
        return DynamicSizes.UNSUITED  # with only the copy, many rows cannot go to the vendor

    def why_not_by_default(self, problem: Linear, target: Target) -> str | None:
        in_place = target.vendor == "nvidia" and not InPlaceLinear().refusal(problem, target)
        return super().why_not_by_default(problem, target) or (
            "a packed copy is no faster on NVIDIA GPUs" if in_place else None
        )

    def why_not_trained(self, problem: Linear, target: Target) -> str | None:
        return frozen.PACK_GOES_STALE

    def pack(self, problem: Linear, target: Target) -> Tensors:
        return tuple(map(layout.shuffle_weight, problem.weights))


class InPlaceLinear(_TritonLinear):
    """Reads the model's own weights, so it costs no memory and has nothing to keep fresh."""

    name = "triton.linear_in_place"
    shuffled = False

    def dynamic_sizes(self, problem: Linear) -> DynamicSizes:
        if any(_torch.hint(width) % 8 for width in problem.widths):
            return DynamicSizes.UNSUITED  # at many rows Inductor pads it for the vendor's GEMM
        return DynamicSizes.LARGE_GO_TO_VENDOR if problem.scale == 1 else DynamicSizes.ADAPTS

    def refusal(self, problem: Linear, target: Target) -> str | None:
        if reason := super().refusal(problem, target):
            return reason
        strides = problem.weights[0].stride()
        if any(weight.stride() != strides for weight in problem.weights):
            return "the weights have different strides"
        if any(stride > WIDEST_STRIDE for stride in strides):
            return f"the weight's strides {strides} are over {WIDEST_STRIDE}"
        return None

    def why_not_trained(self, problem: Linear, target: Target) -> str | None:
        return frozen.why_not_bare(problem) or frozen.why_too_long(problem.x.shape[0])
