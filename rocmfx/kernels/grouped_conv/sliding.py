"""Convolution by sliding down the image, with the filter held on the chip.

A *patch* is COLUMNS outputs wide and `rows` high. Each lane walks down its own patch, loads each
input row once with its halo, and adds it to every output row that it reaches. The unfinished
sums of those rows stay in registers, so no value has to move between lanes.

The outputs of a patch lie `dilation` apart, which makes its inputs a dense grid at any dilation.
"""

from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels.constants import larger, smaller
from rocmfx.kernels.grouped_conv.steps import (
    affine,
    block_channels,
    direct_sum,
    finish,
    is_finite,
    merged_tap,
    offsets,
)

SIZES = ["batch", "height", "width", "out_height", "out_width", "rows"]


@triton.jit
def _patch_count(size: int, span: int, DILATION: tl.constexpr) -> tl.tensor:
    return tl.cdiv(size, span * DILATION) * DILATION


@triton.jit
def _patch_start(patch: tl.tensor, span: int, DILATION: tl.constexpr) -> tl.tensor:
    return patch // DILATION * (span * DILATION) + patch % DILATION


@triton.jit
def patch_corner(
    patch: tl.tensor,
    out_height: int,
    out_width: int,
    rows: int,
    COLUMNS: tl.constexpr,
    L: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The image of each patch, and the row and column of its first output."""
    across = _patch_count(out_width, COLUMNS, L.dilation_w)
    down = _patch_count(out_height, rows, L.dilation_h)
    top = _patch_start(patch // across % down, rows, L.dilation_h)
    return patch // across // down, top, _patch_start(patch % across, COLUMNS, L.dilation_w)


@triton.jit
def _load_step(
    source: tl.tuple, step: int, COLUMNS: tl.constexpr, L: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The input rows that one step down brings in, as a flat tuple of their columns."""
    x, corners, lives, top, left, height, width, rows = source
    PIXEL: tl.constexpr = L.pitch if L.channels_last else 1
    values: tl.tuple = ()
    for phase in tl.static_range(smaller(L.stride_h, L.taps_h)):
        index = step * L.stride_h + phase
        row = top + index * L.dilation_h
        inside = (row >= 0) & (row < height) & (index < (rows - 1) * L.stride_h + L.taps_h)
        down = index * L.dilation_h * width * PIXEL
        for j in tl.static_range((COLUMNS - 1) * L.stride_w + L.taps_w):
            column = left + j * L.dilation_w
            mask = inside & (column >= 0) & (column < width)
            for chunk in tl.static_range(len(corners)):
                start = x + (corners[chunk] + down)
                values += (tl.load(start + j * L.dilation_w * PIXEL, mask & lives[chunk], 0),)
    return values


@triton.jit
def as_operand(values: tl.tensor, zero: tl.tensor) -> tl.tensor:
    """Loaded values, ready to multiply.

    `zero` has the shape of the sums: 1-D on the vector unit, 2-D for one block, 3-D for several.
    """
    if len(zero.shape) == 1:
        result = values.to(tl.float32)
    elif len(zero.shape) == 2:
        result = values
    else:
        BLOCKS: tl.constexpr = zero.shape[0]
        result = values.reshape(values.shape[0], BLOCKS, values.shape[1] // BLOCKS).permute(1, 0, 2)
    return result


@triton.jit
def merged_filter(
    weight: tl.tensor,
    block: tl.tensor,
    result: tl.tensor,
    zero: tl.tensor,
    MERGE: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    CHUNKS: tl.constexpr,
    L: tl.constexpr,
) -> tl.tuple:
    """Each tap of the blocks' matrices, chunk by chunk, ready to multiply."""
    taps: tl.tuple = ()
    for down in tl.static_range(L.taps_h):
        for across in tl.static_range(L.taps_w):
            tap = weight + (down * L.weight_h + across * L.weight_w)
            for chunk in tl.static_range(CHUNKS):
                source = chunk * BLOCK_IN + tl.arange(0, BLOCK_IN)[:, None]
                taps += (as_operand(merged_tap(tap, block, source, result, MERGE, L), zero),)
    return taps


@triton.jit
def depthwise_filter(weight: tl.tensor, channel: tl.tensor, L: tl.constexpr) -> tl.tuple:
    taps: tl.tuple = ()
    for down in tl.static_range(L.taps_h):
        for across in tl.static_range(L.taps_w):
            tap = weight + channel * L.weight_out + (down * L.weight_h + across * L.weight_w)
            taps += (tl.load(tap).to(tl.float32),)
    return taps


@triton.jit
def _add_step(
    sums: tl.tuple,
    values: tl.tuple,
    taps: tl.tuple,
    zero: tl.tensor,
    COLUMNS: tl.constexpr,
    L: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Begin a row of sums and add the step's inputs to every row. The last row is then whole."""
    SPAN: tl.constexpr = (COLUMNS - 1) * L.stride_w + L.taps_w
    ROW: tl.constexpr = len(taps) // L.taps_h  # a row of the filter, chunk by chunk
    CHUNKS: tl.constexpr = ROW // L.taps_w
    operands: tl.tuple = ()
    for i in tl.static_range(len(values)):
        operands += (as_operand(values[i], zero),)
    result: tl.tuple = ()
    for age in tl.static_range((L.taps_h + L.stride_h - 1) // L.stride_h):
        for j in tl.static_range(COLUMNS):
            total = zero if age == 0 else sums[(age - 1) * COLUMNS + j]
            for phase in tl.static_range(smaller(L.stride_h, L.taps_h - age * L.stride_h)):
                for i in tl.static_range(ROW):
                    operand = operands[(phase * SPAN + j * L.stride_w) * CHUNKS + i]
                    tap = taps[(age * L.stride_h + phase) * ROW + i]
                    if len(zero.shape) == 1:
                        total = tl.fma(operand, tap, total)
                    else:
                        total = tl.dot(operand, tap, total)
            result += (total,)
    return result


@triton.jit
def _store_row(
    result: tl.tuple, totals: tl.tuple, index: int, witness: tl.tensor, L: tl.constexpr
) -> tl.tensor:
    """Finish and store one row of each patch. Returns `witness` plus that row's sums."""
    y, corner, live, top, left, height, width, scale, shift = result
    PIXEL: tl.constexpr = L.groups * L.group_out if L.channels_last else 1
    down = index * L.dilation_h
    inside = live & (down >= 0) & (top + down < height)
    start = y + (corner + down * width * PIXEL)
    for j in tl.static_range(len(totals)):
        witness += totals[j]
        values = finish(totals[j], scale, shift, L).to(y.dtype.element_ty)
        if len(witness.shape) == 3:
            values = values.permute(1, 0, 2).reshape(corner.shape)
        mask = inside & (left + j * L.dilation_w < width)
        tl.store(start + j * L.dilation_w * PIXEL, values, mask)
    return witness


@triton.jit
def _slide(
    x: tl.tensor,
    y: tl.tensor,
    taps: tl.tuple,
    scale: tl.tensor,
    shift: tl.tensor,
    zero: tl.tensor,
    corner: tl.tuple,
    inputs: tl.tuple,
    outputs: tl.tuple,
    sizes: tl.tuple,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    L: tl.constexpr,
) -> tl.tensor:
    """Compute and store the patches. Returns all their sums added up, which shows any NaN."""
    batch, height, width, out_height, out_width, rows = sizes
    image, top, left = corner
    CHANNELS: tl.constexpr = L.groups * L.group_out
    LAG: tl.constexpr = (L.taps_h - 1) // L.stride_h  # steps from a row's start to its end

    x_top, x_left = top * L.stride_h - L.pad_h, left * L.stride_w - L.pad_w
    corners: tl.tuple = ()
    lives: tl.tuple = ()
    for i in tl.static_range(len(inputs)):
        corners += (offsets(image, inputs[i][0], x_top, x_left, height, width, L.pitch, L),)
        lives += (inputs[i][1] & (image < batch),)
    source = x, corners, lives, x_top, x_left, height, width, rows
    y_corner = offsets(image, outputs[0], top, left, out_height, out_width, CHANNELS, L)
    live = outputs[1] & (image < batch)
    result = y, y_corner, live, top, left, out_height, out_width, scale, shift

    # Where one patch spans the image, the steps that would read only padding are left out.
    first, last = 0, rows + LAG
    if L.dilation_h == 1 and LAG > 0:
        whole = rows >= out_height
        first = tl.where(whole, smaller(L.pad_h // L.stride_h, LAG), 0)
        last = tl.where(whole, min(tl.cdiv(height + L.pad_h, L.stride_h), last), last)

    sums, witness = (zero,) * (LAG * COLUMNS), zero
    if STAGES == 0:
        ahead = _load_step(source, first, COLUMNS, L)
    for step in tl.range(first, last, num_stages=larger(STAGES, 1)):
        if STAGES == 0:
            values = ahead
            ahead = _load_step(source, step + 1, COLUMNS, L)
        else:
            values = _load_step(source, step, COLUMNS, L)
        totals = _add_step(sums, values, taps, zero, COLUMNS, L)
        sums = totals[: LAG * COLUMNS]
        witness = _store_row(result, totals[LAG * COLUMNS :], step - LAG, witness, L)
    if L.dilation_h == 1 and LAG > 0:
        for step in tl.range(last, out_height + LAG if whole else last, num_stages=1):
            totals = (zero,) * COLUMNS + sums
            sums = totals[: LAG * COLUMNS]
            witness = _store_row(result, totals[LAG * COLUMNS :], step - LAG, witness, L)
    return witness


@triton.jit(do_not_specialize=SIZES)
def merged_conv(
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
    rows: int,
    L: tl.constexpr,
    MERGE: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCKS: tl.constexpr,
    PATCHES: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program takes PATCHES patches of BLOCKS blocks, each of MERGE groups in one matrix."""
    SETS: tl.constexpr = (L.groups + MERGE * BLOCKS - 1) // (MERGE * BLOCKS)
    CHUNKS: tl.constexpr = (MERGE * L.group_in + BLOCK_IN - 1) // BLOCK_IN
    # Neighbouring programs share pixels, and so cache lines and DRAM pages.
    first = tl.program_id(0) % SETS * BLOCKS
    patch = tl.program_id(0) // SETS * PATCHES + tl.arange(0, PATCHES)[:, None]
    image, top, left = patch_corner(patch, out_height, out_width, rows, COLUMNS, L)

    k, n = tl.arange(0, BLOCKS * BLOCK_IN)[None, :], tl.arange(0, BLOCKS * BLOCK_OUT)[None, :]
    inputs: tl.tuple = ()
    for chunk in tl.static_range(CHUNKS):
        place = chunk * BLOCK_IN + k % BLOCK_IN
        inputs += (block_channels(first + k // BLOCK_IN, place, L.group_in, MERGE, L),)
    block, result = first + n // BLOCK_OUT, n % BLOCK_OUT
    outputs = block_channels(block, result, L.group_out, MERGE, L)

    # Triton gives each block of a batched product to its own waves.
    if BLOCKS == 1:
        zero, channel = tl.zeros((PATCHES, BLOCK_OUT), tl.float32), outputs[0]
    else:
        zero = tl.zeros((BLOCKS, PATCHES, BLOCK_OUT), tl.float32)
        channel = outputs[0].reshape(BLOCKS, 1, BLOCK_OUT)
    scale, shift = affine(bias, mean, variance, gamma, beta, channel, L)
    taps = merged_filter(weight, block, result, zero, MERGE, BLOCK_IN, CHUNKS, L)

    sizes = batch, height, width, out_height, out_width, rows
    corner = image, top, left
    witness = _slide(
        x, y, taps, scale, shift, zero, corner, inputs, outputs, sizes, COLUMNS, STAGES, L
    )

    # Zero times infinity is NaN, so the zeros off the diagonal spread one to the whole block.
    if MERGE > 1 and not is_finite(witness):
        tl.debug_barrier()  # other threads made the stores that these replace
        scales, shifts = affine(bias, mean, variance, gamma, beta, outputs[0], L)
        for i in range(rows * COLUMNS):
            row, column = top + i // COLUMNS * L.dilation_h, left + i % COLUMNS * L.dilation_w
            live = outputs[1] & (image < batch) & (row < out_height) & (column < out_width)
            total = direct_sum(x, weight, image, outputs[0], row, column, live, height, width, L)
            at = offsets(
                image, outputs[0], row, column, out_height, out_width, L.groups * L.group_out, L
            )
            tl.store(y + at, finish(total, scales, shifts, L), live)


@triton.jit(do_not_specialize=SIZES)
def depthwise_conv(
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
    rows: int,
    L: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A lane takes one channel of one patch. Lanes follow memory, whatever the channels."""
    CHANNELS: tl.constexpr = L.groups * L.group_out
    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)
    if L.channels_last:
        channel = lane % CHANNELS
        image, top, left = patch_corner(lane // CHANNELS, out_height, out_width, rows, COLUMNS, L)
    else:
        plane, top, left = patch_corner(lane, out_height, out_width, rows, COLUMNS, L)
        image, channel = plane // CHANNELS, plane % CHANNELS
    taps = depthwise_filter(weight, channel, L)
    scale, shift = affine(bias, mean, variance, gamma, beta, channel, L)
    zero, live = tl.zeros((LANES,), tl.float32), image < batch
    inputs, outputs = ((channel // L.group_out, live),), (channel, live)
    sizes = batch, height, width, out_height, out_width, rows
    corner = image, top, left
    _slide(x, y, taps, scale, shift, zero, corner, inputs, outputs, sizes, COLUMNS, STAGES, L)
