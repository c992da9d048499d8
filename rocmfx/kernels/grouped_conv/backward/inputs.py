"""The gradient of a strided convolution's input.

It is a convolution of `upstream`, spread out with zeros to `stride` apart, by the flipped and
transposed weight. Here `L` describes that convolution, and its stride is the spreading. The zeros
are never made. A *cell* is `stride_h` by `stride_w` results, of which each tap reaches exactly one,
so a lane walks down a column of cells and uses each tap once a cell. Results that no tap reaches
are zero.
"""

from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels.constants import larger
from rocmfx.kernels.grouped_conv.sliding import SIZES, as_operand, depthwise_filter, merged_filter
from rocmfx.kernels.grouped_conv.steps import block_channels, is_finite, offsets


@triton.jit
def _corner(patch: tl.tensor, sizes: tl.tuple, L: tl.constexpr) -> tl.tuple:
    """The image of each patch, and the row and column of its first cell."""
    _, _, _, out_height, out_width, rows = sizes
    across, down = tl.cdiv(out_width, L.stride_w), tl.cdiv(out_height, rows * L.stride_h)
    return patch // across // down, patch // across % down * rows, patch % across


@triton.jit
def _load_cell(source: tl.tuple, step: int, L: tl.constexpr) -> tl.tuple:
    """What lies under each tap. The compiler makes one load of those that are the same."""
    x, corner, live, top, left, height, width, rows = source
    PIXEL: tl.constexpr = L.pitch if L.channels_last else 1
    values: tl.tuple = ()
    for i in tl.static_range(L.taps_h * L.taps_w):
        down = step + -((L.pad_h - i // L.taps_w * L.dilation_h) // L.stride_h)
        across = -((L.pad_w - i % L.taps_w * L.dilation_w) // L.stride_w)
        row, column = top + down, left + across
        inside = (step < rows) & (row >= 0) & (row < height) & (column >= 0) & (column < width)
        values += (tl.load(x + (corner + down * width * PIXEL) + across * PIXEL, inside & live, 0),)
    return values


@triton.jit
def _spread(
    x: tl.tensor,
    y: tl.tensor,
    taps: tl.tuple,
    zero: tl.tensor,
    corner: tl.tuple,
    inputs: tl.tuple,
    outputs: tl.tuple,
    sizes: tl.tuple,
    STAGES: tl.constexpr,
    L: tl.constexpr,
) -> tl.tensor:
    """Compute and store the patches. Returns all their sums added up, which shows any NaN."""
    batch, height, width, out_height, out_width, rows = sizes
    image, top, left = corner
    CHANNELS: tl.constexpr = L.groups * L.group_out
    PIXEL: tl.constexpr = CHANNELS if L.channels_last else 1
    at = offsets(image, inputs[0], top, left, height, width, L.pitch, L)
    source = x, at, inputs[1] & (image < batch), top, left, height, width, rows
    y_top, y_left, live = top * L.stride_h, left * L.stride_w, outputs[1] & (image < batch)
    y_at = offsets(image, outputs[0], y_top, y_left, out_height, out_width, CHANNELS, L)

    witness = zero
    for step in tl.range(rows, num_stages=larger(STAGES, 1)):
        values = _load_cell(source, step, L)
        for h in tl.static_range(L.stride_h):
            down = step * L.stride_h + h
            for w in tl.static_range(L.stride_w):
                total = zero
                for i in tl.static_range(len(taps)):
                    if (L.pad_h - i // L.taps_w * L.dilation_h) % L.stride_h == h and (
                        L.pad_w - i % L.taps_w * L.dilation_w
                    ) % L.stride_w == w:
                        if len(zero.shape) == 1:
                            total = tl.fma(as_operand(values[i], zero), taps[i], total)
                        else:
                            total = tl.dot(as_operand(values[i], zero), taps[i], total)
                witness += total
                result = total.to(y.dtype.element_ty)
                if len(zero.shape) == 3:
                    result = result.permute(1, 0, 2).reshape(y_at.shape)
                mask = live & (y_top + down < out_height) & (y_left + w < out_width)
                tl.store(y + (y_at + down * out_width * PIXEL) + w * PIXEL, result, mask)
    return witness


@triton.jit
def _direct_sum(
    x: tl.tensor,
    weight: tl.tensor,
    pixel: tl.tuple,
    channel: tl.tensor,
    live: tl.tensor,
    height: int,
    width: int,
    L: tl.constexpr,
) -> tl.tensor:
    """The results at these pixels, product by product, with no other group's values."""
    image, row, column = pixel
    total = tl.zeros(live.shape, tl.float32)
    first = channel // L.group_out * L.group_in
    for tap in range(L.taps_h * L.taps_w):
        down, across = tap // L.taps_w, tap % L.taps_w
        h, w = row + (down * L.dilation_h - L.pad_h), column + (across * L.dilation_w - L.pad_w)
        inside = (h >= 0) & (h < height * L.stride_h) & (h % L.stride_h == 0)
        inside &= (w >= 0) & (w < width * L.stride_w) & (w % L.stride_w == 0)
        taps = weight + (channel * L.weight_out + (down * L.weight_h + across * L.weight_w))
        for k in tl.range(L.group_in, loop_unroll_factor=1):
            at = offsets(
                image, first + k, h // L.stride_h, w // L.stride_w, height, width, L.pitch, L
            )
            factor = tl.load(taps + k * L.weight_in, channel < L.groups * L.group_out, 0)
            product = tl.load(x + at, inside & live, 0).to(tl.float32) * factor.to(tl.float32)
            total += tl.where(inside, product, 0)
    return total


@triton.jit(do_not_specialize=SIZES)
def inputs_of_merged_conv(
    x: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    batch: int,
    height: int,
    width: int,
    out_height: int,
    out_width: int,
    rows: int,
    L: tl.constexpr,
    MERGE: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCKS: tl.constexpr,
    PATCHES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program takes PATCHES patches of BLOCKS blocks, each of MERGE groups in one matrix."""
    SETS: tl.constexpr = (L.groups + MERGE * BLOCKS - 1) // (MERGE * BLOCKS)
    sizes = batch, height, width, out_height, out_width, rows
    first = tl.program_id(0) % SETS * BLOCKS
    corner = _corner(tl.program_id(0) // SETS * PATCHES + tl.arange(0, PATCHES)[:, None], sizes, L)
    k, n = tl.arange(0, BLOCKS * BLOCK_IN)[None, :], tl.arange(0, BLOCKS * BLOCK_OUT)[None, :]
    inputs = block_channels(first + k // BLOCK_IN, k % BLOCK_IN, L.group_in, MERGE, L)
    block, result = first + n // BLOCK_OUT, n % BLOCK_OUT
    outputs = block_channels(block, result, L.group_out, MERGE, L)
    if BLOCKS == 1:
        zero = tl.zeros((PATCHES, BLOCK_OUT), tl.float32)
    else:
        zero = tl.zeros((BLOCKS, PATCHES, BLOCK_OUT), tl.float32)
    taps = merged_filter(weight, block, result, zero, MERGE, BLOCK_IN, 1, L)
    witness = _spread(x, y, taps, zero, corner, inputs, outputs, sizes, STAGES, L)

    # Zero times infinity is NaN, so the zeros off the diagonal spread one to the whole block.
    if MERGE > 1 and not is_finite(witness):
        tl.debug_barrier()  # other threads made the stores that these replace
        image, top, left = corner
        for i in range(rows * L.stride_h * L.stride_w):
            row, column = top * L.stride_h + i // L.stride_w, left * L.stride_w + i % L.stride_w
            live = outputs[1] & (image < batch) & (row < out_height) & (column < out_width)
            total = _direct_sum(x, weight, (image, row, column), outputs[0], live, height, width, L)
            at = offsets(
                image, outputs[0], row, column, out_height, out_width, L.groups * L.group_out, L
            )
            tl.store(y + at, total, live)


@triton.jit(do_not_specialize=SIZES)
def inputs_of_depthwise_conv(
    x: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    batch: int,
    height: int,
    width: int,
    out_height: int,
    out_width: int,
    rows: int,
    L: tl.constexpr,
    LANES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A lane takes one channel of one patch. Lanes follow memory, whatever the channels."""
    CHANNELS: tl.constexpr = L.groups * L.group_out
    sizes = batch, height, width, out_height, out_width, rows
    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)
    if L.channels_last:
        channel = lane % CHANNELS
        image, top, left = _corner(lane // CHANNELS, sizes, L)
    else:
        plane, top, left = _corner(lane, sizes, L)
        image, channel = plane // CHANNELS, plane % CHANNELS
    taps, zero = depthwise_filter(weight, channel, L), tl.zeros((LANES,), tl.float32)
    inputs, outputs = (channel // L.group_out, image < batch), (channel, image < batch)
    _spread(x, y, taps, zero, (image, top, left), inputs, outputs, sizes, STAGES, L)
