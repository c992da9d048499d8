"""The calls to aiter's 8-bit GEMMs, as ops. They take codes and fp32 scales as aiter reads them.

aiter's front ends for preshuffled weights follow tables that send some shapes to code which no
probe has built, which adds rounded parts of K in no fixed order, or which keeps a buffer that CUDA
graphs cannot account for. So Composable Kernel's entries are called directly, and never split K.
"""

import torch
from torch import Tensor

from rocmfx import _torch
from rocmfx.kernels import aiter_library
from rocmfx.kernels.linear import aiter_hipblaslt
from rocmfx.kernels.linear.aiter_operands import dense
from rocmfx.kernels.ops import opaque

BY_ROW = "gemm_a8w8_bpreshuffle_ck"
BY_BLOCK = "gemm_a8w8_blockscale_bpreshuffle_ck"
TUNED_ROW, TABLES = "get_CKGEMM_config", "AITER_CONFIGS"

ADDRESSABLE_BYTES = 2**31
"""Composable Kernel's offsets are signed."""

_TALLEST_TILE = 256
_VECTOR_BYTES = 16


def rows_per_call(outputs: int, depth: int) -> int:
    """The most rows for which x and the result, with a tile to spare, fit those offsets."""
    rows = (ADDRESSABLE_BYTES - 1) // max(torch.bfloat16.itemsize * outputs, depth)
    return (rows // _TALLEST_TILE - 1) * _TALLEST_TILE


def _empty_product(
    x: Tensor, weight: Tensor, x_scales: Tensor, scales: Tensor, dtype: torch.dtype, *unused: object
) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0], dtype=dtype)


@opaque("gemm_a8w8_bpreshuffle", _empty_product)
def by_row(
    x: Tensor, shuffled: Tensor, x_scales: Tensor, scales: Tensor, dtype: torch.dtype
) -> Tensor:
    """The scales are `[M, 1]` and `[N, 1]`."""
    out = _empty_product(x, shuffled, x_scales, scales, dtype)
    with _torch.on_device(x.device):
        for rows in _stretches(x, shuffled):
            aiter_library.function(BY_ROW)(
                XQ=_bare(x[rows]),
                WQ=shuffled,
                x_scale=_bare(x_scales[rows]),
                w_scale=scales,
                Out=out[rows],
                splitK=0,
            )
    return out


@opaque("gemm_a8w8_blockscale_bpreshuffle", _empty_product)
def by_block(
    x: Tensor, shuffled: Tensor, x_scales: Tensor, scales: Tensor, dtype: torch.dtype
) -> Tensor:
    """The scales are `[K / 128, M]`, which is how aiter reads them, and `[N / 128, K / 128]`."""
    out = _empty_product(x, shuffled, x_scales, scales, dtype)
    with _torch.on_device(x.device):
        for rows in _stretches(x, shuffled):
            part = _bare(x[rows])
            aiter_library.function(BY_BLOCK)(
                XQ=part,
                WQ=shuffled,
                x_scale=_bare(x_scales[:, rows]).T,
                w_scale=scales,
                Out=out[rows],
                kernelName=_tuned_name(len(part), *shuffled.shape),
            )
    return out


def _tuned_name(rows: int, outputs: int, depth: int) -> str:
    """The kernel that aiter's table names, if it is Composable Kernel's. Else "", the default."""
    table = aiter_library.function(TABLES).AITER_CONFIG_GEMM_A8W8_BLOCKSCALE_BPRESHUFFLE_FILE  # type: ignore[attr-defined]
    row = aiter_library.function(TUNED_ROW)(M=rows, N=outputs, K=depth, tuned_file=table)
    return str(row["kernelName"]) if row and row["libtype"] == "ck" else ""


@opaque("gemm_a8w8", _empty_product)
def int8(
    x: Tensor,
    weight: Tensor,
    x_scales: Tensor,
    scales: Tensor,
    dtype: torch.dtype,
    bias: Tensor | None,
) -> Tensor:
    """The weight is not shuffled. The scales are `[M, 1]` and `[N, 1]`."""
    if not len(x):
        return _empty_product(x, weight, x_scales, scales, dtype)
    with _torch.on_device(x.device):
        parts = [
            aiter_library.function("gemm_a8w8")(
                XQ=_bare(x[rows]),
                WQ=_bare(weight),
                x_scale=_bare(x_scales[rows]),
                w_scale=_bare(scales),
                bias=None if bias is None else _bare(bias),
                dtype=dtype,
                splitK=0,
            )
            for rows in _stretches(x, weight)
        ]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


@opaque("hipb_mm_fp8", _empty_product)
def hipblaslt(
    x: Tensor,
    shuffled: Tensor,
    x_scales: Tensor,
    scales: Tensor,
    dtype: torch.dtype,
    bias: Tensor | None,
) -> Tensor:
    """The scales are `[M, 1]` and `[N, 1]`. Where hipBLASLt has no workspace, PyTorch serves."""
    if not len(x):
        return _empty_product(x, shuffled, x_scales, scales, dtype)
    with aiter_hipblaslt.extension.turn(x.device) as is_available:
        if is_available:
            return aiter_library.function("hipb_mm")(
                mat1=_bare(x),
                mat2=shuffled.t(),
                solution_index=aiter_hipblaslt.HEURISTIC.solution_index,
                bias=None if bias is None else _bare(bias),
                out_dtype=dtype,
                scaleA=_bare(x_scales),
                scaleB=scales.view(1, -1),
                bpreshuffle=True,
            )
    panels = shuffled.view(len(shuffled) // 16, -1, 16, _VECTOR_BYTES)
    weight = panels.transpose(1, 2).reshape(shuffled.shape)
    product = x.float() @ weight.float().T * x_scales * scales.T
    return (product if bias is None else product + bias).to(dtype)


def _stretches(x: Tensor, weight: Tensor) -> list[slice]:
    step = rows_per_call(*weight.shape)
    return [slice(start, start + step) for start in range(0, len(x), step)]


def _bare(tensor: Tensor) -> Tensor:
    """Fit to be read through a bare pointer, 16 bytes at a time."""
    is_aligned = tensor.storage_offset() * tensor.element_size() % _VECTOR_BYTES == 0
    return dense(tensor if is_aligned else tensor.clone(memory_format=torch.contiguous_format))
