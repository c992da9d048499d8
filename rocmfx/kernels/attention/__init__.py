"""Attention."""

from rocmfx.kernels.attention import backward
from rocmfx.kernels.attention.aiter_kernel import AiterAttention
from rocmfx.kernels.attention.aten_kernel import Sdpa
from rocmfx.kernels.attention.examples import examples
from rocmfx.kernels.attention.gate import GATE
from rocmfx.kernels.attention.gluon_kernel import GluonAttention, GluonPagedAttention
from rocmfx.kernels.attention.hopper_kernel import HopperAttention
from rocmfx.kernels.attention.reference import reference
from rocmfx.kernels.attention.triton_kernel import TritonAttention
from rocmfx.kernels.base import Operation
from rocmfx.problems.attention import Attention

OPERATION = Operation(
    Attention,
    reference,
    [
        AiterAttention(),
        HopperAttention(),
        GluonAttention(),
        GluonPagedAttention(),
        TritonAttention(),
        Sdpa(),
    ],
    examples,
    GATE,
    backward=backward.OPERATION,
)
