"""The gradients of grouped and depthwise convolution."""

from rocmfx.kernels.base import Operation
from rocmfx.kernels.gradients import by_autograd
from rocmfx.kernels.grouped_conv.backward.examples import examples
from rocmfx.kernels.grouped_conv.backward.gate import GATE
from rocmfx.kernels.grouped_conv.backward.library import LibraryConvBackward
from rocmfx.kernels.grouped_conv.backward.triton_kernel import (
    DepthwiseConvBackward,
    MergedConvBackward,
)
from rocmfx.kernels.grouped_conv.reference import reference
from rocmfx.problems.grouped_conv import GroupedConvGradients

BACKWARD = Operation(
    GroupedConvGradients,
    by_autograd(reference),
    [DepthwiseConvBackward(), MergedConvBackward(), LibraryConvBackward()],
    examples,
    GATE,
)
