"""The vendor's GEMM on a decoded weight, for `quantize` where no other kernel can run."""

import torch.nn.functional as F

from rocmfx.kernels.base import Tensors, Tile
from rocmfx.kernels.linear_4bit import operands
from rocmfx.kernels.linear_4bit.reference import decoded
from rocmfx.kernels.mxfp4_quant import reference as mxfp4
from rocmfx.problems.linear_4bit import DenseWeight, Linear4bit
from rocmfx.targets import Target


class AtenLinear4bit(operands.Trainable):
    """Decodes the whole weight on each call. It lets `quantize` mean the same on a CPU."""

    name = "aten.linear_4bit"

    def is_relevant(self, problem: Linear4bit, target: Target) -> bool:
        return isinstance(problem.weights[0], DenseWeight)

    def refusal(self, problem: Linear4bit, target: Target) -> str | None:
        if not self.is_relevant(problem, target):
            return "the graph already does this"
        return operands.why_not_plain(problem)

    def apply(self, problem: Linear4bit, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        x, dtype = problem.x, operands.product_dtype(problem)
        if problem.input_scale_mode:
            x = mxfp4.dequantize(*operands.quantised_input(problem), dtype)
        weight, (bias,) = decoded(operands.weights_of(problem, packs)[0], dtype), problem.biases
        if dtype == problem.x.dtype:
            return (F.linear(x, weight, bias),)
        # A product in bf16 would be rounded to bf16 before it became fp16.
        bias = None if bias is None else bias.float()
        return (F.linear(x.float(), weight.float(), bias).to(problem.x.dtype),)
