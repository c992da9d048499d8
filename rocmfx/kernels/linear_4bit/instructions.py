"""The instructions that decoding needs and Triton lacks, each with its model for the CPU."""

import functools

import numpy as np
import torch

from rocmfx._triton.interpreter import ASSEMBLY, INTRINSICS
from rocmfx._triton.intrinsics import word_intrinsic
from rocmfx._triton.triton_language import tl, triton

_PRMT = tl.constexpr("prmt.b32 $0, $1, $2, $3;")
_PERM = tl.constexpr("llvm.amdgcn.perm")
_SELECT = tl.constexpr("lop3.b32 $0, $1, $2, $3, 0xE4;")
_ONE = tl.constexpr("{ mov.u32 $0, %lanemask_eq; min.u32 $0, $0, 1; }")
_TIMES_BF16 = tl.constexpr("{ .reg .b32 z; mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, $1, $2, z; }")
_TIMES_FP16 = tl.constexpr("mul.rn.f16x2 $0, $1, $2;")


def _widen_text(kind: str) -> tl.constexpr:
    """It ends with the wait that an MFMA needs after a write, as LLVM adds none after assembly."""
    lines = (
        f"v_cvt_scalef32_pk_{kind}_fp4 ${byte}, ${byte}, $8 op_sel:[{byte % 2},{byte // 2},0]"
        for byte in range(4)
    )
    return tl.constexpr("\n".join([*lines, "s_nop 1"]))


_WIDEN_BF16, _WIDEN_FP16 = _widen_text("bf16"), _widen_text("f16")


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, picks: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Four of the eight bytes of `high:low`, named by `picks`: in nibbles for PTX, else bytes."""
    if PTX:
        return tl.inline_asm_elementwise(_PRMT, "=r,r,r,r", [low, high, picks], tl.int32, True, 1)
    else:
        return word_intrinsic(_PERM, (high, low, picks))


@triton.jit
def select(ones: tl.tensor, zeros: tl.tensor, MASK: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """Each bit from the operand that MASK names. LLVM would merge this with the masks after it."""
    if PTX:
        return tl.inline_asm_elementwise(
            _SELECT, "=r,r,r,r", [ones, zeros, MASK], tl.int32, True, 1
        )
    else:
        return (ones & MASK) | (zeros & ~MASK)


@triton.jit
def opaque_one() -> tl.tensor:
    """A 1 that ptxas cannot see through, to keep a constant in a register.

    It would otherwise copy the constant from a uniform register before every use.
    """
    return tl.inline_asm_elementwise(_ONE, "=r", [], tl.int32, True, 1)


@triton.jit
def times(pairs: tl.tensor, factors: tl.tensor, BF16: tl.constexpr) -> tl.tensor:
    """NVIDIA's product of two 16-bit floats in each word."""
    TEXT: tl.constexpr = _TIMES_BF16 if BF16 else _TIMES_FP16
    return tl.inline_asm_elementwise(TEXT, "=r,r,r", [pairs, factors], tl.int32, True, 1)


@triton.jit
def widen(words: tl.tensor, scales: tl.tensor, BF16: tl.constexpr) -> tl.tuple:
    """gfx950's pair of 16-bit floats from each byte of `words`, under the exponent of `scales`.

    Each conversion works in place on a copy of the word. A fresh register might still belong to
    an MFMA in flight, which LLVM waits for before a copy, but not before assembly.
    """
    TEXT: tl.constexpr = _WIDEN_BF16 if BF16 else _WIDEN_FP16
    return tl.inline_asm_elementwise(
        TEXT,
        "=&v,=&v,=&v,=&v,0,1,2,3,v",
        [words, words, words, words, scales],
        (tl.int32, tl.int32, tl.int32, tl.int32),
        True,
        1,
    )


def _pick_model(low: np.ndarray, high: np.ndarray, picks: np.ndarray, bits: int) -> np.ndarray:
    table = np.stack([low, high], -1).astype(np.int32).view(np.int8)
    fields = (picks[..., None] >> bits * np.arange(4)) & (2**bits - 1)
    assert (fields < 8).all(), "higher selectors have other meanings"
    return np.ascontiguousarray(np.take_along_axis(table, fields, -1)).view(np.int32)[..., 0]


def _times_model(a: np.ndarray, b: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    left, right = (torch.tensor(x, dtype=torch.int32).contiguous().view(dtype) for x in (a, b))
    return (left * right).view(torch.int32).numpy()


def _widen_model(*operands: np.ndarray, dtype: torch.dtype) -> list[np.ndarray]:
    words, *_, scales = operands
    sizes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = np.concatenate([sizes, -sizes])[(words[..., None] >> 4 * np.arange(8)) & 15]
    exponents = (scales >> 23 & 255)[..., None]
    exact = np.where(exponents == 255, np.nan, np.ldexp(values, exponents - 127))
    pairs = torch.tensor(exact).to(dtype).contiguous().view(torch.int32)
    return [pair.numpy() for pair in pairs.unbind(-1)]


INTRINSICS[_PERM.value] = lambda high, low, picks: _pick_model(low, high, picks, bits=8)
ASSEMBLY |= {
    _PRMT.value: functools.partial(_pick_model, bits=4),
    _SELECT.value: lambda ones, zeros, mask: (ones & mask) | (zeros & ~mask),
    _ONE.value: lambda: np.ones(1),
    _TIMES_BF16.value: functools.partial(_times_model, dtype=torch.bfloat16),
    _TIMES_FP16.value: functools.partial(_times_model, dtype=torch.float16),
    _WIDEN_BF16.value: functools.partial(_widen_model, dtype=torch.bfloat16),
    _WIDEN_FP16.value: functools.partial(_widen_model, dtype=torch.float16),
}
