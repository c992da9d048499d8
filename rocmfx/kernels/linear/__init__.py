"""Linear: aiter's preshuffled GEMMs, our few-row GEMM, and a merged product in plain PyTorch."""

from rocmfx.kernels.base import Operation
from rocmfx.kernels.linear import backward
from rocmfx.kernels.linear.aiter_kernel import AiterAssemblyGemm, AiterHipbMm
from rocmfx.kernels.linear.aten_kernel import MergedLinear
from rocmfx.kernels.linear.examples import examples
from rocmfx.kernels.linear.gate import GATE
from rocmfx.kernels.linear.reference import reference
from rocmfx.kernels.linear.triton_kernel import InPlaceLinear, ShuffledLinear
from rocmfx.problems.linear import Linear

OPERATION = Operation(
    Linear,
    reference,
    [AiterHipbMm(), AiterAssemblyGemm(), ShuffledLinear(), InPlaceLinear(), MergedLinear()],
    examples,
    GATE,
    backward=backward.OPERATION,
)
