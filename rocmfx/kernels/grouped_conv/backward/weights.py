"""The gradient of the weight: for each tap, the sum of `upstream` times the input under the tap.

Lanes walk down patches as in `sliding`, with the roles turned round: the sums of the taps stay
in registers, beside the last few rows of `upstream`. A patch owns its rows of the input and only
reads the rows of `upstream` above it, so no product is made twice. A filter too large for the
registers is cut into *parts*, each with programs of its own. `T` is a `launching.Walk`, as
compile-time constants.

Whatever walks its patches alone is a *slot*, and stores its sums in fp32 as
`[tap, output channel, input channel]`, then the bias's. `add_slots` adds those in a fixed order.
"""

from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels.constants import larger, smaller
from rocmfx.kernels.grouped_conv.sliding import SIZES, as_operand, patch_corner
from rocmfx.kernels.grouped_conv.steps import block_channels, offsets

_COUNTS = [*SIZES, "first", "steps", "slots", "repeats"]


@triton.jit
def _reach(
    start: tl.tensor,
    outputs: int,
    inputs: int,
    shift: tl.tensor,
    taps: tl.tensor,
    STRIDE: tl.constexpr,
    DILATION: tl.constexpr,
) -> tl.tensor:
    """Along one axis, the end of the inputs that are read by the outputs from `start` on.

    Later ones would meet only zeros, but an infinity among them would still spoil the sums.
    """
    count = tl.cdiv(outputs - start, DILATION)
    end = start * STRIDE + shift + ((count - 1) * STRIDE + taps - 1) * DILATION + 1
    return tl.where(count > 0, tl.minimum(end, inputs), 0)


@triton.jit
def _load_row(
    source: tl.tuple,
    index: int,
    wanted: tl.tensor,
    COUNT: tl.constexpr,
    PAD: tl.constexpr,
    L: tl.constexpr,
) -> tl.tuple:
    """COUNT columns, `index` rows below a corner that is at most PAD left of the image."""
    tensor, corner, live, top, left, ends, strides = source
    row = top + index * L.dilation_h
    # With the row's mask folded into this, most columns take one comparison with a constant.
    room = tl.where(wanted & (row >= 0) & (row < ends[0]) & live, ends[1] - left, 0)
    start = tensor + (corner + index * L.dilation_h * strides[0])
    values: tl.tuple = ()
    for j in tl.static_range(COUNT):
        mask = room > j * L.dilation_w
        if j * L.dilation_w < PAD:
            mask &= left >= -j * L.dilation_w
        values += (tl.load(start + j * L.dilation_w * strides[1], mask, 0),)
    return values


@triton.jit
def _load_step(
    sources: tl.tuple, step: int, wanted: tl.tensor, T: tl.constexpr, L: tl.constexpr
) -> tl.tuple:
    """The step's row of `upstream`, then its rows of the input."""
    values = _load_row(sources[0], step, wanted, T.columns, 0, L)
    SPAN: tl.constexpr = (T.columns - 1) * L.stride_w + T.taps_w
    for phase in tl.static_range(smaller(L.stride_h, T.taps_h)):
        values += _load_row(sources[1], step * L.stride_h + phase, wanted, SPAN, L.pad_w, L)
    return values


@triton.jit
def _operands(values: tl.tuple, zero: tl.tensor, TURNED: tl.constexpr) -> tl.tuple:
    """Loaded values, ready to multiply. The matrix unit takes `upstream` TURNED, channels first."""
    result: tl.tuple = ()
    for i in tl.static_range(len(values)):
        operand = as_operand(values[i], zero)
        result += (operand.T if TURNED and len(zero.shape) == 2 else operand,)
    return result


@triton.jit
def _carried(values: tl.tuple, zero: tl.tensor) -> tl.tuple:
    """Loaded values, as the loop takes them in.

    The vector unit needs fp32. Given a plain cast, LLVM would carry 16 bits and cast on each use.
    """
    result: tl.tuple = ()
    for i in tl.static_range(len(values)):
        result += (values[i] + zero if len(zero.shape) == 1 else values[i],)
    return result


