"""Depthwise convolution along contiguous rows, for filters of any length.

A lane computes 8 neighbouring outputs of one channel. It reads its inputs as aligned runs of 8,
which are one 128-bit load each, and takes them apart in registers: loading each tap's shifted
window instead would be unaligned, and so go two bytes at a time.
"""

from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels.grouped_conv.steps import affine, finish

RUN = tl.constexpr(8)


@triton.jit
def _apart(run: tl.tensor) -> tl.tuple:
    """The eight columns of `[lanes, 8]`, each by itself. `_together` undoes it."""
    LANES: tl.constexpr = run.shape[0]
    even, odd = run.reshape(LANES, 2, 2, 2).split()
    v04, v26 = even.split()
    v15, v37 = odd.split()
    v0, v4 = v04.split()
    v1, v5 = v15.split()
    v2, v6 = v26.split()
    v3, v7 = v37.split()
    return v0, v1, v2, v3, v4, v5, v6, v7


@triton.jit
def _together(v: tl.tuple) -> tl.tensor:
    even = tl.join(tl.join(v[0], v[4]), tl.join(v[2], v[6]))
    odd = tl.join(tl.join(v[1], v[5]), tl.join(v[3], v[7]))
    return tl.join(even, odd).reshape(v[0].shape[0], RUN)


@triton.jit
def _add_taps(
    sums: tl.tuple,
    row: tl.tensor,
    inside: tl.tensor,
    start: tl.tensor,
    width: int,
    taps: tl.tensor,
    COUNT: tl.constexpr,
    L: tl.constexpr,
) -> tl.tuple:
    """Add COUNT taps, whose first input lies in the run that begins at column `start`."""
    SKEW: tl.constexpr = -L.pad_w % RUN
    values: tl.tuple = ()
    for run in tl.static_range((SKEW + (RUN - 1) * L.stride_w + COUNT + RUN - 1) // RUN):
        column = start[:, None] + (run * RUN + tl.arange(0, RUN)[None, :])
        mask = inside[:, None] & (column >= 0) & (column < width)
        values += _apart(tl.load(row[:, None] + column, mask, 0))
    for i in tl.static_range(COUNT):
        tap = tl.load(taps + i * L.weight_w).to(tl.float32)
        added: tl.tuple = ()
        for j in tl.static_range(RUN):
            added += (tl.fma(values[SKEW + j * L.stride_w + i].to(tl.float32), tap, sums[j]),)
        sums = added
    return sums


@triton.jit(do_not_specialize=["batch", "height", "width", "out_height", "out_width"])
def planar_conv(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    y: tl.tensor,
    batch: int,
    height: int,
    width: int,
    out_height: int,
    out_width: int,
    L: tl.constexpr,
    ALIGN_IN: tl.constexpr,
    ALIGN_OUT: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """ALIGN_IN and ALIGN_OUT divide the widths, which tells the compiler how wide a load may be."""
    CHANNELS: tl.constexpr = L.groups * L.group_out
    STEP: tl.constexpr = 4 * RUN  # taps unrolled at a time
    WHOLE: tl.constexpr = L.taps_w // STEP * STEP
    width, out_width = width // ALIGN_IN * ALIGN_IN, out_width // ALIGN_OUT * ALIGN_OUT
    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)
    runs = tl.cdiv(out_width, RUN)
    line, left = lane // runs, lane % runs * RUN
    plane, top = line // out_height, line % out_height * L.stride_h - L.pad_h
    image, channel = plane // CHANNELS, plane % CHANNELS
    start = left * L.stride_w - (L.pad_w + RUN - 1) // RUN * RUN

    sums = (tl.zeros((LANES,), tl.float32),) * RUN
    for down in range(L.taps_h):
        h = top + down * L.dilation_h
        inside = (image < batch) & (h >= 0) & (h < height)
        row = x + ((image * L.pitch + channel // L.group_out) * height + h) * width
        taps = weight + (channel * L.weight_out + down * L.weight_h)
        if WHOLE > 0:
            for step in range(WHOLE // STEP):
                at = step * STEP
                sums = _add_taps(
                    sums, row, inside, start + at, width, taps + at * L.weight_w, STEP, L
                )
        if L.taps_w > WHOLE:
            rest = taps + WHOLE * L.weight_w
            sums = _add_taps(sums, row, inside, start + WHOLE, width, rest, L.taps_w - WHOLE, L)

    scale, shift = affine(bias, mean, variance, gamma, beta, channel, L)
    result = finish(_together(sums), scale[:, None], shift[:, None], L).to(y.dtype.element_ty)
    column = left[:, None] + tl.arange(0, RUN)[None, :]
    mask = (image < batch)[:, None] & (column < out_width)
    tl.store(y + (line[:, None] * out_width + column), result, mask)
