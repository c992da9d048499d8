"""The gradient of the input, as a convolution of `upstream` by the flipped, transposed weight."""

import math
from dataclasses import replace

from torch import Tensor

from rocmfx import strided
from rocmfx.kernels.base import Tile
from rocmfx.kernels.grouped_conv.arranging import layer_of
from rocmfx.kernels.grouped_conv.backward.launching import input_gradient
from rocmfx.kernels.grouped_conv.launching import Request
from rocmfx.kernels.grouped_conv.triton_kernel import (
    DepthwiseConv,
    MergedConv,
    PlanarConv,
    StreamedConv,
    TritonConv,
    suits_planar,
)
from rocmfx.problems.grouped_conv import GroupedConv
from rocmfx.targets import Target

_MOST_IN_A_CELL = 16  # results; the code for each is written out
_MOST_MERGED_TAPS = 25  # more leave no registers for the values under them


def transposed(p: GroupedConv, upstream: Tensor) -> GroupedConv:
    """That convolution. Its stride is how far apart to spread `upstream` first.

    Its padding is negative where that of `p` gives outputs that read no input.
    """
    weight = p.weight.unflatten(0, (p.groups, p.group_out)).flip(3, 4).permute(0, 2, 3, 4, 1)
    weight = weight.contiguous().flatten(0, 1).permute(0, 3, 1, 2)
    down, across = (
        (dilation * (taps - 1) - before, dilation * (taps - 1) - after)
        for taps, dilation, (before, after) in zip(p.taps, p.dilation, p.padding)
    )
    return replace(p, x=upstream, weight=weight, bias=None, padding=(down, across))


def _is_plain(turned: GroupedConv) -> bool:
    """Whether it is a convolution like any other, which the forward kernels can take."""
    return turned.stride == (1, 1) and min(map(min, turned.padding)) >= 0


def kernel_for(turned: GroupedConv, target: Target) -> TritonConv | None:
    """The forward kernel that solves it, or whose method does if it is not plain."""
    depthwise, merged = DepthwiseConv(), MergedConv()
    if _is_plain(turned):
        kernels = [depthwise, PlanarConv(), merged, StreamedConv()]
        if suits_planar(turned):
            kernels.insert(0, PlanarConv())
    else:
        kernels = (
            [depthwise, merged] if math.prod(turned.taps) <= _MOST_MERGED_TAPS else [depthwise]
        )
        kernels = kernels if math.prod(turned.stride) <= _MOST_IN_A_CELL else []
    return next((kernel for kernel in kernels if kernel.limit(turned, target) is None), None)


def by_transposing(
    p: GroupedConv, upstream: Tensor, target: Target, tile: Tile = ()
) -> Tensor | None:
    """The gradient, in the memory format of `upstream`. None if no kernel of ours gives it."""
    turned = transposed(p, upstream)
    if (kernel := kernel_for(turned, target)) is None:
        return None
    if _is_plain(turned):
        return kernel.apply(turned, (), target, tile)[0]
    layer = layer_of(turned, strided.has_channels_last(upstream), None)
    request = Request(kernel.method, layer, target.key, tuple(tile))
    return input_gradient(upstream, turned.weight, p.x.shape[2], p.x.shape[3], request.encoded())
