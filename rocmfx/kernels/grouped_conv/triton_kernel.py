"""Grouped convolution in Triton: which kernel can take what, and how it is called.

    y = activation((conv2d(x, weight) + bias - mean) * gamma / sqrt(variance + epsilon) + beta)

`x` and `weight` are fp16 or bf16. Sums and the epilogue are in fp32, and are rounded once. The
weight and the statistics are read on each call from the model's own tensors, with their own
strides, so there is no copy to go stale. The result has the memory format in which the kernel
worked: that of `x`, unless the kernel has only one. An infinity or a NaN stays in its group, and in
the outputs whose windows hold it. An empty batch launches nothing.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor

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
from rocmfx.kernels.grouped_conv.launching import Request, grouped_conv
from rocmfx.kernels.grouped_conv.layer import Layer
from rocmfx.problems.grouped_conv import GroupedConv
from rocmfx.targets import KIB, Target

# Offsets are 32-bit, and so are the indices of lanes past the end of the last tile.
_MOST_ELEMENTS = 2**31 - 2**24
_FEWEST_OUTPUTS = 2**20


class _Conv(Kernel[GroupedConv]):
    method: ClassVar[str]

    def refusal(self, problem: GroupedConv, target: Target) -> str | None:
        if reason := why_not_gpu(target) or why_not_half(problem.x.dtype):
            return reason
        if 0 in problem.weight.shape:
            return "its weight is empty"
        for shape in (problem.x.shape, problem.weight.shape, problem.output_shape):
            if math.prod(shape) > _MOST_ELEMENTS:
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

    def works_channels_last(self, problem: GroupedConv) -> bool:
        return strided.has_channels_last(problem.x)

    def tiles(self, problem: GroupedConv, target: Target) -> Sequence[Tile]:
        p, channels_last, _ = self._arranged(problem)
        layer = _layer(p, channels_last, _pitch(p.x, channels_last))
        return tiles.TABLES[self.method](layer, p.output_shape, target)

    def apply(self, problem: GroupedConv, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        p, channels_last, is_upright = self._arranged(problem)
        x, weight, pitch = p.x, p.weight, _pitch(p.x, channels_last)
        if pitch is None:
            x = strided.relayout(x, _order(channels_last))
        if p.group_in >= 16:  # every program reads its weights, so let them come in vectors
            weight = strided.relayout(weight, strided.CHANNELS_LAST)
        request = Request(self.method, _layer(p, channels_last, pitch), target.key, tuple(tile))
        vectors = p.bias, p.mean, p.variance, p.gamma, p.beta
        bias, mean, variance, gamma, beta = (v if v is None else v.contiguous() for v in vectors)
        y = grouped_conv(x, weight, bias, mean, variance, gamma, beta, request.encoded())
        return (y.mT if is_upright else y,)

    def _arranged(self, problem: GroupedConv) -> tuple[GroupedConv, bool, bool]:
        """The problem as launched, whether channels last, and whether it was stood upright.

        Kernels slide downwards, so they take a single row as a single column.
        """
        p, channels_last = problem, self.works_channels_last(problem)
        if not (channels_last and p.taps[0] == 1 and _torch.surely(p.x.shape[2] == 1)):
            return p, channels_last, False
        axes = {name: getattr(p, name)[::-1] for name in ("stride", "padding", "dilation")}
        return dataclasses.replace(p, x=p.x.mT, weight=p.weight.mT, **axes), True, True


def _layer(p: GroupedConv, channels_last: bool, pitch: int | None) -> Layer:
    (above, below), (left, right) = p.padding
    return Layer(
        groups=p.groups,
        group_in=p.group_in,
        group_out=p.group_out,
        taps_h=p.taps[0],
        taps_w=p.taps[1],
        stride_h=p.stride[0],
        stride_w=p.stride[1],
        dilation_h=p.dilation[0],
        dilation_w=p.dilation[1],
        pad_h=above,
        pad_below=below,
        pad_w=left,
        pad_right=right,
        channels_last=channels_last,
        pitch=pitch or int(p.x.shape[1]),
        epsilon=p.epsilon,
        activation=p.activation,
    )


def _order(channels_last: bool) -> tuple[int, ...]:
    return strided.CHANNELS_LAST if channels_last else strided.CONTIGUOUS


def _pitch(x: Tensor, channels_last: bool) -> int | None:
    """If `x` is some of the channels of a dense tensor, how many that tensor has."""
    batch, channels, height, width = x.shape
    if strided.is_dense(x, _order(channels_last)) or _torch.hint(x.numel()) == 0:
        return None
    if channels_last:
        pitch = _torch.hint(x.stride(2 if _torch.surely(width == 1) else 3))
    else:
        pitch = _torch.hint(x.stride(0)) // _torch.hint(height * width)
    whole = batch, pitch, height, width
    strides = strided.dense_strides(whole, _order(channels_last))
    is_slice = pitch > int(channels) and strided.has_strides(x, strides)
    return pitch if is_slice and math.prod(whole) <= _MOST_ELEMENTS else None


def _why_not_depthwise(problem: GroupedConv) -> str | None:
    if problem.group_in > 1:
        return f"a group has {problem.group_in} input channels, not 1"
    return None


def _why_too_many_taps(problem: GroupedConv, most: int) -> str | None:
    height, width = problem.taps
    if height * width > most:
        return f"a {height}x{width} filter has more than the {most} taps that stay on the chip"
    return None


def _width(problem: GroupedConv) -> int:
    return max(problem.group_in, problem.group_out)


def _suits_planar(problem: GroupedConv) -> bool:
    """Whether rows load in whole vectors, and few enough of them are read twice."""
    is_aligned = problem.x.shape[3] % 8 == 0 and problem.taps[0] <= 3
    return is_aligned and not strided.has_channels_last(problem.x)


class DepthwiseConv(_Conv):
    name = "triton.depthwise_conv"
    method = "depthwise"

    def limit(self, problem: GroupedConv, target: Target) -> str | None:
        return _why_not_depthwise(problem) or _why_too_many_taps(problem, tiles.MOST_DEPTHWISE_TAPS)

    def why_not_by_default(self, problem: GroupedConv, target: Target) -> str | None:
        if _suits_planar(problem) and PlanarConv().limit(problem, target) is None:
            return "its rows are contiguous and aligned, which suits triton.planar_conv"
        return super().why_not_by_default(problem, target)


class PlanarConv(_Conv):
    name = "triton.planar_conv"
    method = "planar"

    def limit(self, problem: GroupedConv, target: Target) -> str | None:
        stride, dilation = problem.stride[1], problem.dilation[1]
        if reason := _why_not_depthwise(problem):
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


class MergedConv(_Conv):
    name = "triton.grouped_conv"
    uses_matrix_unit = True
    method = "merged"

    def limit(self, problem: GroupedConv, target: Target) -> str | None:
        width = _width(problem)
        if width > 64:
            return f"a group has {width} channels, more than the 64 whose filter stays on the chip"
        most = tiles.most_merged_taps(width, self.works_channels_last(problem), target)
        if reason := _why_too_many_taps(problem, most):
            return reason
        layer = _layer(problem, True, None)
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
        if _width(problem) > 32 and problem.stride != (1, 1):
            return f"with a stride, groups of {_width(problem)} channels gain little from sliding"
        return super().why_not_by_default(problem, target)


class StreamedConv(_Conv):
    name = "triton.streamed_conv"
    uses_matrix_unit = True
    method = "streamed"

    def limit(self, problem: GroupedConv, target: Target) -> str | None:
        return why_no_matrix_product(target)

    def why_not_timed(self, problem: GroupedConv, target: Target) -> str | None:
        if (narrowest := min(problem.group_in, problem.group_out)) >= 128:
            return f"groups of {narrowest} channels already fill the library's tiles"
        rivals = DepthwiseConv(), PlanarConv(), *([MergedConv()] if _width(problem) <= 32 else [])
        if any(rival.limit(problem, target) is None for rival in rivals):
            return "it reads the input once for each tap, and another kernel does not"
        return None

    def why_not_by_default(self, problem: GroupedConv, target: Target) -> str | None:
        if _width(problem) >= 64:
            return f"groups of {_width(problem)} channels nearly fill the library's tiles"
        return super().why_not_by_default(problem, target)
