"""4-bit codes as a 16-bit matrix: W4A4's input, or a weight for the vendor's GEMM.

The values are those that the decoding kernels multiply by. bf16 holds MXFP4 exactly.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from rocmfx import _triton, targets
from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels.linear_4bit import decode, formats
from rocmfx.kernels.ops import launcher
from rocmfx.problems.linear_4bit import CodeBookWeight, Mxfp4Weight
from rocmfx.problems.mxfp4_quant import BLOCK
from rocmfx.targets import Target

_SPANS_A_PROGRAM = 128  # of 32 elements


@triton.jit
def expand_4bit_kernel(
    words: tl.tensor,
    scales: tl.tensor,
    nested: tl.tuple,
    out: tl.tensor,
    count: int,
    FORMAT: tl.constexpr,
    SWIZZLED_ROW: tl.constexpr,
    SPANS: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """SWIZZLED_ROW is the number of scales in a row, if they are swizzled."""
    DTYPE: tl.constexpr = out.dtype.element_ty
    TABLES: tl.constexpr = FORMAT.tables
    span = (tl.program_id(0).to(tl.int64) * SPANS + tl.arange(0, SPANS))[:, None]
    codes = tl.load(words + span * 4 + tl.arange(0, 4)[None, :], span < count)
    if FORMAT.swizzled:
        block = formats.scale_offsets(span // SWIZZLED_ROW, span % SWIZZLED_ROW, SWIZZLED_ROW, True)
    else:
        block = span // (FORMAT.block // 32)
    stored = tl.load(scales + block, span < count, 0)
    if TABLES is None:
        values = decode.mxfp4(codes, decode.repeated(stored.to(tl.int32), 4), DTYPE, False)
    else:
        absmax = formats.absmax(stored, tl.where(span < count, block, 0), nested)
        tables = decode.tables_in_registers(TABLES, PTX)
        values = decode.code_book(codes, decode.repeated(absmax, 4), tables, DTYPE, PTX, False)
    tl.store(out + span * 32 + tl.arange(0, 32)[None, :], values, span < count)


def launch(
    tensors: Sequence[Tensor],
    constants: formats.Format,
    dtype: torch.dtype,
    target: Target | None = None,
) -> Tensor:
    """`tensors` are those of `formats.Flattened`, with the codes as words."""
    words, scales, *nested = tensors
    spans = 4 * target.lanes if target else _SPANS_A_PROGRAM  # each thread then loads 128 bits
    out = words.new_empty((words.shape[0], words.shape[1] * 8), dtype=dtype)
    if count := out.numel() // BLOCK:
        _triton.launch(
            expand_4bit_kernel,
            (-(-count // spans),),
            words,
            scales=scales,
            nested=tuple(nested),
            out=out,
            count=count,
            FORMAT=constants,
            SWIZZLED_ROW=out.shape[1] // BLOCK if constants.swizzled else 0,
            SPANS=spans,
            PTX=target is not None and target.vendor == "nvidia",
        )
    return out


def _expanded_like(codes: Tensor, dtype: torch.dtype) -> Tensor:
    return codes.new_empty((codes.shape[0], codes.shape[1] * 2), dtype=dtype)


@launcher("triton_expand_mxfp4", lambda codes, scales: _expanded_like(codes, torch.bfloat16))
def expand(codes: Tensor, scales: Tensor) -> Tensor:
    constants = formats.format_of(BLOCK, False, (), torch.bfloat16)
    return launch((codes.view(torch.int32), scales), constants, torch.bfloat16)


def expanded_after(
    upstream: Tensor, weight: Mxfp4Weight | CodeBookWeight, target: Target
) -> Tensor:
    """The weight in the dtype of `upstream`. Waiting for that keeps it in the backward."""
    return _expand_after(upstream, *formats.flattened(weight), target.key)


@launcher("triton_expand_4bit", lambda after, weight, *_: _expanded_like(weight[0], after.dtype))
def _expand_after(
    after: Tensor, weight: list[Tensor], block: int, swizzled: bool, book: list[float], target: str
) -> Tensor:
    codes, *scales = map(formats.aligned, weight)
    constants = formats.format_of(block, swizzled, tuple(book), after.dtype)
    tensors = codes.view(torch.int32), *scales
    return launch(tensors, constants, after.dtype, targets.of_key(target))
