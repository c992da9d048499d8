"""W4A4 through aiter's `gemm_afp4wfp4`, which takes plain scales and no bias."""

import torch
from torch import Tensor

from rocmfx.kernels import aiter_library
from rocmfx.kernels.base import Kernel, Tensors, Tile
from rocmfx.kernels.linear_4bit import operands
from rocmfx.kernels.ops import opaque
from rocmfx.problems.linear_4bit import Linear4bit, Mxfp4Weight
from rocmfx.targets import Target

_GEMM = "ops.triton.gemm.basic.gemm_afp4wfp4.gemm_afp4wfp4"


def _fake(x: Tensor, x_scales: Tensor, w: Tensor, w_scales: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty((x.shape[0], w.shape[0]), dtype=dtype)


@opaque("aiter_gemm_afp4wfp4", _fake)
def _gemm(x: Tensor, x_scales: Tensor, w: Tensor, w_scales: Tensor, dtype: torch.dtype) -> Tensor:
    if not x.numel():
        return _fake(x, x_scales, w, w_scales, dtype)
    gemm = aiter_library.function(_GEMM)
    return gemm(x=x, w=w, x_scales=x_scales, w_scales=w_scales, dtype=dtype).contiguous()


class AiterW4A4(Kernel[Linear4bit]):
    name = "aiter.gemm_afp4wfp4"
    aiter_functions = (_GEMM,)

    def is_relevant(self, problem: Linear4bit, target: Target) -> bool:
        return problem.input_scale_mode is not None

    def refusal(self, problem: Linear4bit, target: Target) -> str | None:
        return operands.why_not_w4a4(problem, target)

    def pack(self, problem: Linear4bit, target: Target) -> Tensors:
        return operands.pack(problem)

    def apply(self, problem: Linear4bit, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        weight = operands.weight_of(problem, packs)
        assert isinstance(weight, Mxfp4Weight)
        parts = *operands.quantised_input(problem), weight.codes, weight.plain_scales()
        product = _gemm(*parts, problem.x.dtype)
        return (product if problem.bias is None else product + problem.bias,)
