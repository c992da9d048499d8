"""Grouped convolution in Triton: which kernel can take what, and how it is called.

    y = activation((conv2d(x, weight) + bias - mean) * gamma / sqrt(variance + epsilon) + beta)

`x` and `weight` are fp16 or bf16. Sums and the epilogue are in fp32, and are rounded once. The
weight and the statistics are read on each call from the model's own tensors, with their own
strides, so there is no copy to go stale. The result has the memory format in which the kernel
worked: that of `x`, unless the kernel has only one. An infinity or a NaN stays in its group, and in
the outputs whose windows hold it. An empty batch launches nothing.
"""

import math
from collections.abc import Sequence
from typing import ClassVar

from rocmfx import _torch, strided
from rocmfx.kernels.base import (
    Kernel,
    Tensors,
    Tile,
    why_no_matrix_product,
    why_not_gpu,
    why_not_half,
)
from rocmfx.kernels.grouped_conv import tiles
from rocmfx.kernels.grouped_conv.arranging import (
    MOST_ELEMENTS,
    arranged,
    layer_of,
    order_of,
    pitch_of,
)
from rocmfx.kernels.grouped_conv.launching import Request, grouped_conv
from rocmfx.problems.grouped_conv import GroupedConv
from rocmfx.targets import KIB, Target

_FEWEST_OUTPUTS = 2**20


