"""Linear on 4-bit weights in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rocmfx.kernels.activations import REFERENCES
from rocmfx.kernels.base import Tensors
from rocmfx.kernels.mxfp4_quant import reference as mxfp4
from rocmfx.kernels.parts import reference as parts
from rocmfx.problems.linear_4bit import (
    ABSMAX_GROUP,
    OUR_SCALE_MODE,
    DenseWeight,
    Linear4bit,
    Mxfp4Weight,
    Weight4bit,
)


def reference(problem: Linear4bit) -> Tensors:
    normed, totals = parts.before(problem.x, joined := problem.joined)
    x, wide = normed, torch.promote_types(normed.dtype, torch.float32)
    if problem.input_scale_mode:
        x = mxfp4.dequantize(
            *mxfp4.quantize(x, problem.input_scale_mode, problem.like_torchao), wide
        )
    products = [
        F.linear(x.to(wide), decoded(weight, wide), None if bias is None else bias.to(wide))
        for weight, bias in zip(problem.weights, problem.biases)
    ]
    sums = parts.adapted([y.to(normed.dtype) for y in products], normed, joined)
    activation = REFERENCES[problem.activation]
    results = [activation(sums[0]) * sums[1]] if problem.gated else list(map(activation, sums))
    return parts.after(results, joined) + totals


def decoded(weight: Weight4bit, dtype: torch.dtype) -> Tensor:
    if isinstance(weight, DenseWeight):
        weight = Mxfp4Weight(*mxfp4.quantize(weight.values, OUR_SCALE_MODE))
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
