"""What the kernels are compiled for."""

from typing import NamedTuple


class Layer(NamedTuple):
    """The constants of a convolution. The batch and the image size are left to run time."""

    groups: int
    group_in: int
    group_out: int
    taps_h: int
    taps_w: int
    stride_h: int
    stride_w: int
    dilation_h: int
    dilation_w: int
    pad_h: int
    pad_below: int
    pad_w: int
    pad_right: int
    channels_last: bool
    pitch: int  # the channels of the dense tensor of which the input is a slice
    epsilon: float
    activation: str
    weight_out: int = 0  # this and the next three are the weight's strides, known at the launch
    weight_in: int = 0
    weight_h: int = 0
    weight_w: int = 0
