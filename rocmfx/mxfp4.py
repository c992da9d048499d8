"""MXFP4: blocks of 32 four-bit floats that share a power-of-two scale. See docs/mxfp4.md."""

import torch
from torch import Tensor

import rocmfx.kernels.mxfp4_quant  # noqa: F401 (it implements the two ops)
from rocmfx.problems.mxfp4_quant import (
    BLOCK,
    DEQUANTIZE,
    DTYPES,
    QUANTIZE,
    SCALE_MODES,
    why_not_blocks,
)

__all__ = ["DEQUANTIZE", "QUANTIZE", "dequantize_mxfp4", "quantize_mxfp4"]


def quantize_mxfp4(
    x: Tensor, scale_mode: str = "even", shuffle: bool = False
) -> tuple[Tensor, Tensor]:
    """Quantise fp16, bf16 or fp32 `[..., K]` to uint8 codes `[..., K/2]` and scales `[..., K/32]`.

    `scale_mode` is `"even"` (aiter's), `"floor"` (the OCP specification's) or `"rceil"` (which
    never saturates). With `shuffle`, the scales of all R rows come in gfx950's layout, padded
    with 127 to a multiple of 256 rows and of 8 columns.

    Elements round to nearest, ties to even. A block with a NaN decodes to NaN throughout. An
    infinity decodes to infinity, and leaves its block no precision for anything else.
    """
    if scale_mode not in SCALE_MODES:
        raise ValueError(f"rocmfx: scale_mode is {scale_mode!r}, not one of {SCALE_MODES}")
    if x.dtype not in DTYPES:
        raise ValueError(f"rocmfx: MXFP4 is quantised from fp16, bf16 or fp32, not {x.dtype}")
    if x.dim() == 0:
        raise ValueError(f"rocmfx: x has no dimensions, and MXFP4 needs rows of {BLOCK} or more")
    if x.shape[-1] % BLOCK:
        raise ValueError(f"rocmfx: {why_not_blocks(int(x.shape[-1]))}")
    return QUANTIZE(x.detach() if x.requires_grad else x, scale_mode, bool(shuffle), False)


def dequantize_mxfp4(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The values `[..., K]` of codes `[..., K/2]` and unshuffled scales `[..., K/32]`.

    Both are uint8, or `float4_e2m1fn_x2` and `float8_e8m0fnu`.
    """
    if codes.dtype not in (torch.uint8, torch.float4_e2m1fn_x2):
        raise ValueError(f"rocmfx: codes must be uint8 or float4_e2m1fn_x2, not {codes.dtype}")
    if scales.dtype not in (torch.uint8, torch.float8_e8m0fnu):
        raise ValueError(f"rocmfx: scales must be uint8 or float8_e8m0fnu, not {scales.dtype}")
    if dtype not in (*DTYPES, torch.float64):
        raise ValueError(f"rocmfx: MXFP4 is dequantised to fp16, bf16, fp32 or fp64, not {dtype}")
    if codes.dim() == 0:
        raise ValueError("rocmfx: codes have no dimensions")
    k = codes.shape[-1] * 2
    if k % BLOCK:
        raise ValueError(f"rocmfx: {why_not_blocks(int(k))}")
    if scales.shape != (*codes.shape[:-1], k // BLOCK):
        raise ValueError(
            f"rocmfx: codes of shape {list(codes.shape)} need unshuffled scales of shape "
            f"{[*codes.shape[:-1], k // BLOCK]}, not {list(scales.shape)}"
        )
    return DEQUANTIZE(_as_bytes(codes), _as_bytes(scales), dtype)


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.uint8 else tensor.view(torch.uint8)
