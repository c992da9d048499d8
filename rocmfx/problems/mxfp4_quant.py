"""MXFP4 quantisation, with the elementwise work or RMSNorm that produces its input."""

import math
from dataclasses import dataclass

import torch

from rocmfx.problems.corners import cut, kept
from rocmfx.problems.produced import DTYPES as DTYPES
from rocmfx.problems.produced import Produced

BLOCK = 32
"""Consecutive elements that share a scale."""

SCALE_MODES = ("even", "floor", "rceil")

# Quantising and dequantising as single nodes, which passes can find. The kernels implement them.
_LIBRARY = torch.library.Library("rocmfx", "FRAGMENT")
_LIBRARY.define(
    "quantize_mxfp4(Tensor x, str scale_mode, bool shuffle, bool like_torchao) -> (Tensor, Tensor)"
)
_LIBRARY.define("dequantize_mxfp4(Tensor codes, Tensor scales, ScalarType dtype) -> Tensor")
QUANTIZE = torch.ops.rocmfx.quantize_mxfp4.default
DEQUANTIZE = torch.ops.rocmfx.dequantize_mxfp4.default


@dataclass(frozen=True, eq=False)
class Mxfp4Quant(Produced):
    """Codes `[rows, width / 2]` and scales `[rows, width / 32]`, from whole blocks of `x`."""

    width: int
    """The length of the rows in which `value` is laid out. A flatten makes it longer than x's."""
    dtype: torch.dtype
    scale_mode: str = "even"
    shuffle: bool = False
    """Give the scales gfx950's padded layout."""
    like_torchao: bool = False
    """Follow torchao where it leaves the formula: see `kernels.mxfp4_quant.reference`."""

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
