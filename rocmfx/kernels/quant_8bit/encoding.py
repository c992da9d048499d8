"""From fp32 in registers to bytes of FP8 or INT8, as PyTorch's casts give them."""

import functools
import math
from typing import NamedTuple

import torch

from rocmfx import _torch, _triton
from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels.codes import format_name
from rocmfx.problems.quant_8bit import Step, Steps
from rocmfx.targets import Target


class Encoding(NamedTuple):
    format: str
    native: bool = False
    """The target's own instruction does it."""
    mantissa_bits: int = 0
    lowest_exponent: int = 0
    """That of the smallest normal number, with fp32's bias."""
    overflow: int = 0
    """The byte for a size beyond the largest: that itself, infinity or NaN."""


@functools.cache
def plan(dtype: torch.dtype, to_code: Steps, target: Target) -> tuple[Steps, Encoding]:
    """The steps that are left to do, and the constants `E` with which `encoded` does the rest."""
    name = format_name(dtype)
    if dtype == torch.int8:
        return to_code, Encoding(name)
    limits = torch.finfo(dtype)
    # Beyond the format's range, instructions differ from casts, and casts between torch's versions.
    is_clamped = to_code[-2:] == (Step("at_least", -limits.max), Step("at_most", limits.max))
    if is_clamped and name == target.fp8 and _converts(target):
        # NVIDIA's instruction clamps by itself.
        return to_code[:-2] if target.vendor == "nvidia" else to_code, Encoding(name, native=True)
    with _torch.unset_fake_temporarily():
        too_large = torch.tensor(limits.max if is_clamped else 1e9, device="cpu")
        overflow = int(too_large.to(dtype).view(torch.uint8))
    return to_code[:-2] if is_clamped else to_code, Encoding(
        name,
        mantissa_bits=2 if name == "e5m2" else 3,
        lowest_exponent=127 + round(math.log2(limits.tiny)),
        overflow=overflow,
    )


def _converts(target: Target) -> bool:
    """Whether Triton is known to round fp32 to the target's FP8 with one instruction."""
    if target.matrix_unit == "mfma":
        return target.fp8 == "e4m3fnuz" or _triton.VERSION >= (3, 8)
    return target.capability >= 90


@triton.jit
def encoded(x: tl.tensor, E: tl.constexpr) -> tl.tensor:
    if E.format == "int8":
        # The adder rounds to an integer and leaves it in the low bits. NaN becomes 0.
        codes = tl.where(tl.abs(x) < 4194304.0, x + 12582912.0, 0.0).to(tl.int32, bitcast=True)
    elif E.native and E.format == "e4m3fn":
        codes = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    elif E.native:
        codes = x.to(tl.float8e4b8).to(tl.uint8, bitcast=True)
    else:
        codes = _by_arithmetic(x, E)
    return codes.to(tl.uint8)


@triton.jit
def _by_arithmetic(x: tl.tensor, E: tl.constexpr) -> tl.tensor:
    DROPPED: tl.constexpr = 23 - E.mantissa_bits
    bits = x.to(tl.int32, bitcast=True)
    size = tl.minimum(bits & 0x7FFFFFFF, 0x48000000)  # 2**17 is past every format's largest
    exponent = tl.maximum(size >> 23, E.lowest_exponent)
    # The last bit of this power of two is worth one code, so the adder does the rounding.
    power = ((exponent + DROPPED) << 23).to(tl.float32, bitcast=True)
    count = (size.to(tl.float32, bitcast=True) + power).to(tl.int32, bitcast=True) & 0xFF
    code = tl.minimum(((exponent - E.lowest_exponent) << E.mantissa_bits) + count, E.overflow)
    sign = (bits >> 24) & 0x80
    if E.format == "e4m3fnuz":  # whose one NaN is where -0 would be
        code = tl.where(x != x, 0x80, tl.where(code == 0, 0, code | sign))
    else:
        code = tl.where(x != x, 0x7F, code) | sign
    return code
