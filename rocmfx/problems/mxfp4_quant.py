"""MXFP4 quantisation, with the elementwise work or RMSNorm that produces its input."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rocmfx.problems import Problem
from rocmfx.problems.corners import cut, kept

BLOCK = 32
"""Consecutive elements that share a scale."""

SCALE_MODES = ("even", "floor", "rceil")
DTYPES = (torch.float16, torch.bfloat16, torch.float32)

# Quantising and dequantising as single nodes, which passes can find. The kernels implement them.
_LIBRARY = torch.library.Library("rocmfx", "FRAGMENT")
_LIBRARY.define(
    "quantize_mxfp4(Tensor x, str scale_mode, bool shuffle, bool like_torchao) -> (Tensor, Tensor)"
)
_LIBRARY.define("dequantize_mxfp4(Tensor codes, Tensor scales, ScalarType dtype) -> Tensor")
QUANTIZE = torch.ops.rocmfx.quantize_mxfp4.default
DEQUANTIZE = torch.ops.rocmfx.dequantize_mxfp4.default


@dataclass(frozen=True, eq=False)
class Mxfp4Quant(Problem):
    """Quantise `value`, which is computed in fp32 and rounded where the graph rounded it:

        total = round(x + residual, total_dtype)
        inner = round(activation(total), or rms_norm(total, eps), inner_dtype)
        value = round(inner * (factor + factor_offset), dtype)

    The results are codes `[rows, width / 2]` and scales `[rows, width / 32]`, then `total` and
    `value` if they are kept. Those two are contiguous and have the shape of `x`.
    """

    x: Tensor
    """Any strides. The last dimension is a multiple of 32, and is the one that a norm spans."""
    width: int
    """The length of the rows in which `value` is laid out. A flatten makes it longer than x's."""
    dtype: torch.dtype
    scale_mode: str = "even"
    shuffle: bool = False
    """Give the scales gfx950's padded layout."""
    like_torchao: bool = False
    """Follow torchao where it leaves the formula: see `kernels.mxfp4_quant.reference`."""
    residual: Tensor | None = None
    total_dtype: torch.dtype = torch.float32
    activation: str = "none"
    eps: float | None = None
    """None where there is no norm."""
    inner_dtype: torch.dtype = torch.float32
    factor: Tensor | None = None
    """A norm's weight `[K]`, or else a gate in the shape of `x`."""
    factor_offset: float = 0.0
    keep_total: torch.dtype | None = None
    """With `keep_value`, the dtype in which to write it, if it is wanted."""
    keep_value: torch.dtype | None = None

    @property
    def is_fused(self) -> bool:
        steps = self.residual, self.eps, self.factor
        return self.activation != "none" or any(step is not None for step in steps)

    def corner(self, parts: int, last: bool) -> "Mxfp4Quant":
        shape = self.x.shape
        if self.shuffle or len(shape) == 1 or math.prod(shape[1:]) % self.width:
            return self  # a row of its results spans the first axis
        counts = kept(shape[:1], parts)
        return self.map(lambda x: cut(x, counts, last) if x.dim() == len(shape) else x)


def why_not_blocks(k: int) -> str | None:
    if k % BLOCK:
        return f"K={k} is not a multiple of {BLOCK}, the size of an MXFP4 block"
    return None
