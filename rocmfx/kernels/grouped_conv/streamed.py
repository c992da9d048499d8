"""Convolution as an implicit GEMM, for groups and filters too large to stay on the chip.

Each step of the loop loads one tap of the weight and the pixels under it, so the cache, and not
the registers, provides the reuse.
"""

from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels.grouped_conv.steps import (
    affine,
    block_channels,
    direct_sum,
    finish,
    is_finite,
    merged_tap,
    offsets,
)


@triton.jit(do_not_specialize=["batch", "height", "width", "out_height", "out_width"])
def streamed_conv(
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
    MERGE: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """A program takes PIXELS pixels, and BLOCK_OUT channels of one block of MERGE groups."""
    BLOCKS: tl.constexpr = (L.groups + MERGE - 1) // MERGE
    PARTS: tl.constexpr = (MERGE * L.group_out + BLOCK_OUT - 1) // BLOCK_OUT
    CHUNKS: tl.constexpr = (MERGE * L.group_in + BLOCK_IN - 1) // BLOCK_IN
    program = tl.program_id(0)
    block = program // PARTS % BLOCKS
    result = program % PARTS * BLOCK_OUT + tl.arange(0, BLOCK_OUT)[None, :]
    pixel = program // (PARTS * BLOCKS) * PIXELS + tl.arange(0, PIXELS)[:, None]
    image, row = pixel // out_width // out_height, pixel // out_width % out_height
    column = pixel % out_width
    top, left = row * L.stride_h - L.pad_h, column * L.stride_w - L.pad_w

    total = tl.zeros((PIXELS, BLOCK_OUT), tl.float32)
    for step in range(L.taps_h * L.taps_w * CHUNKS):
        down, across = step // CHUNKS // L.taps_w, step // CHUNKS % L.taps_w
        k = step % CHUNKS * BLOCK_IN + tl.arange(0, BLOCK_IN)
        source, present = block_channels(block, k[None, :], L.group_in, MERGE, L)
        h, w = top + down * L.dilation_h, left + across * L.dilation_w
        inside = (image < batch) & (h >= 0) & (h < height) & (w >= 0) & (w < width)
        at = offsets(image, source, h, w, height, width, L.pitch, L)
        taps = weight + (down * L.weight_h + across * L.weight_w)
        tap = merged_tap(taps, block, k[:, None], result, MERGE, L)
        total = tl.dot(tl.load(x + at, inside & present, 0), tap, total)

    channel, live = block_channels(block, result, L.group_out, MERGE, L)
    live &= image < batch
    # Zero times infinity is NaN, so the zeros off the diagonal spread one to the whole block.
    if MERGE > 1 and not is_finite(total):
        total = direct_sum(x, weight, image, channel, row, column, live, height, width, L)
    scale, shift = affine(bias, mean, variance, gamma, beta, channel, L)
    at = offsets(image, channel, row, column, out_height, out_width, L.groups * L.group_out, L)
    tl.store(y + at, finish(total, scale, shift, L), live)
