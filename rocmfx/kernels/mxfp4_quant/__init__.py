"""MXFP4 quantisation, alone or fused with what produces its input."""

from rocmfx import accuracy
from rocmfx.kernels.base import Operation
from rocmfx.kernels.mxfp4_quant import graph_ops as graph_ops
from rocmfx.kernels.mxfp4_quant import reference
from rocmfx.kernels.mxfp4_quant.aiter_kernel import AiterFusedQuantizer, AiterPlainQuantizer
from rocmfx.kernels.mxfp4_quant.examples import examples
from rocmfx.kernels.mxfp4_quant.gate import GATE
from rocmfx.kernels.mxfp4_quant.gluon_kernel import GluonQuantizer
from rocmfx.kernels.mxfp4_quant.triton_kernel import TritonQuantizer
from rocmfx.problems.mxfp4_quant import Mxfp4Quant

OPERATION = Operation(
    Mxfp4Quant,
    reference.reference,
    [AiterFusedQuantizer(), AiterPlainQuantizer(), GluonQuantizer(), TritonQuantizer()],
    examples,
    GATE,
    comparisons=(accuracy.fp4_codes, accuracy.rounded_steps),
)
