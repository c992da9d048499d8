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
    (words,), (scales,), (bias,), (out,) = call.words, call.scales, call.biases, call.outs
    weight = expanding.launch((words, scales, *call.nested), call.format, call.x.dtype, target)
    if bias is None:
        torch.mm(call.x, weight.T, out=out)
    else:
        torch.addmm(bias.to(weight.dtype), call.x, weight.T, out=out)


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
        reason = operands.why_not_plain(problem) or why_no_matrix_product(target)
        return reason or super().refusal(problem, target)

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