@triton.jit
def _shifted(window: tl.tuple, true: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """The same values. Triton pipelines no loop that hands one on untouched, so they pass an op."""
    result: tl.tuple = ()
    for i in tl.static_range(len(window)):
        if i >= T.columns and T.stages > 1:
            result += (tl.where(true, window[i], 0),)
        else:
            result += (window[i],)
    return result


@triton.jit
def _add_step(
    sums: tl.tuple, window: tl.tuple, inputs: tl.tuple, T: tl.constexpr, L: tl.constexpr
) -> tl.tuple:
    """Add one step's inputs, times the rows of `upstream` that reach them, the newest first."""
    SPAN: tl.constexpr = (T.columns - 1) * L.stride_w + T.taps_w
    result: tl.tuple = ()
    for down in tl.static_range(T.taps_h):
        for across in tl.static_range(T.taps_w):
            total = sums[down * T.taps_w + across]
            for j in tl.static_range(T.columns):
                factor = window[down // L.stride_h * T.columns + j]
                operand = inputs[down % L.stride_h * SPAN + j * L.stride_w + across]
                if len(total.shape) == 1:
                    total = tl.fma(factor, operand, total)
                else:
                    total = tl.dot(factor, operand, total)
            result += (total,)
    return result


@triton.jit
def _part_corner(part: tl.tensor, T: tl.constexpr, L: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The row and column of the first tap in this part of the filter."""
    ACROSS: tl.constexpr = (L.taps_w + T.taps_w - 1) // T.taps_w
    return part // ACROSS * T.taps_h, part % ACROSS * T.taps_w


@triton.jit
def _correlate(
    x: tl.tensor,
    upstream: tl.tensor,
    zero: tl.tensor,
    patches: tl.tuple,
    part: tl.tensor,
    inputs: tl.tuple,
    outputs: tl.tuple,
    sizes: tl.tuple,
    BIAS: tl.constexpr,
    T: tl.constexpr,
    L: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    """A slot's sums for each tap of one part, and with BIAS its sum of `upstream`."""
    batch, height, width, out_height, out_width, rows, first, steps = sizes
    patch, apart, repeats = patches
    CHANNELS: tl.constexpr = L.groups * L.group_out
    IN: tl.constexpr = L.pitch if L.channels_last else 1
    OUT: tl.constexpr = CHANNELS if L.channels_last else 1
    LAG: tl.constexpr = (T.taps_h - 1) // L.stride_h
    tap_h, tap_w = _part_corner(part, T, L)
    shift_h, shift_w = tap_h * L.dilation_h - L.pad_h, tap_w * L.dilation_w - L.pad_w
    taps_h, taps_w = min(L.taps_h - tap_h, T.taps_h), min(L.taps_w - tap_w, T.taps_w)

    sums, plain = (zero,) * (T.taps_h * T.taps_w), zero
    for repeat in tl.range(repeats, num_stages=1):
        image, top, left = patch_corner(
            patch + repeat * apart, steps * L.dilation_h, out_width, rows, T.columns, L
        )
        is_highest, highest = top < L.dilation_h, top % L.dilation_h
        bottom = _reach(highest, out_height, height, shift_h, taps_h, L.stride_h, L.dilation_h)
        right = _reach(left, out_width, width, shift_w, taps_w, L.stride_w, L.dilation_w)
        top += first * L.dilation_h
        x_top, x_left = top * L.stride_h + shift_h, left * L.stride_w + shift_w
        at = offsets(image, outputs[0], top, left, out_height, out_width, CHANNELS, L)
        x_at = offsets(image, inputs[0], x_top, x_left, height, width, L.pitch, L)
        live, x_live = outputs[1] & (image < batch), inputs[1] & (image < batch)
        sources = (
            (upstream, at, live, top, left, (out_height, out_width), (out_width * OUT, OUT)),
            (x, x_at, x_live, x_top, x_left, (bottom, right), (width * IN, IN)),
        )

        window: tl.tuple = ()
        for age in tl.static_range(1, LAG + 1):
            above = _load_row(sources[0], -age, True, T.columns, 0, L)
            window += _operands(_carried(above, zero), zero, True)
        if BIAS:  # the rows before the first step belong to the highest patch
            for i in tl.static_range(len(window)):
                plain += tl.where(is_highest, window[i], 0)
        if T.stages == 0:
            ahead = _carried(_load_step(sources, 0, True, T, L), zero)
        for step in tl.range(rows, num_stages=larger(T.stages, 1)):
            if T.stages == 0:
                values = ahead
                coming = _load_step(sources, step + 1, step + 1 < rows, T, L)
            else:
                values = _load_step(sources, step, True, T, L)
            factors = _operands(values[: T.columns], zero, True) + window
            if BIAS:
                for j in tl.static_range(T.columns):
                    plain += factors[j]
            sums = _add_step(sums, factors, _operands(values[T.columns :], zero, False), T, L)
            window = _shifted(factors[: LAG * T.columns], step < rows, T)
            if T.stages == 0:
                ahead = _operands(coming, zero, False) if len(zero.shape) == 1 else coming
    return sums, plain


@triton.jit
def _store_taps(
    at: tl.tensor,
    sums: tl.tuple,
    live: tl.tensor,
    part: tl.tensor,
    T: tl.constexpr,
    L: tl.constexpr,
) -> None:
    tap_h, tap_w = _part_corner(part, T, L)
    for i in tl.static_range(len(sums)):
        down, across = tap_h + i // T.taps_w, tap_w + i % T.taps_w
        tap = (down * L.taps_w + across) * (L.groups * L.group_out * L.group_in)
        tl.store(at + tap, sums[i], live & (down < L.taps_h) & (across < L.taps_w))


@triton.jit(do_not_specialize=_COUNTS)
def weights_of_depthwise_conv(
    x: tl.tensor,
    upstream: tl.tensor,
    partial: tl.tensor,
    batch: int,
    height: int,
    width: int,
    out_height: int,
    out_width: int,
    rows: int,
    first: int,
    steps: int,
    slots: int,
    repeats: int,
    L: tl.constexpr,
    T: tl.constexpr,
    PARTS: tl.constexpr,
    SLOT: tl.constexpr,
    LANES: tl.constexpr,
    BIAS: tl.constexpr,
) -> None:
    """With channels last, a slot is a lane for each channel. Otherwise it is a program for each."""
    CHANNELS: tl.constexpr = L.groups * L.group_out
    part, program = tl.program_id(0) % PARTS, tl.program_id(0) // PARTS
    if L.channels_last:
        lane = program * LANES + tl.arange(0, LANES)
        slot, channel = lane // CHANNELS, lane % CHANNELS
        patches = slot, slots, repeats
    else:
        slot, channel = program // CHANNELS, program % CHANNELS
        patches = slot * LANES + tl.arange(0, LANES), slots * LANES, repeats
    zero, live = tl.zeros((LANES,), tl.float32), slot < slots
    inputs, outputs = (channel // L.group_out, live), (channel, live)
    sizes = batch, height, width, out_height, out_width, rows, first, steps
    sums, plain = _correlate(x, upstream, zero, patches, part, inputs, outputs, sizes, BIAS, T, L)

    totals: tl.tuple = ()
    for i in tl.static_range(len(sums)):
        totals += (sums[i] if L.channels_last else tl.sum(sums[i]),)
    at = partial + (slot * SLOT + channel)
    _store_taps(at, totals, live, part, T, L)
    if BIAS:
        total = plain if L.channels_last else tl.sum(plain)
        tl.store(at + L.taps_h * L.taps_w * CHANNELS, total, live & (part == 0))


@triton.jit(do_not_specialize=_COUNTS)
def weights_of_merged_conv(
    x: tl.tensor,
    upstream: tl.tensor,
    partial: tl.tensor,
    batch: int,
    height: int,
    width: int,
    out_height: int,
    out_width: int,
    rows: int,
    first: int,
    steps: int,
    slots: int,
    repeats: int,
    L: tl.constexpr,
    T: tl.constexpr,
    PARTS: tl.constexpr,
    SLOT: tl.constexpr,
    MERGE: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
) -> None:
    """A program takes a block of MERGE groups, or one tile of a group that is wider.

    The products sum over `T.patches` patches. Those of two different groups are never stored.
    """
    BLOCKS: tl.constexpr = (L.groups + MERGE - 1) // MERGE
    INS: tl.constexpr = (MERGE * L.group_in + BLOCK_IN - 1) // BLOCK_IN
    OUTS: tl.constexpr = (MERGE * L.group_out + BLOCK_OUT - 1) // BLOCK_OUT
    # Neighbouring programs share pixels, and so cache lines and DRAM pages.
    part, program = tl.program_id(0) % PARTS, tl.program_id(0) // PARTS
    source = program % INS * BLOCK_IN + tl.arange(0, BLOCK_IN)[None, :]
    result = program // INS % OUTS * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    block, slot = program // (INS * OUTS) % BLOCKS, program // (INS * OUTS * BLOCKS)

    inputs = block_channels(block, source, L.group_in, MERGE, L)
    outputs = block_channels(block, result[None, :], L.group_out, MERGE, L)
    zero = tl.zeros((BLOCK_OUT, BLOCK_IN), tl.float32)
    patches = slot * T.patches + tl.arange(0, T.patches)[:, None], slots * T.patches, repeats
    sizes = batch, height, width, out_height, out_width, rows, first, steps
    sums, _ = _correlate(x, upstream, zero, patches, part, inputs, outputs, sizes, False, T, L)

    channel, live = block_channels(block, result[:, None], L.group_out, MERGE, L)
    if MERGE == 1:
        within, is_paired = source, source < L.group_in
    else:
        within = source % L.group_in
        is_paired = source // L.group_in == result[:, None] // L.group_out
    at = partial + (slot * SLOT + channel * L.group_in + within)
    _store_taps(at, sums, live & is_paired, part, T, L)


@triton.jit(do_not_specialize=["slots"])
def add_slots(
    partial: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    slots: int,
    L: tl.constexpr,
    SLOT: tl.constexpr,
    SLOTS: tl.constexpr,
    SUMS: tl.constexpr,
) -> None:
    """A program finishes SUMS of the sums, SLOTS slots at a time, and rounds them."""
    CHANNELS: tl.constexpr = L.groups * L.group_out
    WEIGHTS: tl.constexpr = L.taps_h * L.taps_w * CHANNELS * L.group_in
    index = tl.program_id(0) * SUMS + tl.arange(0, SUMS)
    sums = tl.zeros((SLOTS, SUMS), tl.float32)
    for start in tl.range(0, slots, SLOTS, num_stages=1):
        slot = start + tl.arange(0, SLOTS)[:, None]
        sums += tl.load(partial + (slot * SLOT + index), (slot < slots) & (index < SLOT), 0)
    total = tl.sum(sums, 0)
    tap, channel = index // (CHANNELS * L.group_in), index // L.group_in % CHANNELS
    at = channel * L.weight_out + index % L.group_in * L.weight_in
    at += tap // L.taps_w * L.weight_h + tap % L.taps_w * L.weight_w
    tl.store(weight + at, total, index < WEIGHTS)
    if bias is not None:
        tl.store(bias + (index - WEIGHTS), total, (index >= WEIGHTS) & (index < WEIGHTS + CHANNELS))
