"""The arithmetic that the Triton and Gluon quantisers share, on tiles in registers.

Nothing here creates a tile from nothing, so nothing needs a Gluon layout.
"""

import numpy as np

from rocmfx._triton.interpreter import ASSEMBLY
from rocmfx._triton.triton_language import tl, triton

_CONVERT_PAIR = tl.constexpr("v_cvt_scalef32_pk_fp4_f32 $0, $1, $2, 1.0")


def _convert_pair_model(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """gfx950's conversion: nearest even, saturating. It keeps the register's other bytes."""
    midpoints = np.array([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])

    def code(x: np.ndarray) -> np.ndarray:
        down, up = (np.searchsorted(midpoints, np.abs(x), side) for side in ("left", "right"))  # type: ignore[call-overload]
        return np.where(down % 2, up, down) + 8 * np.signbit(x)

    return code(low) + 16 * code(high) + 0x5A5A5A00


ASSEMBLY[_CONVERT_PAIR.value] = _convert_pair_model


@triton.jit
def quantize(value: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """From fp32 `[R, C]` to int32 words of eight codes `[R, C / 8]` and scales `[R, C / 32]`."""
    ROWS: tl.constexpr = value.shape[0]
    BLOCKS: tl.constexpr = value.shape[1] // 32
    blocks = value.reshape(ROWS, BLOCKS, 32)
    peak = tl.reduce(tl.abs(blocks), 2, _larger_or_nan).to(tl.int32, bitcast=True) & 0x7FFFFFFF
    scales = tl.maximum(((tl.minimum(peak, 0x7F800000) + S.carry) >> 23) - 2, 0)
    if S.torchao_rceil:
        scales = _torchao_rceil(peak, scales)
    inverse = power_of_two(254 - scales)
    if S.inverse_at_zero is not None:
        inverse = tl.where(scales == 0, S.inverse_at_zero, inverse)
    low, high = (blocks * inverse[:, :, None]).reshape(ROWS, BLOCKS, 4, 2, 2, 2).split()
    if S.native:
        pairs = tl.inline_asm_elementwise(_CONVERT_PAIR, "=v,v,v", [low, high], tl.int32, True, 1)
    else:
        pairs = _encode(low) + _encode(high) * 16
    low, high = (pairs & 0xFF).split()
    low, high = (low + high * 0x100).split()
    is_nan = peak > 0x7F800000
    # Split as the codes were, so that Gluon finds it in their layout.
    spoilt = is_nan[:, :, None].broadcast_to(ROWS, BLOCKS, 32).reshape(ROWS, BLOCKS, 4, 2, 2, 2)
    words = tl.where(spoilt.split()[0].split()[0].split()[0], 0, low + high * 0x10000)
    return words.reshape(ROWS, BLOCKS * 4), tl.where(is_nan, 255, scales).to(tl.uint8)


@triton.jit
def _larger_or_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def power_of_two(biased: tl.tensor) -> tl.tensor:
    return tl.maximum(biased << 23, 0x400000).to(tl.float32, bitcast=True)


@triton.jit
def _encode(x: tl.tensor) -> tl.tensor:
    """E2M1 codes in the low four bits, with the next four clear.

    The code is a concave function of the size, in four straight pieces. Adding 2**23 makes the
    adder round each piece to an integer, ties to even, and leave it in the low bits.
    """
    size = tl.abs(x)
    fine = (size * 2 + 8388608.0).to(tl.int32, bitcast=True)
    medium = (size + 8388610.0).to(tl.int32, bitcast=True)
    coarse = (size * 0.5 + 8388612.0).to(tl.int32, bitcast=True)
    code = tl.minimum(tl.minimum(fine, medium), tl.minimum(coarse, 0x4B000007))
    return code | ((x.to(tl.int32, bitcast=True) >> 28) & 8)


@triton.jit
def _torchao_rceil(peak: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """What `ceil(log2(peak / 6))` gives when both steps round to fp32."""
    below = scales - 1
    ratio = peak.to(tl.float32, bitcast=True) * power_of_two(254 - tl.maximum(below, 0))
    exponent = (below - 127).to(tl.float32)
    logarithm = exponent + (tl.div_rn(ratio, 6.0) - 1) * 1.4426950408889634
    scales = tl.where((below >= 0) & (logarithm == exponent), below, scales)
    return tl.where(peak == 0x7F800000, 254, scales)


@triton.jit
def scale_offsets(blocks: tl.tensor, SHUFFLED_COLUMNS: tl.constexpr) -> tl.tensor:
    """Where the scales of these blocks, numbered through the whole tensor, are stored."""
    if SHUFFLED_COLUMNS:
        row, column = blocks // SHUFFLED_COLUMNS, blocks % SHUFFLED_COLUMNS
        tile = row // 32 * ((SHUFFLED_COLUMNS + 7) // 8) + column // 8
        blocks = tile * 256 + column % 4 * 64 + row % 16 * 4 + column % 8 // 4 * 2 + row % 32 // 16
    return blocks
