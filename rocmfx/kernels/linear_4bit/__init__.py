"""Linear on 4-bit weights, of which no 16-bit copy is kept."""

from rocmfx.kernels.base import Operation
from rocmfx.kernels.linear_4bit import backward
from rocmfx.kernels.linear_4bit.aiter_kernel import AiterW4A4
from rocmfx.kernels.linear_4bit.aten_kernel import AtenLinear4bit
from rocmfx.kernels.linear_4bit.direct_kernel import DirectLinear4bit
from rocmfx.kernels.linear_4bit.examples import examples
from rocmfx.kernels.linear_4bit.expanded_kernel import ExpandedLinear4bit
from rocmfx.kernels.linear_4bit.gate import GATE
from rocmfx.kernels.linear_4bit.reference import reference
from rocmfx.kernels.linear_4bit.scaled_kernel import TritonW4A4
from rocmfx.kernels.linear_4bit.staged_kernel import StagedLinear4bit
from rocmfx.kernels.linear_4bit.triton_kernel import TritonLinear4bit
from rocmfx.problems.linear_4bit import Linear4bit

OPERATION = Operation(
    Linear4bit,
    reference,
    [
        AiterW4A4(),
        StagedLinear4bit(),
        DirectLinear4bit(),
        TritonW4A4(),
        TritonLinear4bit(),
        ExpandedLinear4bit(),
        AtenLinear4bit(),
    ],
    examples,
    GATE,
    backward=backward.OPERATION,
)
