"""Linear on 4-bit weights in plain PyTorch, and the kernel that runs it where no other can."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rocmfx.kernels.base import Kernel, Tensors, Tile
from rocmfx.kernels.linear_4bit import operands
from rocmfx.kernels.mxfp4_quant import reference as mxfp4
from rocmfx.problems.linear_4bit import (
    ABSMAX_GROUP,
    CodeBookWeight,
    DenseWeight,
    Linear4bit,
    Mxfp4Weight,
)
from rocmfx.targets import Target


def reference(problem: Linear4bit) -> Tensors:
    x, weight, bias = problem.x, problem.weight, problem.bias
    wide = torch.promote_types(x.dtype, torch.float32)
    if problem.input_scale_mode:
        x = mxfp4.dequantize(
            *mxfp4.quantize(x, problem.input_scale_mode, problem.like_torchao), wide
        )
    if isinstance(weight, DenseWeight):
        weight = Mxfp4Weight(*mxfp4.quantize(weight.values, "even"))
    bias = None if bias is None else bias.to(wide)
    return (F.linear(x.to(wide), decoded(weight, wide), bias).to(problem.x.dtype),)


def decoded(weight: Mxfp4Weight | CodeBookWeight, dtype: torch.dtype) -> Tensor:
    if isinstance(weight, Mxfp4Weight):
        return mxfp4.dequantize(weight.codes, weight.plain_scales(), dtype)
    absmax = weight.absmax.flatten()
    if weight.absmax_book is not None:
        assert weight.absmax_scales is not None and weight.absmax_offset is not None
        groups = weight.absmax_scales.repeat_interleave(ABSMAX_GROUP)[: len(absmax)]
        absmax = weight.absmax_book[absmax.long()] * groups + weight.absmax_offset
    codes = torch.stack([weight.codes >> 4, weight.codes & 15], -1).flatten(1)
    values = torch.tensor(weight.code_book, dtype=dtype, device=codes.device)[codes.long()]
    factors = absmax.to(dtype).repeat_interleave(weight.block)[: values.numel()]
    return values * factors.view(values.shape)


class AtenLinear4bit(Kernel[Linear4bit]):
    """Decodes the whole weight on each call. It lets `quantize` mean the same on a CPU."""

    name = "aten.linear_4bit"

    def is_for(self, problem: Linear4bit, target: Target) -> bool:
        return isinstance(problem.weight, DenseWeight)

    def refusal(self, problem: Linear4bit, target: Target) -> str | None:
        if not isinstance(problem.weight, DenseWeight):
            return "the graph already does this"
        return None

    def pack(self, problem: Linear4bit, target: Target) -> Tensors:
        return operands.pack(problem)

    def apply(self, problem: Linear4bit, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        x, dtype = problem.x, operands.product_dtype(problem)
        if problem.input_scale_mode:
            x = mxfp4.dequantize(*operands.quantised_input(problem), dtype)
        weight = decoded(operands.weight_of(problem, packs), dtype)
        if dtype == problem.x.dtype:
            return (F.linear(x, weight, problem.bias),)
        # A product in bf16 would be rounded to bf16 before it became fp16.
        bias = None if problem.bias is None else problem.bias.float()
        return (F.linear(x.float(), weight.float(), bias).to(problem.x.dtype),)
