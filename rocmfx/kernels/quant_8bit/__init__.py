"""Quantising to FP8 or INT8, alone or fused with what produces the input."""

from rocmfx import accuracy
from rocmfx.kernels.base import Operation
from rocmfx.kernels.quant_8bit import reference
from rocmfx.kernels.quant_8bit.examples import examples
from rocmfx.kernels.quant_8bit.gate import GATE
from rocmfx.kernels.quant_8bit.triton_kernel import TritonQuantizer8bit
from rocmfx.problems.quant_8bit import Quant8bit

OPERATION = Operation(
    Quant8bit,
    reference.reference,
    [TritonQuantizer8bit()],
    examples,
    GATE,
    comparisons=(accuracy.by_dtype, reference.compare_scales),
)