class TritonConv(Kernel[GroupedConv]):
    method: ClassVar[str]

    def refusal(self, problem: GroupedConv, target: Target) -> str | None:
        if reason := why_not_gpu(target) or why_not_half(problem.x.dtype):
            return reason
        if 0 in problem.weight.shape:
            return "its weight is empty"
        for shape in (problem.x.shape, problem.weight.shape, problem.output_shape):
            if math.prod(shape) > MOST_ELEMENTS:
                sizes = [_torch.hint(size) for size in shape]
                return f"a {sizes} tensor is too large for 32-bit offsets: split the batch"
        return self.limit(problem, target)

    def limit(self, problem: GroupedConv, target: Target) -> str | None:
        """What this kernel refuses that the others may take."""
        return None

    def why_not_by_default(self, problem: GroupedConv, target: Target) -> str | None:
        if (outputs := math.prod(problem.output_shape)) < _FEWEST_OUTPUTS:
            return f"{outputs} outputs are too few to repay a launch (under {_FEWEST_OUTPUTS})"
        return None

    def why_by_default(self, problem: GroupedConv, target: Target) -> str:
        return f"{math.prod(problem.output_shape)} outputs repay a launch (from {_FEWEST_OUTPUTS})"

    def why_not_trained(self, problem: GroupedConv, target: Target) -> str | None:
        return problem.why_no_gradients()

    def works_channels_last(self, problem: GroupedConv) -> bool:
        return strided.has_channels_last(problem.x)

    def tiles(self, problem: GroupedConv, target: Target) -> Sequence[Tile]:
        channels_last = self.works_channels_last(problem)
        p, _ = arranged(problem, channels_last)
        layer = layer_of(p, channels_last, pitch_of(p.x, channels_last))
        return tiles.TABLES[self.method](layer, p.output_shape, target)

    def apply(self, problem: GroupedConv, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        channels_last = self.works_channels_last(problem)
        p, is_upright = arranged(problem, channels_last)
        x, weight, pitch = p.x, p.weight, pitch_of(p.x, channels_last)
        if pitch is None:
            x = strided.relayout(x, order_of(channels_last))
        if p.group_in >= 16:  # every program reads its weights, so let them come in vectors
            weight = strided.relayout(weight, strided.CHANNELS_LAST)
        request = Request(self.method, layer_of(p, channels_last, pitch), target.key, tuple(tile))
        vectors = p.bias, p.mean, p.variance, p.gamma, p.beta
        bias, mean, variance, gamma, beta = (v if v is None else v.contiguous() for v in vectors)
        y = grouped_conv(x, weight, bias, mean, variance, gamma, beta, request.encoded())
        return (y.mT if is_upright else y,)


def why_not_depthwise(problem: GroupedConv) -> str | None:
    if problem.group_in > 1:
        return f"a group has {problem.group_in} input channels, not 1"
    return None


def _why_too_many_taps(problem: GroupedConv, most: int) -> str | None:
    height, width = problem.taps
    if height * width > most:
        return f"a {height}x{width} filter has more than the {most} taps that stay on the chip"
    return None


def width_of(problem: GroupedConv) -> int:
    return max(problem.group_in, problem.group_out)


def suits_planar(problem: GroupedConv) -> bool:
    """Whether rows load in whole vectors, and few enough of them are read twice."""
    is_aligned = _torch.hint(problem.x.shape[3]) % 8 == 0 and problem.taps[0] <= 3
    return is_aligned and not strided.has_channels_last(problem.x)


class DepthwiseConv(TritonConv):
    name = "triton.depthwise_conv"
    method = "depthwise"

    def limit(self, problem: GroupedConv, target: Target) -> str | None:
        return why_not_depthwise(problem) or _why_too_many_taps(problem, tiles.MOST_DEPTHWISE_TAPS)

    def why_not_by_default(self, problem: GroupedConv, target: Target) -> str | None:
        if suits_planar(problem) and PlanarConv().limit(problem, target) is None:
            return "its rows are contiguous and aligned, which suits triton.planar_conv"
        return super().why_not_by_default(problem, target)


class PlanarConv(TritonConv):
    name = "triton.planar_conv"
    method = "planar"

    def limit(self, problem: GroupedConv, target: Target) -> str | None:
        stride, dilation = problem.stride[1], problem.dilation[1]
        if reason := why_not_depthwise(problem):
            return reason
        if dilation > 1 and problem.taps[1] > 1:
            return f"the dilation along a row is {dilation}, not 1"
        return f"the stride along a row is {stride}, more than 4" if stride > 4 else None

    def why_not_timed(self, problem: GroupedConv, target: Target) -> str | None:
        if strided.has_channels_last(problem.x) and DepthwiseConv().limit(problem, target) is None:
            return "it would have to transpose a channels-last input"
        return None

    def works_channels_last(self, problem: GroupedConv) -> bool:
        return False


class MergedConv(TritonConv):
    name = "triton.grouped_conv"
    uses_matrix_unit = True
    method = "merged"

    def limit(self, problem: GroupedConv, target: Target) -> str | None:
        width = width_of(problem)
        if width > 64:
            return f"a group has {width} channels, more than the 64 whose filter stays on the chip"
        most = tiles.most_merged_taps(width, self.works_channels_last(problem), target)
        if reason := _why_too_many_taps(problem, most):
            return reason
        layer = layer_of(problem, True, None)
        needed = tiles.filter_bytes(layer, tiles.block_of(layer, 16, target))
        room = target.shared_bytes
        if target.vendor == "nvidia" and needed > room * 3 // 4:  # AMD keeps it in registers
            return f"its filter takes {needed // KIB} of {room // KIB} KiB of shared memory"
        return why_no_matrix_product(target)

    def why_not_timed(self, problem: GroupedConv, target: Target) -> str | None:
        if problem.group_in == problem.group_out == 1:
            return "a depthwise filter fills a sixteenth of a matrix tile"
        return None

    def why_not_by_default(self, problem: GroupedConv, target: Target) -> str | None:
        if width_of(problem) > 32 and problem.stride != (1, 1):
            return f"with a stride, groups of {width_of(problem)} channels gain little from sliding"
        return super().why_not_by_default(problem, target)


class StreamedConv(TritonConv):
    name = "triton.streamed_conv"
    uses_matrix_unit = True
    method = "streamed"

    def limit(self, problem: GroupedConv, target: Target) -> str | None:
        return why_no_matrix_product(target)

    def why_not_timed(self, problem: GroupedConv, target: Target) -> str | None:
        if (narrowest := min(problem.group_in, problem.group_out)) >= 128:
            return f"groups of {narrowest} channels already fill the library's tiles"
        rivals = DepthwiseConv(), PlanarConv(), *([MergedConv()] if width_of(problem) <= 32 else [])
        if any(rival.limit(problem, target) is None for rival in rivals):
            return "it reads the input once for each tap, and another kernel does not"
        return None

    def why_not_by_default(self, problem: GroupedConv, target: Target) -> str | None:
        if width_of(problem) >= 64:
            return f"groups of {width_of(problem)} channels nearly fill the library's tiles"
        return super().why_not_by_default(problem, target)
