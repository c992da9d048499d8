"""Attention's gradients."""

from dataclasses import replace

from rocmfx.kernels.attention.backward.aiter_kernel import AiterAttentionBackward
from rocmfx.kernels.attention.backward.examples import examples
from rocmfx.kernels.attention.backward.gate import GATE
from rocmfx.kernels.attention.backward.hopper_kernel import HopperAttentionBackward
from rocmfx.kernels.attention.backward.triton_kernel import TritonAttentionBackward
from rocmfx.kernels.attention.reference import reference
from rocmfx.kernels.base import Operation
from rocmfx.kernels.gradients import by_autograd
from rocmfx.problems.attention import AttentionGradients

OPERATION = Operation(
    AttentionGradients,
    by_autograd(lambda problem: reference(replace(problem, zero_empty_rows=True))),
    [AiterAttentionBackward(), HopperAttentionBackward(), TritonAttentionBackward()],
    examples,
    GATE,
)
