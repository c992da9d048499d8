"""The device code that the kernels share. `L` is a `Layer`, as compile-time constants."""

from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels.activations import activate


@triton.jit
def offsets(
    image: tl.tensor,
    channel: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    height: int,
    width: int,
    CHANNELS: tl.constexpr,
    L: tl.constexpr,
) -> tl.tensor:
    if L.channels_last:
        result = ((image * height + row) * width + column) * CHANNELS + channel
    else:
        result = ((image * CHANNELS + channel) * height + row) * width + column
    return result


@triton.jit
def affine(
    bias: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    channel: tl.tensor,
    L: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The bias and BatchNorm as one scale and shift, from the statistics as they are now."""
    live = channel < L.groups * L.group_out
    scale = tl.full(channel.shape, 1.0, tl.float32)
    shift = tl.zeros(channel.shape, tl.float32)
    if bias is not None:
        shift = tl.load(bias + channel, live, 0).to(tl.float32)
    if mean is not None:
        scale = tl.rsqrt(tl.load(variance + channel, live, 1).to(tl.float32) + L.epsilon)
        if gamma is not None:
            scale *= tl.load(gamma + channel, live, 0).to(tl.float32)
        shift = (shift - tl.load(mean + channel, live, 0).to(tl.float32)) * scale
        if beta is not None:
            shift += tl.load(beta + channel, live, 0).to(tl.float32)
    return scale, shift


@triton.jit
def finish(total: tl.tensor, scale: tl.tensor, shift: tl.tensor, L: tl.constexpr) -> tl.tensor:
    return activate(total * scale + shift, L.activation)


@triton.jit
def block_channels(
    block: tl.tensor, place: tl.tensor, GROUP: tl.constexpr, MERGE: tl.constexpr, L: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The channel at each place in a block of MERGE groups, and whether there is one."""
    channel = block * (MERGE * GROUP) + place
    return channel, (place < MERGE * GROUP) & (channel < L.groups * GROUP)


@triton.jit
def merged_tap(
    weight: tl.tensor,
    block: tl.tensor,
    source: tl.tensor,
    result: tl.tensor,
    MERGE: tl.constexpr,
    L: tl.constexpr,
) -> tl.tensor:
    """One tap of a block's block-diagonal weight, read from the weight as the model holds it."""
    channel, live = block_channels(block, result, L.group_out, MERGE, L)
    if MERGE == 1:
        within, live = source, live & (source < L.group_in)
    else:
        within, live = source % L.group_in, live & (source // L.group_in == result // L.group_out)
    at = channel * L.weight_out + within * L.weight_in
    if L.group_in % 8 != 0:
        # Triton lays a tap out in shared memory after the load that brought it. Vectors shorter
        # than 128 bits lead to a layout whose bank conflicts triple the kernel's time.
        at = tl.max_contiguous(at, [1, 1])
    return tl.load(weight + at, live, 0)


@triton.jit
def is_finite(total: tl.tensor) -> tl.tensor:
    return tl.min((tl.abs(total) < float("inf")).to(tl.int32)) == 1


@triton.jit
def direct_sum(
    x: tl.tensor,
    weight: tl.tensor,
    image: tl.tensor,
    channel: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    live: tl.tensor,
    height: int,
    width: int,
    L: tl.constexpr,
) -> tl.tensor:
    """The convolution at these outputs, product by product, with no other group's values."""
    total = tl.zeros(live.shape, tl.float32)
    first = channel // L.group_out * L.group_in
    for tap in range(L.taps_h * L.taps_w):
        down, across = tap // L.taps_w, tap % L.taps_w
        h = row * L.stride_h + (down * L.dilation_h - L.pad_h)
        w = column * L.stride_w + (across * L.dilation_w - L.pad_w)
        inside = live & (h >= 0) & (h < height) & (w >= 0) & (w < width)
        taps = weight + (channel * L.weight_out + (down * L.weight_h + across * L.weight_w))
        for k in tl.range(L.group_in, loop_unroll_factor=1):
            at = offsets(image, first + k, h, w, height, width, L.pitch, L)
            factor = tl.load(taps + k * L.weight_in, channel < L.groups * L.group_out, 0)
            total += tl.load(x + at, inside, 0).to(tl.float32) * factor.to(tl.float32)
    return total
