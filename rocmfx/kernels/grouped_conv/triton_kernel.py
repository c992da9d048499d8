"""Grouped convolution in Triton: which kernel can take what, and how it is called.

    y = activation((conv2d(x, weight) + bias - mean) * gamma / sqrt(variance + epsilon) + beta)

`x` and `weight` are fp16 or bf16. Sums and the epilogue are in fp32, and are rounded once. The
weight and the statistics are read on each call from the model's own tensors, with their own
strides, so there is no copy to go stale. The result has the memory format in which the kernel
worked: that of `x`, unless the kernel has only one. An infinity or a NaN reaches only the outputs
that the formula says it does. An empty batch launches nothing.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor

from rocmfx import _torch, layouts
from rocmfx.kernels.base import Kernel, Tensors, Tile, why_not_gpu, why_not_half
from rocmfx.kernels.grouped_conv import tiles
from rocmfx.kernels.grouped_conv.launch import grouped_conv
from rocmfx.kernels.grouped_conv.layer import Layer
from rocmfx.problems.grouped_conv import GroupedConv
from rocmfx.targets import Target

# Offsets are 32-bit, and so are the indices of lanes past the end of the last tile.
_MOST_ELEMENTS = 2**31 - 2**24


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

    def works_channels_last(self, problem: GroupedConv) -> bool:
        return layouts.has_channels_last(problem.x)

    def tiles(self, problem: GroupedConv, target: Target) -> Sequence[Tile]:
        problem, channels_last, _ = self._arranged(problem)
        fields = *_geometry(problem), channels_last, problem.x.shape[1], *problem.weight.stride()
        layer = Layer._make([*fields, problem.epsilon, problem.activation])
        return tiles.TABLES[self.method](layer, problem.output_shape, target)

    def apply(self, problem: GroupedConv, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        p, channels_last, is_upright = self._arranged(problem)
        x, pitch = _addressable(p.x, channels_last)
        vectors = (p.bias, p.mean, p.variance, p.gamma, p.beta)
        y = grouped_conv(
            x,
            p.weight,
            *(None if vector is None else vector.contiguous() for vector in vectors),
            list(p.output_shape),
            _geometry(p),
            channels_last,
            pitch,
            p.epsilon,
            p.activation,
            self.method,
            target.name,
            list(tile),
        )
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


def _geometry(p: GroupedConv) -> list[int]:
    (top, _), (left, _) = p.padding
    return [p.groups, p.group_in, p.group_out, *p.taps, *p.stride, *p.dilation, top, left]


def _addressable(x: Tensor, channels_last: bool) -> tuple[Tensor, int]:
    """`x` as some channels of a dense tensor, copied only if it is not, and that tensor's channels."""
    order = layouts.CHANNELS_LAST if channels_last else layouts.CONTIGUOUS
    batch, channels, height, width = x.shape
    if not layouts.is_dense(x, order) and _torch.hint(x.numel()):
        if channels_last:
            pitch = _torch.hint(x.stride(2 if _torch.surely(width == 1) else 3))
        else:
            pitch = _torch.hint(x.stride(0)) // _torch.hint(height * width)
        whole = batch, pitch, height, width
        is_slice = pitch > int(channels) and layouts.has_strides(
            x, layouts.dense_strides(whole, order)
        )
        if is_slice and math.prod(whole) <= _MOST_ELEMENTS:
            return x, pitch
    return layouts.relayout(x, order), int(channels)


def _why_not_depthwise(problem: GroupedConv) -> str | None:
    if problem.group_in > 1:
        return f"a group has {problem.group_in} input channels, not 1"
    return None


def _why_too_many_taps(problem: GroupedConv, most: int) -> str | None:
    height, width = problem.taps
    if height * width > most:
        return f"a {height}x{width} filter has more than the {most} taps that stay on the chip"
    return None


class DepthwiseConv(_Conv):
    name = "triton.depthwise_conv"
    method = "depthwise"

    def limit(self, problem: GroupedConv, target: Target) -> str | None:
        return _why_not_depthwise(problem) or _why_too_many_taps(problem, tiles.MOST_DEPTHWISE_TAPS)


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

    def works_channels_last(self, problem: GroupedConv) -> bool:
        return False


class MergedConv(_Conv):
    name = "triton.grouped_conv"
    method = "merged"

    def limit(self, problem: GroupedConv, target: Target) -> str | None:
        width = max(problem.group_in, problem.group_out)
        if width > 64:
            return f"a group has {width} channels, more than the 64 whose filter stays on the chip"
        return _why_too_many_taps(problem, tiles.most_merged_taps(width))


class StreamedConv(_Conv):
    name = "triton.streamed_conv"
    method = "streamed"
