"""MXFP4 in plain PyTorch.

Each 32 elements of a row share a scale byte `s` and stand for `E2M1[code] * 2**(s - 127)`. Byte
`i` holds code `2i` in its low half. Elements round to nearest, ties to even, and saturate at 6.

A block with a NaN has scale 255 and codes 0. One with an infinity has scale 253, so that the
infinity decodes to infinity again.

torchao leaves these formulas in three corners, and `like_torchao` follows it there. Under scale
0 it divides by 2**-126 (by 1 in rceil mode). Its rceil gives infinity scale 254, and takes a
logarithm in fp32, which misses a maximum a few ulps above 6 * 2**n.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from rocmfx.kernels import producing
from rocmfx.kernels.base import Tensors
from rocmfx.problems.mxfp4_quant import BLOCK, Mxfp4Quant

CARRIES = {"floor": 0, "even": 0x200000, "rceil": 0x3FFFFF}
"""Added to the bits of a block's maximum, these step its exponent up at 2, 1.75 and above 1.5."""

NAN_SCALE = 255
PADDING_SCALE = 127


def produce(problem: Mxfp4Quant) -> tuple[Tensor, Tensor]:
    """The problem's `total` and `value`."""
    total = producing.total_of(problem)
    return total, producing.value_of(problem, total).to(problem.dtype).contiguous()


def reference(problem: Mxfp4Quant) -> Tensors:
    total, value = produce(problem)
    rows = value.view(value.numel() // max(problem.width, 1), problem.width)
    codes, scales = quantize(rows, problem.scale_mode, problem.like_torchao)
    kept = producing.kept(problem, total, value)
    return codes, shuffle_scales(scales) if problem.shuffle else scales, *kept


def quantize(x: Tensor, scale_mode: str, like_torchao: bool = False) -> tuple[Tensor, Tensor]:
    """Contiguous codes `[..., K / 2]` and scales `[..., K / 32]`."""
    blocks = x.contiguous().float().unflatten(-1, (x.shape[-1] // BLOCK, BLOCK))
    bits = blocks.view(torch.int32)
    # As integers, magnitudes keep their order and NaN is the largest.
    peak = (bits & 0x7FFFFFFF).amax(-1, keepdim=True)
    is_nan = peak > 0x7F800000
    scales = (((peak.clamp(max=0x7F800000) + CARRIES[scale_mode]) >> 23) - 2).clamp(min=0)
    if like_torchao and scale_mode == "rceil":
        below = scales - 1
        excess = peak.view(torch.float32) * power_of_two(254 - below.clamp(min=0)) / 6 - 1
        exponent = (below - 127).float()
        is_missed = (below >= 0) & (exponent + excess * math.log2(math.e) == exponent)
        scales = torch.where(peak == 0x7F800000, 254, torch.where(is_missed, below, scales))
    inverse = power_of_two(254 - scales)
    if like_torchao:
        inverse = torch.where(scales == 0, 1.0 if scale_mode == "rceil" else 2.0**126, inverse)
    size = blocks.abs() * inverse
    codes = (bits < 0).to(torch.uint8) * 8
    for midpoint in (0.25, 1.25, 2.5, 5.0):  # the even neighbour is below
        codes = codes + (size > midpoint)
    for midpoint in (0.75, 1.75, 3.5):
        codes = codes + (size >= midpoint)
    pairs = torch.where(is_nan, 0, codes).flatten(-2).unflatten(-1, (x.shape[-1] // 2, 2))
    scales = torch.where(is_nan, NAN_SCALE, scales).squeeze(-1).to(torch.uint8)
    return pairs[..., 0] + pairs[..., 1] * 16, scales


def dequantize(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The exact values, rounded once to `dtype`."""
    nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()
    size = (nibbles & 7).float()
    size = torch.maximum(torch.maximum(size / 2, size - 2), 2 * size - 8)  # 0, .5, ... 3, 4, 6
    blocks = torch.where(nibbles > 7, -size, size).unflatten(-1, (scales.shape[-1], BLOCK))
    exponents = scales.int()
    factors = torch.where(exponents == NAN_SCALE, math.nan, power_of_two(exponents))
    wide = torch.promote_types(dtype, torch.float32)
    return (blocks.to(wide) * factors.to(wide).unsqueeze(-1)).flatten(-2).to(dtype)


def power_of_two(biased: Tensor) -> Tensor:
    """`2 ** (biased - 127)` in fp32, built from bits because `exp2` may be an ulp off."""
    return (biased << 23).clamp(min=0x400000).view(torch.float32)


def shuffled_shape(rows: int, columns: int) -> tuple[int, int]:
    return (rows + 255) // 256 * 256, (columns + 7) // 8 * 8


def shuffle_scales(scales: Tensor) -> Tensor:
    """`[R, C]` scales in the order in which the lanes of gfx950's scaled MFMA read them."""
    rows, columns = shuffled_shape(*scales.shape)
    padding = 0, columns - scales.shape[1], 0, rows - scales.shape[0]
    tiles = F.pad(scales, padding, value=PADDING_SCALE).view(rows // 32, 2, 16, columns // 8, 2, 4)
    return tiles.permute(0, 3, 5, 2, 4, 1).reshape(rows, columns)
