"""The gradients of a block of experts, and of one routed product."""

from rocmfx.kernels.base import Operation
from rocmfx.kernels.experts import reference
from rocmfx.kernels.experts.backward import examples, gate
from rocmfx.kernels.experts.backward.triton_kernel import (
    TritonExpertsBackward,
    TritonRoutedLinearBackward,
)
from rocmfx.kernels.gradients import by_autograd
from rocmfx.problems.experts_gradients import ExpertsGradients, RoutedLinearGradients

OPERATION = Operation(
    ExpertsGradients,
    by_autograd(reference.experts),
    [TritonExpertsBackward()],
    examples.experts,
    gate.EXPERTS,
)
ROUTED_LINEAR = Operation(
    RoutedLinearGradients,
    by_autograd(reference.routed_linear),
    [TritonRoutedLinearBackward()],
    examples.routed_linear,
    gate.ROUTED,
)
