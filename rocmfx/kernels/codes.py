"""FP8 and INT8 codes: what they stand for, in plain PyTorch and in a kernel's registers.

Kernels may get codes as bytes, since Triton refuses pointers to a format that the GPU lacks. Its
own conversions are used only where they are one instruction: the others lose NaN.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from rocmfx._triton.interpreter import ASSEMBLY
from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels.constants import Constants
from rocmfx.kernels.ops import HOMES, LIBRARY
from rocmfx.problems.linear_8bit import QUANTIZE_ROWS, Weight8bit
from rocmfx.problems.quant_8bit import LEAST_PEAK, WHOLE
from rocmfx.targets import Target

LIMIT = torch.finfo(torch.float8_e4m3fn).max

# A byte u in the low bits of a bf16 is u * 2**-133. Times 2**127 less 2, that is (u - 128) / 64.
_INT8_OVER_64 = tl.constexpr(
    """{ .reg .b32 u, a, b, f, c; mov.b32 f, 0x7F007F00; mov.b32 c, 0xC000C000;
    xor.b32 u, $2, 0x80808080; prmt.b32 a, u, 0, 0x4140; prmt.b32 b, u, 0, 0x4342;
    fma.rn.bf16x2 $0, a, f, c; fma.rn.bf16x2 $1, b, f, c; }"""
)
ASSEMBLY[_INT8_OVER_64.value] = lambda raw: raw.view("int8") / 64


def dequantize(weight: Weight8bit, dtype: torch.dtype) -> Tensor:
    wide = torch.promote_types(dtype, torch.float32)
    scales = weight.scales.to(wide)
    for axis, size in zip((-2, -1), weight.block):
        if size not in (WHOLE, 1):
            scales = scales.repeat_interleave(size, axis).narrow(axis, 0, weight.codes.shape[axis])
    return (weight.codes.to(wide) * scales).to(dtype)


def quantize_rows(x: Tensor, dtype: torch.dtype, limit: float) -> tuple[Tensor, Tensor]:
    """What `QUANTIZE_ROWS` computes."""
    scales = x.float().abs().amax(-1, keepdim=True).clamp(min=LEAST_PEAK) / limit
    return (x.float() / scales).clamp(-limit, limit).to(dtype).contiguous(), scales.contiguous()


LIBRARY.impl(QUANTIZE_ROWS, quantize_rows, "CompositeImplicitAutograd")
HOMES["quantize_rows"] = __name__


def quantized(x: Tensor, target: Target | None = None) -> Weight8bit:
    """As the `quantize` option has it: e4m3fn, with a scale for each row.

    For a `target` whose FP8 is e4m3fnuz, it is the same numbers in that format.
    """
    dtype = torch.float8_e4m3fn if target is None else own_format(target)
    codes, scales = QUANTIZE_ROWS(x, dtype, LIMIT if dtype == torch.float8_e4m3fn else LIMIT / 2)
    return Weight8bit(codes, scales, (1, WHOLE))


def own_format(target: Target) -> torch.dtype:
    return torch.float8_e4m3fnuz if target.fp8 == "e4m3fnuz" else torch.float8_e4m3fn


def as_fnuz(weight: Weight8bit) -> Weight8bit:
    """A copy of e4m3fn codes in e4m3fnuz, where the same byte is worth half. Nothing is lost."""
    raw = weight.codes.view(torch.uint8)
    size = raw & 0x7F
    raw = torch.where(size == 0x7F, 0x80, torch.where(size == 0, 0, raw))
    return Weight8bit(raw.view(torch.float8_e4m3fnuz), weight.scales.float() * 2, weight.block)


def format_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.").removeprefix("float8_")


class Decoding(NamedTuple):
    """How one target reads one format."""

    format: str
    unit: str
    """The FP8 format in which the target's own instructions take these bytes, or "none"."""
    worth: float
    """What a byte stands for, over what those instructions make of it."""
    truncates: bool
    """It has no instruction that rounds to bf16, which holds every code exactly anyway."""
    as_subnormals: bool = False


