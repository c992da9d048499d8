"""Turning int32 words of eight 4-bit codes into 16-bit weights, in registers.

At small M a GPU has time for about three instructions a weight, so these work on whole words:
two weights to a multiplication, and four to a table look-up. Each takes `[R, C]` words with a
scale for each, and gives `[R, 8 * C]` weights. Nothing here creates a tile from nothing, so
Triton and Gluon kernels share it.
"""

from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels.linear_4bit.instructions import opaque_one, pick_bytes, select, times, widen

LARGEST_QUICK_SCALE = tl.constexpr(128)
"""Up to this scale byte, for weights below 16, `mxfp4_crossed` needs only one multiplication."""


@triton.jit
def _in_order(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    """Stack four tiles along two new axes, which flatten to the order a, b, c, d."""
    return tl.join(tl.join(a, c), tl.join(b, d))


@triton.jit
def _spread(x: tl.tensor) -> tl.tensor:
    """Four copies, laid out as by `_in_order`."""
    return _in_order(x, x, x, x)


@triton.jit
def _halves(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The two 16-bit floats in each word, along a new axis."""
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(DTYPE, bitcast=True)


@triton.jit
def _flat(weights: tl.tensor) -> tl.tensor:
    return weights.reshape(weights.shape[0], weights.shape[1] * 8)


@triton.jit
def _twice(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A word that holds `x`, as a 16-bit float, in both halves."""
    return x.to(DTYPE).to(tl.uint16, bitcast=True).to(tl.int32) * 0x10001


@triton.jit
def _scale_value(scales: tl.tensor) -> tl.tensor:
    """Scale bytes as fp32. One mantissa bit makes 0 into 2**-127, and 255 into NaN."""
    bits = (scales << 23) | tl.where((scales + 1) & 0xFE == 0, 0x400000, 0)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _tiny_pairs(words: tl.tensor, BF16: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """Codes i and i + 4 as a pair of floats, times 2**-126 in bf16 or 2**-14 in fp16.

    E2M1 in the lowest exponent bits of a wider float is the same number times a power of two,
    subnormals included. Each `select` sets the signs of four codes as far from their sizes as the
    float wants them, after which a shift and a mask finish two codes at a time.
    """
    if BF16:
        early = select(words, words << 6, 0x00770077, PTX)
        late = select(words >> 6, words, 0x01DC01DC, PTX)
        return _in_order(early << 6, early << 2, late << 4, late) & ~0x7E3F7E3F
    else:
        even = select(words, words << 3, 0x07070707, PTX)
        odd = select(words >> 3, words, 0x0E0E0E0E, PTX)
        return _in_order(even << 9, odd << 8, even << 1, odd) & ~0x71FF71FF


@triton.jit
def crossed(x: tl.tensor) -> tl.tensor:
    """`x` with each eight columns in the order 0 4 1 5 2 6 3 7, as `mxfp4_crossed` gives them."""
    return x.reshape(x.shape[0], x.shape[1] // 8, 2, 4).permute(0, 1, 3, 2).reshape(x.shape)


@triton.jit
def uncrossed(x: tl.tensor) -> tl.tensor:
    return x.reshape(x.shape[0], x.shape[1] // 8, 4, 2).permute(0, 1, 3, 2).reshape(x.shape)


@triton.jit
def mxfp4_crossed(
    words: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr, QUICK: tl.constexpr
) -> tl.tensor:
    """Decode MXFP4 on NVIDIA, in the order of `crossed`.

    `scales` holds scale bytes as int32. QUICK promises that none is over LARGEST_QUICK_SCALE.
    """
    BF16: tl.constexpr = DTYPE.is_bf16()
    pairs = _tiny_pairs(words, BF16, True)
    if QUICK and BF16:
        factors = (scales + 126) * 0x00800080
    elif QUICK:
        factors = _twice(((scales + 14) << 23).to(tl.float32, bitcast=True), DTYPE)
    else:
        pairs = times(pairs, 0x7E807E80 if BF16 else 0x74007400, BF16)
        factors = _twice(_scale_value(scales), DTYPE)
    return _flat(_halves(times(pairs, _spread(factors), BF16), DTYPE))


@triton.jit
def mxfp4(
    words: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr, NATIVE: tl.constexpr
) -> tl.tensor:
    """Decode MXFP4 on any GPU, keeping the order. NATIVE uses gfx950's conversion."""
    BF16: tl.constexpr = DTYPE.is_bf16()
    if NATIVE:
        a, b, c, d = widen(words, scales << 23, BF16)
        return _flat(_halves(_in_order(a, b, c, d), DTYPE))
    else:
        tiny = _halves(_tiny_pairs(words, BF16, False), DTYPE)
        factors = _spread(_scale_value(scales))
        factors = tl.join(factors, factors)
        if BF16:  # exact, so cutting bits off will do, where older AMD GPUs round in software
            weights = _cut_to_bf16(tiny.to(tl.float32) * 2.0**126 * factors, 0)
        else:
            weights = tiny * 16384.0 * factors.to(DTYPE)
        return _flat(weights.permute(0, 1, 4, 2, 3))


@triton.jit
def _cut_to_bf16(x: tl.tensor, CARRY: tl.constexpr) -> tl.tensor:
    return ((x.to(tl.int32, bitcast=True) + CARRY) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def tables_in_registers(T: tl.constexpr, PTX: tl.constexpr) -> tl.tuple:
    """A code book's eight words, with every other one kept in a register on NVIDIA.

    The instruction that looks bytes up takes two words, of which only one may be a constant.
    """
    one = opaque_one() if PTX else 1
    tables: tl.tuple = ()
    for i in tl.static_range(8):  # each as a tensor: Triton 3.7 cannot return a plain integer
        tables += (tl.cast(T[i], tl.int32) if i % 2 else one * T[i],)
    return tables


@triton.jit
def _look_up(
    index: tl.tensor, half: tl.tensor, tables: tl.tuple, PTX: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The low and the high bytes of four entries. One instruction reaches half the book."""
    a, b, c, d, e, f, g, h = tables
    low = pick_bytes(pick_bytes(a, b, index, PTX), pick_bytes(c, d, index, PTX), half, PTX)
    high = pick_bytes(pick_bytes(e, f, index, PTX), pick_bytes(g, h, index, PTX), half, PTX)
    return low, high


@triton.jit
def code_book(
    words: tl.tensor,
    absmax: tl.tensor,
    tables: tl.tuple,
    DTYPE: tl.constexpr,
    PTX: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tensor:
    """Decode by a code book, keeping the order.

    The entry, its absmax and their product are each rounded to DTYPE.
    """
    if PTX:
        index, half = words & 0x77777777, (words >> 1) & 0x44444444 | 0x32103210
        a, b = _look_up(index, half, tables, PTX)
        c, d = _look_up(index >> 16, half >> 16, tables, PTX)
        pairs = _in_order(
            pick_bytes(a, b, 0x4051, PTX),
            pick_bytes(a, b, 0x6273, PTX),
            pick_bytes(c, d, 0x4051, PTX),
            pick_bytes(c, d, 0x6273, PTX),
        )
        return _flat(_halves(times(pairs, _spread(_twice(absmax, DTYPE)), DTYPE.is_bf16()), DTYPE))
    else:
        a, b = _look_up(
            (words >> 4) & 0x07070707, (words >> 5) & 0x04040404 | 0x03020100, tables, PTX
        )
        c, d = _look_up(words & 0x07070707, (words >> 1) & 0x04040404 | 0x03020100, tables, PTX)
        pairs = _in_order(  # elements 0 and 2, 1 and 3, 4 and 6, 5 and 7
            pick_bytes(a, b, 0x05010400, PTX),
            pick_bytes(c, d, 0x05010400, PTX),
            pick_bytes(a, b, 0x07030602, PTX),
            pick_bytes(c, d, 0x07030602, PTX),
        )
        factors = _spread(absmax.to(DTYPE))
        entries, factors = _halves(pairs, DTYPE), tl.join(factors, factors)
        if DTYPE.is_bf16():
            wide = entries.to(tl.float32) * factors.to(tl.float32)
            weights = wide.to(DTYPE) if NATIVE else _cut_to_bf16(wide, 0x8000)
        else:
            weights = entries * factors
        return _flat(weights.permute(0, 1, 2, 4, 3))


@triton.jit
def repeated(scales: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    """Each column four or eight times: from a scale for each block to one for each word."""
    copies = _spread(scales)
    if TIMES == 8:
        copies = tl.join(copies, copies)
    return copies.reshape(scales.shape[0], scales.shape[1] * TIMES)
