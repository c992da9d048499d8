"""How a problem's tensors lie in memory, and the `Layer` that a kernel is compiled for."""

import dataclasses
import math

from torch import Tensor

from rocmfx import _torch, strided
from rocmfx.kernels.grouped_conv.layer import Layer
from rocmfx.problems.grouped_conv import GroupedConv

# Offsets are 32-bit, and so are the indices of lanes past the end of the last tile.
MOST_ELEMENTS = 2**31 - 2**24


def arranged(p: GroupedConv, channels_last: bool) -> tuple[GroupedConv, bool]:
    """The problem as launched, and whether it was stood upright.

    Kernels slide downwards, so with channels last they take a single row as a single column.
    """
    if not (channels_last and p.taps[0] == 1 and _torch.surely(p.x.shape[2] == 1)):
        return p, False
    axes = {name: getattr(p, name)[::-1] for name in ("stride", "padding", "dilation")}
    return dataclasses.replace(p, x=p.x.mT, weight=p.weight.mT, **axes), True


def layer_of(p: GroupedConv, channels_last: bool, pitch: int | None) -> Layer:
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


def order_of(channels_last: bool) -> tuple[int, ...]:
    return strided.CHANNELS_LAST if channels_last else strided.CONTIGUOUS


def pitch_of(x: Tensor, channels_last: bool) -> int | None:
    """If `x` is some of the channels of a dense tensor, how many that tensor has."""
    batch, channels, height, width = x.shape
    if strided.is_dense(x, order_of(channels_last)) or _torch.hint(x.numel()) == 0:
        return None
    if channels_last:
        pitch = _torch.hint(x.stride(2 if _torch.surely(width == 1) else 3))
    else:
        pitch = _torch.hint(x.stride(0)) // _torch.hint(height * width)
    whole = batch, pitch, height, width
    strides = strided.dense_strides(whole, order_of(channels_last))
    is_slice = pitch > int(channels) and strided.has_strides(x, strides)
    return pitch if is_slice and math.prod(whole) <= MOST_ELEMENTS else None
