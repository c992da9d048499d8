"""W4A4 through aiter's `gemm_afp4wfp4`, which takes plain scales and no bias."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rocmfx.kernels import aiter_base, aiter_library
from rocmfx.kernels.base import Tensors, Tile, dtype_name
from rocmfx.kernels.linear_4bit import examples, operands
from rocmfx.kernels.ops import opaque
from rocmfx.problems.linear_4bit import OUR_SCALE_MODE, Linear4bit, Mxfp4Weight
from rocmfx.targets import Target

_GEMM = "ops.triton.gemm.basic.gemm_afp4wfp4.gemm_afp4wfp4"
_MOST_CODE_BYTES = 2**31 - 1  # of x in one call: its offsets are signed, and 32 bits wide


def _fake(x: Tensor, x_scales: Tensor, w: Tensor, w_scales: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty((x.shape[0], w.shape[0]), dtype=dtype)


@opaque("aiter_gemm_afp4wfp4", _fake)
def _gemm(x: Tensor, x_scales: Tensor, w: Tensor, w_scales: Tensor, dtype: torch.dtype) -> Tensor:
    if not x.numel():
        return _fake(x, x_scales, w, w_scales, dtype)
    gemm, step = aiter_library.function(_GEMM), max(_MOST_CODE_BYTES // x.shape[1], 1)
    products = [
        gemm(x=codes, w=w, x_scales=scales, w_scales=w_scales, dtype=dtype)
        for codes, scales in zip(x.split(step), x_scales.split(step))
    ]
    return torch.cat(products) if len(products) > 1 else products[0].contiguous()


@dataclass(frozen=True)
class _Variant(aiter_base.Variant[Linear4bit]):
    dtype: torch.dtype

    def __str__(self) -> str:
        return dtype_name(self.dtype)

    def cases(self, device: torch.device) -> Iterator[tuple[Linear4bit, Tile]]:
        weight = examples.mxfp4_weight(n=256, k=4096, device=device)
        for rows in aiter_base.ROW_COUNTS:
            x = torch.randn(rows, 4096, dtype=self.dtype, device=device)
            yield Linear4bit(x, (weight,), (None,), OUR_SCALE_MODE), ()


class AiterW4A4(aiter_base.AiterKernel[Linear4bit]):
    name = "aiter.gemm_afp4wfp4"
    aiter_functions = (_GEMM,)

    def is_relevant(self, problem: Linear4bit, target: Target) -> bool:
        return problem.input_scale_mode is not None

    def refusal(self, problem: Linear4bit, target: Target) -> str | None:
        return operands.why_not_w4a4(problem, target)

    def variants(
        self, problem: Linear4bit, target: Target, is_tuned: bool
    ) -> Sequence[aiter_base.Variant[Linear4bit]]:
        return [_Variant(problem.x.dtype)]

    def why_by_default(self, problem: Linear4bit, target: Target) -> str:
        return operands.why_w4a4(problem, target)

    def why_not_trained(self, problem: Linear4bit, target: Target) -> str | None:
        return operands.why_not_trained(problem)

    def pack(self, problem: Linear4bit, target: Target) -> Tensors:
        return operands.pack(problem)

    def apply(self, problem: Linear4bit, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        (weight,), (bias,) = operands.weights_of(problem, packs), problem.biases
        assert isinstance(weight, Mxfp4Weight)
        codes, scales = operands.quantised_input(problem)
        product = _gemm(
            x=codes,
            x_scales=scales,
            w=weight.codes,
            w_scales=weight.plain_scales(),
            dtype=problem.x.dtype,
        )
        return (product if bias is None else product + bias,)
