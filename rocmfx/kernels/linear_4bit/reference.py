"""Linear on 4-bit weights in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rocmfx.kernels.base import Tensors
from rocmfx.kernels.mxfp4_quant import reference as mxfp4
from rocmfx.problems.linear_4bit import (
    ABSMAX_GROUP,
    OUR_SCALE_MODE,
    CodeBookWeight,
    DenseWeight,
    Linear4bit,
    Mxfp4Weight,
)


def reference(problem: Linear4bit) -> Tensors:
    x, weight, bias = problem.x, problem.weight, problem.bias
    wide = torch.promote_types(x.dtype, torch.float32)
    if problem.input_scale_mode:
        x = mxfp4.dequantize(
            *mxfp4.quantize(x, problem.input_scale_mode, problem.like_torchao), wide
        )
    if isinstance(weight, DenseWeight):
        weight = Mxfp4Weight(*mxfp4.quantize(weight.values, OUR_SCALE_MODE))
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
