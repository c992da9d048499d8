"""Our 8-bit GEMM: which problems it takes, and how it is called. See `product.py`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rocmfx.kernels import parts
from rocmfx.kernels.base import (
    DynamicSizes,
    Tensors,
    Tile,
    why_no_matrix_product,
    why_not_gpu,
    why_not_half,
)
from rocmfx.kernels.linear.few_rows import WIDEST_STRIDE
from rocmfx.kernels.linear.layout import why_large_enough, why_too_small
from rocmfx.kernels.linear.tiles import FEW_ROWS
from rocmfx.kernels.linear_8bit import launching, operands, quantising, vendor
from rocmfx.kernels.linear_8bit.tiles import LEAST_DEPTH, tiles
from rocmfx.kernels.parts import rules
from rocmfx.kernels.quant_8bit.rules import why_inexact
from rocmfx.problems.linear_8bit import Linear8bit, Weight8bit
from rocmfx.problems.quant_8bit import WHOLE
from rocmfx.targets import Target

_DEEPEST_INT8 = 2**17 - 1  # products of -128 that an int32 can sum
_TOO_MANY_TO_DECODE = 8 * vendor.DECODING_ROWS


class TritonLinear8bit(operands.Trainable):
    name = "triton.linear_8bit"
    uses_matrix_unit = True
    parts = parts.ALL | {"quantiser"}
    yardstick = "triton.quant_then_linear_8bit"

    def refusal(self, problem: Linear8bit, target: Target) -> str | None:
        if reason := why_not_gpu(target) or why_no_matrix_product(target):
            return reason
        if isinstance(problem.x, Tensor) and (reason := why_not_half(problem.x.dtype)):
            return reason
        depth, is_int8 = problem.depth, operands.formats(problem, target)[0] == torch.int8
        if not (depth and all(problem.widths)):
            return f"the weight is empty (N={min(problem.widths)}, K={depth})"
        if depth > (deepest := _DEEPEST_INT8 if is_int8 else WIDEST_STRIDE):
            return f"K={depth} is over {deepest}"
        for size in operands.block_depths(problem):
            if size % LEAST_DEPTH:
                return f"its scales change every {size} along K, not a multiple of {LEAST_DEPTH}"
        coded = [x for x in problem.weights if isinstance(x, Weight8bit)]
        if len({weight.scales.dtype for weight in coded}) > 1:
            return "the weights' scales have different dtypes"
        strides = [weight.codes.stride() for weight in coded]
        if any(each != strides[0] for each in strides):
            return "the weights have different strides"
        if strides and max(strides[0]) > WIDEST_STRIDE // 4:
            return f"the weight's strides {strides[0]} are over {WIDEST_STRIDE // 4}"
        return _why_not_parts(problem, target) if problem.parts() else None

    def why_not_timed(self, problem: Linear8bit, target: Target) -> str | None:
        if operands.formats(problem, target)[0] is None and problem.rows > _TOO_MANY_TO_DECODE:
            return f"M={problem.rows} rows: decoding the weight once for all is faster"
        return None

    def why_not_by_default(self, problem: Linear8bit, target: Target) -> str | None:
        if problem.rows > FEW_ROWS:
            return f"M={problem.rows} rows: above {FEW_ROWS}, only timing can tell if it is faster"
        if problem.quantizer and (rows := problem.rows) > 1:
            return f"each workgroup would quantise all M={rows} rows, which only timing can judge"
        if problem.quantizer and target.vendor == "amd":
            return "too few outputs share a workgroup's quantising, which only timing can judge"
        repeats = rules.why_not_by_default(problem.joined, problem.rows)
        return repeats or why_too_small(sum(problem.widths), problem.depth)

    def why_by_default(self, problem: Linear8bit, target: Target) -> str:
        rows, size = problem.rows, why_large_enough(sum(problem.widths), problem.depth)
        return f"M={rows} is at most {FEW_ROWS} rows and {size}, so reading the weight dominates"

    def dynamic_sizes(self, problem: Linear8bit) -> DynamicSizes:
        return DynamicSizes.LARGE_GO_TO_VENDOR

    def tiles(self, problem: Linear8bit, target: Target) -> Sequence[Tile]:
        """With `quantize`, many rows may also go to the vendor: there is no original to do that."""
        ours = tiles(problem, target)
        return [(), *ours] if operands.is_dense(problem) and problem.rows > FEW_ROWS else ours

    def apply(self, problem: Linear8bit, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        return tuple(launching.solve(operands.coded(problem, packs, target), target, tile))


def _why_not_parts(problem: Linear8bit, target: Target) -> str | None:
    quantizer = problem.quantizer
    if problem.rows > (most := quantising.MOST_ROWS if quantizer else FEW_ROWS):
        return f"M={problem.rows} rows, and parts join at up to {most}"
    if quantizer is None:
        is_coded = operands.formats(problem, target)[0] is not None
        if is_coded and problem.parts() != {"residuals"}:
            return "its input is quantised by another kernel, so only a residual can join"
    elif (block := quantizer.block) != WHOLE:
        if block > quantising.LONGEST_BLOCK or block != operands.longest_run(problem):
            return (
                f"the input's blocks of {block} are not a power of two of up to "
                f"{quantising.LONGEST_BLOCK} that divides the weight's"
            )
        if problem.depth % block:
            return f"K={problem.depth} is not a multiple of the input's blocks of {block}"
    return rules.why_not(problem.joined) or (why_inexact(target) if quantizer else None)
