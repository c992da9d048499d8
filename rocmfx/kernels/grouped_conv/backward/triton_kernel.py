"""The gradients of grouped convolution in Triton: which kernel takes what, and how it is called.

Sums are in fp32, also between workgroups, and are rounded once. Nothing is added atomically, so
results repeat bit for bit. The kernels work in the memory format of the input, and the weight's
gradient has the weight's. An infinity or a NaN stays in its group. An empty batch gives zeros.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from torch import Tensor

from rocmfx import strided
from rocmfx.kernels.base import Kernel, Tensors, Tile, why_no_matrix_product
from rocmfx.kernels.grouped_conv.arranging import arranged, layer_of, order_of, pitch_of
from rocmfx.kernels.grouped_conv.backward import tiles
from rocmfx.kernels.grouped_conv.backward.launching import weight_gradient
from rocmfx.kernels.grouped_conv.backward.library import completed
from rocmfx.kernels.grouped_conv.backward.transposing import by_transposing
from rocmfx.kernels.grouped_conv.launching import Request
from rocmfx.kernels.grouped_conv.triton_kernel import (
    TritonConv,
    why_not_depthwise,
    width_of,
)
from rocmfx.problems.grouped_conv import GroupedConv, GroupedConvGradients
from rocmfx.targets import Target

_FEWEST_OUTPUTS = 2**21
_FEWEST_BESIDE_CUDNN = 2**24  # for groups of 32 channels, for which it has kernels of its own
_MOST_TAPS_BY_DEFAULT = 25


class _Backward(Kernel[GroupedConvGradients]):
    method: ClassVar[str]

    def refusal(self, problem: GroupedConvGradients, target: Target) -> str | None:
        p = problem.forward
        return p.why_no_gradients() or TritonConv().refusal(p, target)

    def why_not_by_default(self, problem: GroupedConvGradients, target: Target) -> str | None:
        if (outputs := math.prod(problem.forward.output_shape)) < _FEWEST_OUTPUTS:
            return f"{outputs} outputs are too few to repay its launches (under {_FEWEST_OUTPUTS})"
        return None

    def why_by_default(self, problem: GroupedConvGradients, target: Target) -> str:
        outputs = math.prod(problem.forward.output_shape)
        return f"{outputs} outputs repay its launches (from {_FEWEST_OUTPUTS})"

    def tiles(self, problem: GroupedConvGradients, target: Target) -> Sequence[Tile]:
        channels_last = strided.has_channels_last(problem.forward.x)
        p, _ = arranged(problem.forward, channels_last)
        layer = layer_of(p, channels_last, pitch_of(p.x, channels_last))
        tile, needs = tiles.WEIGHTS[self.method](layer, p.output_shape, target), problem.needs
        mixes = (tiles.WEIGHT, tiles.INPUT) if needs.x and needs.weight else ()
        return [tile, *(tile._replace(library=which) for which in mixes)]

    def apply(
        self, problem: GroupedConvGradients, packs: Tensors, target: Target, tile: Tile
    ) -> Tensors:
        needs, channels_last = problem.needs, strided.has_channels_last(problem.forward.x)
        library = tile[-1] if tile else tiles.NEITHER
        p, is_upright = arranged(problem.forward, channels_last)
        given = strided.relayout(problem.upstream[0], order_of(channels_last))
        upstream = strided.relayout(given.mT, strided.CHANNELS_LAST) if is_upright else given
        of_x = of_weight = of_bias = None
        # The weight's comes first, so that its partial sums are freed before the input's is made.
        if needs.weight and library != tiles.WEIGHT:
            of_weight, of_bias = self._of_weight(p, upstream, needs.bias, target, tile)
        if needs.x and library != tiles.INPUT:
            of_x = by_transposing(p, upstream, target)
        if is_upright:
            of_x, of_weight = (x if x is None else x.mT for x in (of_x, of_weight))
        return completed(replace(problem, upstream=(given,)), of_x, of_weight, of_bias)

    def _of_weight(
        self, p: GroupedConv, upstream: Tensor, needs_bias: bool, target: Target, tile: Tile
    ) -> tuple[Tensor, Tensor | None]:
        """The weight's gradient, and the bias's if that is needed and comes with it."""
        x, channels_last = p.x, strided.has_channels_last(p.x)
        if (pitch := pitch_of(x, channels_last)) is None:
            x = strided.relayout(x, order_of(channels_last))
        request = Request(self.method, layer_of(p, channels_last, pitch), target.key, tuple(tile))
        is_fused = needs_bias and self.method == "depthwise"
        dtype = p.bias.dtype if p.bias is not None and is_fused else None
        order = strided.axis_order(p.weight)
        of_weight, *of_bias = weight_gradient(x, upstream, order, dtype, request.encoded())
        return of_weight, next(iter(of_bias), None)


class DepthwiseConvBackward(_Backward):
    name = "triton.depthwise_conv_backward"
    method = "depthwise"

    def refusal(self, problem: GroupedConvGradients, target: Target) -> str | None:
        return super().refusal(problem, target) or why_not_depthwise(problem.forward)


class MergedConvBackward(_Backward):
    name = "triton.grouped_conv_backward"
    uses_matrix_unit = True
    method = "merged"

    def refusal(self, problem: GroupedConvGradients, target: Target) -> str | None:
        return super().refusal(problem, target) or why_no_matrix_product(target)

    def why_not_timed(self, problem: GroupedConvGradients, target: Target) -> str | None:
        p = problem.forward
        if p.group_in == p.group_out == 1:
            return "a depthwise filter fills a sixteenth of a matrix tile"
        if (narrowest := min(p.group_in, p.group_out)) >= 128:
            return f"groups of {narrowest} channels already fill the library's tiles"
        return None

    def why_not_by_default(self, problem: GroupedConvGradients, target: Target) -> str | None:
        p = problem.forward
        if (width := width_of(p)) > 64:
            return f"groups of {width} channels nearly fill the library's tiles"
        if (taps := math.prod(p.taps)) > _MOST_TAPS_BY_DEFAULT:
            return f"a filter of {taps} taps is cut into many parts, and each reads the whole input"
        suits_cudnn = p.group_in == p.group_out == 32 and strided.has_channels_last(p.x)
        is_small = math.prod(p.output_shape) < _FEWEST_BESIDE_CUDNN and p.stride == (1, 1)
        if target.vendor == "nvidia" and suits_cudnn and is_small:
            return (
                f"cuDNN is as fast for groups of 32 channels, under {_FEWEST_BESIDE_CUDNN} outputs"
            )
        return super().why_not_by_default(problem, target)
