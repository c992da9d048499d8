"""Linear on FP8 and INT8 weights: aiter's GEMMs, our own, and PyTorch's for `quantize`."""

from rocmfx.kernels.base import Operation
from rocmfx.kernels.linear_8bit import aiter_kernel, backward
from rocmfx.kernels.linear_8bit.aten_kernel import AtenLinear8bit
from rocmfx.kernels.linear_8bit.examples import examples
from rocmfx.kernels.linear_8bit.gate import GATE
from rocmfx.kernels.linear_8bit.hopper_kernel import HopperLinear8bit
from rocmfx.kernels.linear_8bit.reference import reference
from rocmfx.kernels.linear_8bit.triton_kernel import TritonLinear8bit
from rocmfx.kernels.linear_8bit.two_launches import QuantThenLinear8bit
from rocmfx.problems.linear_8bit import Linear8bit

OPERATION = Operation(
    Linear8bit,
    reference,
    [
        *aiter_kernel.KERNELS,
        HopperLinear8bit(),
        TritonLinear8bit(),
        QuantThenLinear8bit(),
        AtenLinear8bit(),
    ],
    examples,
    GATE,
    backward=backward.OPERATION,
)
