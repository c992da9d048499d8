"""Mixtures of experts: a whole block of them, and one routed product by itself."""

from rocmfx.kernels.base import Operation
from rocmfx.kernels.experts import backward, examples, gate, reference
from rocmfx.kernels.experts.aiter_kernel import AiterFusedMoe
from rocmfx.kernels.experts.triton_kernel import TritonExperts, TritonRoutedLinear
from rocmfx.problems.experts import Experts, RoutedLinear

OPERATION = Operation(
    Experts,
    reference.experts,
    [AiterFusedMoe(), TritonExperts()],
    examples.experts,
    gate.EXPERTS,
    backward=backward.OPERATION,
)
ROUTED_LINEAR = Operation(
    RoutedLinear,
    reference.routed_linear,
    [TritonRoutedLinear()],
    examples.routed_linear,
    gate.ROUTED,
    backward=backward.ROUTED_LINEAR,
)
