"""Many rows: the weight is expanded once, for the vendor's GEMM, and freed at once."""

import torch

from rocmfx import _torch
from rocmfx.kernels.base import why_no_matrix_product
from rocmfx.kernels.linear_4bit import expanding, launching, operands, triton_kernel
from rocmfx.kernels.linear_4bit.launching import MOST_ROWS_THAT_PAY
from rocmfx.problems.linear_4bit import Linear4bit
from rocmfx.targets import Target

_MOST_ROWS_WORTH_TIMING = 4096


def _launch(call: launching.Call, target: Target, tile: list[int]) -> None:
    if len(call.x) <= MOST_ROWS_THAT_PAY:
        return triton_kernel.launch(call, target, [])
    tensors = call.words, call.scales, *call.nested
    weight = expanding.launch(tensors, call.format, call.x.dtype, target)
    if call.bias is None:
        torch.mm(call.x, weight.T, out=call.out)
    else:
        torch.addmm(call.bias.to(weight.dtype), call.x, weight.T, out=call.out)


class ExpandedLinear4bit(launching.DecodingKernel):
    """Where the sizes vary, it leaves calls of few rows to the Triton kernel that decodes."""

    name = "triton.linear_4bit_expanded"
    op = staticmethod(launching.as_op("triton_linear_4bit_expanded", _launch))

    def is_relevant(self, problem: Linear4bit, target: Target) -> bool:
        is_few = _torch.surely(problem.x.shape[0] <= MOST_ROWS_THAT_PAY)
        return not (is_few or problem.input_scale_mode)

    def refusal(self, problem: Linear4bit, target: Target) -> str | None:
        if not self.is_relevant(problem, target):
            return f"it serves an input in 16 bits of over {MOST_ROWS_THAT_PAY} rows"
        return why_no_matrix_product(target) or super().refusal(problem, target)

    def why_not_timed(self, problem: Linear4bit, target: Target) -> str | None:
        if (rows := problem.sizes[0]) > _MOST_ROWS_WORTH_TIMING:
            return f"with M={rows} rows, decoding is too small a share of the time to gain from"
        return None

    def why_not_by_default(self, problem: Linear4bit, target: Target) -> str | None:
        if problem.sizes[0] > MOST_ROWS_THAT_PAY:
            return "only timing can tell if it decodes the weight faster than the graph does"
        return None

    def why_not_trained(self, problem: Linear4bit, target: Target) -> str | None:
        return operands.why_not_trained(problem)
