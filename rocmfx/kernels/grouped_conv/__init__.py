"""Grouped and depthwise convolution."""

from rocmfx.kernels.base import Operation
from rocmfx.kernels.grouped_conv.backward import BACKWARD
from rocmfx.kernels.grouped_conv.examples import examples
from rocmfx.kernels.grouped_conv.gate import GATE
from rocmfx.kernels.grouped_conv.reference import reference
from rocmfx.kernels.grouped_conv.triton_kernel import (
    DepthwiseConv,
    MergedConv,
    PlanarConv,
    StreamedConv,
)
from rocmfx.problems.grouped_conv import GroupedConv

OPERATION = Operation(
    GroupedConv,
    reference,
    [DepthwiseConv(), PlanarConv(), MergedConv(), StreamedConv()],
    examples,
    GATE,
    backward=BACKWARD,
)