def decoding(dtype: torch.dtype, target: Target, to: torch.dtype | None = None) -> Decoding:
    """With `to`, it serves only for decoding to that dtype, and may be quicker at it."""
    name = format_name(dtype)
    if (dtype, to, target.vendor) == (torch.int8, torch.bfloat16, "nvidia"):
        return Decoding(name, "none", 64.0, False, as_subnormals=True)
    is_halved = (name, target.fp8) == ("e4m3fn", "e4m3fnuz")
    unit = target.fp8 if target.fp8 and (is_halved or name == target.fp8) else "none"
    return Decoding(name, unit, 2.0 if is_halved else 1.0, not target.native_bf16)


def for_kernel(codes: Tensor, target: Target) -> Tensor:
    """As bytes, unless the target has their format: a cast in a kernel goes through registers."""
    is_known = codes.dtype == torch.int8 or format_name(codes.dtype) == target.fp8
    return codes if is_known else codes.view(torch.uint8)


@functools.cache
def constants(dtype: torch.dtype, target: Target) -> Constants:
    """`decoding`, as the argument `D` of the functions below."""
    return Constants(decoding(dtype, target))


@triton.jit
def as_operand(raw: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """Bytes as INT8, or as the FP8 of `D.unit`. A product of them lacks the factor `D.worth`."""
    if D.format == "int8":
        return raw.to(tl.int8, bitcast=True)
    elif D.unit == "e4m3fn":
        return raw.to(tl.float8e4nv, bitcast=True)
    elif D.format == "e4m3fnuz":
        return raw.to(tl.float8e4b8, bitcast=True)
    else:
        return _with_fnuz_specials(raw).to(tl.float8e4b8, bitcast=True)


@triton.jit
def decoded(raw: tl.tensor, D: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Bytes in fp16, bf16 or fp32, exactly and with NaN kept. They lack the factor `D.worth`."""
    if D.as_subnormals:
        values = tl.inline_asm_elementwise(_INT8_OVER_64, "=r,=r,r", [raw], tl.bfloat16, True, 4)
    elif D.format == "int8" or D.unit != "none":
        values = as_operand(raw, D)
    elif D.format == "e5m2":  # the high half of an fp16
        values = (raw.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    else:
        # Put among an fp16's bits, a code is off by the difference of the two biases.
        bits = (raw.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4080
        is_nan = (raw & 0x7F) == 0x7F if D.format == "e4m3fn" else raw == 0x80
        values = tl.where(is_nan, 0x7E00, bits).to(tl.int16).to(tl.float16, bitcast=True)
        values *= 256.0 if D.format == "e4m3fn" else 128.0
    if tl.bfloat16 == DTYPE and D.truncates:
        high = values.to(tl.float32).to(tl.uint32, bitcast=True) >> 16
        return high.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    elif tl.bfloat16 == DTYPE and D.format != "int8":  # straight from fp16, NVIDIA's is slow
        return values.to(tl.float16).to(tl.float32).to(DTYPE)
    else:
        return values.to(DTYPE)


@triton.jit
def _with_fnuz_specials(raw: tl.tensor) -> tl.tensor:
    """e4m3fn's -0 as 0, and its NaNs as 0x80. It works on four neighbours at once, as one word."""
    even, odd = tl.split(tl.reshape(raw, (raw.numel // 4, 2, 2)).to(tl.uint32))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    word = first | (second << 8) | (third << 16) | (fourth << 24)
    sizes = word & 0x7F7F7F7F
    nans = (sizes + 0x01010101) & 0x80808080
    word = ((word & ((sizes + 0x7F7F7F7F) | 0x7F7F7F7F)) ^ (nans - (nans >> 7))) | nans
    parts = tl.join(tl.join(word, word >> 16), tl.join(word >> 8, word >> 24))
    return tl.reshape(parts.to(tl.uint8), raw.shape)
