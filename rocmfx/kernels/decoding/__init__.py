"""A decoding step's attention in one launch, with its norms, RoPE and the caches' writes."""

from rocmfx import accuracy
from rocmfx.kernels.base import Operation
from rocmfx.kernels.decoding.examples import examples
from rocmfx.kernels.decoding.gate import GATE
from rocmfx.kernels.decoding.reference import by_worst_row, reference
from rocmfx.kernels.decoding.triton_kernel import TritonDecoding
from rocmfx.problems.decoding import Decoding

OPERATION = Operation(
    Decoding,
    reference,
    [TritonDecoding()],
    examples,
    GATE,
    comparisons=(accuracy.floats, by_worst_row, by_worst_row),
)
