"""The routed product: each slot's row times its expert's weight, with the bias and the gating.

It takes fp16 or bf16 rows, and weights in that dtype, FP8, INT8 or MXFP4, which it reads where they
lie. 8-bit codes are decoded exactly, and their scales multiply sums. Sums, biases and the gating
are in fp32, and the result is rounded once. An expert that has no slot is not read, so NaN in it
reaches nothing.

A *bank* is a weight's pointer and its three strides, then the same for its scales and for its bias,
or `()`. The scales of 8-bit codes end with `Bank.skipped`. `S` is a `Specialisation`, and `D` is
the `codes.Decoding` of 8-bit codes, or None.
"""

from typing import NamedTuple

from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels import codes, overlap
from rocmfx.kernels.experts import gating
from rocmfx.kernels.experts.slots import expert_of
from rocmfx.kernels.linear_4bit import decode

WIDEST_STRIDE = 2**19  # so that offsets inside a tile fit 32 bits; tiles are placed with 64
_BAND = tl.constexpr(8)  # blocks of rows that go through the weight together, sharing its reads
_MXFP4, _8BIT = tl.constexpr(4), tl.constexpr(5)  # the length of a bank's scales in each format


class Specialisation(NamedTuple):
    """The constants that the kernel is compiled for. From `activation` on, they are a `Gating`."""

    experts: int
    groups: int  # a power of two above `experts`
    width: int  # N
    depth: int  # K
    repeat: int  # slots that share a row of x
    rows: int  # of a tile. With 1, each slot has workgroups of its own, and nothing is sorted
    outputs: int  # of a tile of one bank
    step: int  # along K
    stages: int
    wraps: bool
    gathers: bool  # x is in the order of the tokens, and not sorted
    scatters: bool  # and so is the result
    zero_fills: bool  # slots with no expert get zeros, and are not just skipped
    native_fp4: bool
    ptx: bool
    block_height: int  # with the next, `Bank.block`
    block_depth: int
    run: int  # a stretch of a step with one scale. All of the step, unless a tile has one row
    shares_scale: bool  # a tile's outputs are all in one block
    activation: str
    slope: float
    before: tuple[float, float]
    after: tuple[float, float]
    up_bounds: tuple[float, float]
    up_offset: float
    interleaved: bool


@triton.jit
def _locate(Ends: tl.tensor, slots: int, S: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This workgroup's expert, its first and last sorted slot, and its block of outputs.

    The grid is sized for the worst routing. A workgroup with nothing to do gets `last < first`.
    """
    BLOCKS: tl.constexpr = (S.width + S.outputs - 1) // S.outputs
    group = tl.arange(0, S.groups)
    ends = tl.load(Ends + group, group < S.experts, 0)
    if S.zero_fills:
        ends = tl.where(group == S.experts, slots, ends)
    starts = tl.load(Ends + group - 1, (group > 0) & (group <= S.experts), 0)
    # Offsets may be the model's own, so nothing here relies on their being in order or in range.
    ends = tl.minimum(tl.maximum(ends, 0), slots).to(tl.int32)
    starts = tl.minimum(tl.maximum(starts, 0), slots).to(tl.int32)
    heights = (tl.maximum(ends - starts, 0) + S.rows - 1) // S.rows
    below = tl.cumsum(heights, 0) - heights
    row_block = tl.program_id(0) // BLOCKS
    is_ours = (below <= row_block) & (row_block < below + heights)
    expert, height = tl.sum(tl.where(is_ours, group, 0)), tl.sum(tl.where(is_ours, heights, 0))
    start, end = tl.sum(tl.where(is_ours, starts, 0)), tl.sum(tl.where(is_ours, ends, 0))
    job = tl.program_id(0) - tl.sum(tl.where(is_ours, below, 0)) * BLOCKS
    top = job // (_BAND * BLOCKS) * _BAND
    band, job = tl.maximum(tl.minimum(height - top, _BAND), 1), job - top * BLOCKS
    return expert, start + (top + job % band) * S.rows, end - 1, job // band


@triton.jit
def _load(pointers: tl.tensor, n: tl.tensor, k: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """A tile of weights, codes or scales, with zeros past the edges."""
    if S.depth % S.step != 0:
        tile = tl.load(pointers, (n < S.width) & (k < S.depth), 0)
    elif S.width % S.outputs != 0:
        tile = tl.load(pointers, n < S.width, 0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def _offsets(
    view: tl.tuple, place: tl.tuple, start: tl.tensor, k: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    expert, first = place
    corner = expert.to(tl.int64) * view[1] + first.to(tl.int64) * view[2]
    corner += start.to(tl.int64) * view[3]
    return view[0] + corner + (tl.arange(0, S.outputs)[:, None] * view[2] + k * view[3])


@triton.jit
def _weights(
    bank: tl.tuple, place: tl.tuple, start: tl.tensor, DTYPE: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """The tile `[outputs, step]` from `start` along K. `place` is its expert and first output."""
    weight, scales, _ = bank
    n = place[1] + tl.arange(0, S.outputs)[:, None]
    if len(scales) != _MXFP4:
        k = tl.arange(0, S.step)[None, :]
        tile = _load(_offsets(weight, place, start, k, S), n, start + k, S)
    else:
        word, block = tl.arange(0, S.step // 8)[None, :], tl.arange(0, S.step // 32)[None, :]
        # Triton knows only of multiples of 16, and a row of words may be an odd multiple of 4.
        words = weight[0], weight[1] // 4 * 4, weight[2] // 4 * 4, weight[3]
        packed = _load(_offsets(words, place, start // 8, word, S), n, start + word // 4 * 32, S)
        exponents = _load(_offsets(scales, place, start // 32, block, S), n, start + block * 32, S)
        spread = tl.broadcast_to(exponents.to(tl.int32)[:, :, None], (S.outputs, S.step // 32, 4))
        spread = tl.reshape(spread, packed.shape)
        if S.ptx:
            tile = decode.uncrossed(decode.mxfp4_crossed(packed, spread, DTYPE, False))
        else:
            tile = decode.mxfp4(packed, spread, DTYPE, S.native_fp4)
    return tile


@triton.jit
def _zeros(S: tl.constexpr) -> tl.tensor:
    """Sums for `_accumulate`. Few rows go on the right, where matrix instructions are narrow."""
    if S.rows == 1:
        total = tl.zeros((S.outputs, S.step), tl.float32)
    elif S.rows < 64:
        total = tl.zeros((S.outputs, S.rows), tl.float32)
    else:
        total = tl.zeros((S.rows, S.outputs), tl.float32)
    return total


@triton.jit
def _accumulate(total: tl.tensor, x: tl.tensor, w: tl.tensor, S: tl.constexpr) -> tl.tensor:
    if S.rows == 1:
        total += w.to(tl.float32) * x.to(tl.float32)
    elif S.rows < 64:
        total = tl.dot(w, tl.trans(x), total)
    else:
        total = tl.dot(x, tl.trans(w), total)
    return total


@triton.jit
def _scales(
    view: tl.tuple, place: tl.tuple, along: tl.tensor, k: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Those of 8-bit codes, in fp32, for the tile's outputs `along` at the depths `k`."""
    pointers = view[0] + place[0].to(tl.int64) * view[1]
    if S.block_height != 0:
        n = place[1] if S.shares_scale else tl.minimum(place[1] + along, S.width - 1)
        pointers += ((n + view[4]) // S.block_height).to(tl.int64) * view[2]
    if S.block_depth != 0:
        pointers += (tl.minimum(k, S.depth - 1) // S.block_depth).to(tl.int64) * view[3]
    return tl.load(pointers).to(tl.float32)


@triton.jit
def _add_step(
    total: tl.tensor, x: tl.tensor, bank: tl.tuple, place: tl.tuple, start: tl.tensor,
    S: tl.constexpr, D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The sums with one more step. Scales that do not change along K are left to `_finished`."""
    w, along = _weights(bank, place, start, x.dtype, S), tl.arange(0, S.outputs)
    IS_8BIT: tl.constexpr = len(bank[1]) == _8BIT
    if IS_8BIT:
        w = codes.decoded(w, D, tl.float32 if S.rows == 1 else x.dtype)
    if not IS_8BIT or S.block_depth == 0:
        total = _accumulate(total, x, w, S)
    elif S.rows == 1:
        k = start + tl.arange(0, S.step // S.run)[None, :] * S.run
        runs = _scales(bank[1], place, along[:, None], k, S)
        spread = tl.broadcast_to(runs[:, :, None], (runs.shape[0], S.step // S.run, S.run))
        total += w * (x.to(tl.float32) * tl.reshape(spread, (runs.shape[0], S.step)))
    else:
        along = along[:, None] if S.rows < 64 else along[None, :]
        total += _accumulate(_zeros(S), x, w, S) * _scales(bank[1], place, along, start, S)
    return total


@triton.jit
def _finished(
    total: tl.tensor, bank: tl.tuple, place: tl.tuple, shares: tl.tuple, S: tl.constexpr,
    D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The sums as `[rows, outputs]`, times the share if there is one, plus the bias."""
    if S.rows == 1:
        y = tl.sum(total, 1)[None, :]
    elif S.rows < 64:
        y = tl.trans(total)
    else:
        y = total
    if len(bank[1]) == _8BIT:
        y *= D.worth
        if S.block_depth == 0:
            y *= _scales(bank[1], place, tl.arange(0, S.outputs)[None, :], 0, S)
    if len(shares) > 0:
        y *= shares[0]
    bias = bank[2]
    if len(bias) > 0:
        n = place[1] + tl.arange(0, S.outputs)[None, :]
        pointers = bias[0] + place[0].to(tl.int64) * bias[1] + n.to(tl.int64) * bias[2]
        y += tl.load(pointers, n < S.width, 0.0).to(tl.float32)
    return y


@triton.jit
def _store(
    Out: tl.tensor, y: tl.tensor, row: tl.tensor, is_real: tl.tensor, first: tl.tensor,
    S: tl.constexpr,
) -> None:  # fmt: skip
    """`first` is the tile's first output, which interleaving halves as it does the width."""
    HALVES: tl.constexpr = 2 if S.interleaved else 1
    column = first // S.outputs * (S.outputs // HALVES) + tl.arange(0, S.outputs // HALVES)[None, :]
    pointers = Out + row.to(tl.int64) * (S.width // HALVES) + column
    tl.store(pointers, y.to(Out.dtype.element_ty), is_real & (column < S.width // HALVES))


@triton.jit
def _multiply(
    x_rows: tl.tensor, gate: tl.tuple, up: tl.tuple, place: tl.tuple, shares: tl.tuple,
    S: tl.constexpr, D: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A tile before the gating, then up's if there is one. `x_rows` points to each row's start."""
    k = tl.arange(0, S.step)[None, :]
    total, up_total = _zeros(S), _zeros(S)
    for start in tl.range(0, S.depth, S.step, num_stages=S.stages):
        if S.depth % S.step == 0:
            x = tl.load(x_rows + (start + k))
        else:
            x = tl.load(x_rows + (start + k), start + k < S.depth, 0.0)
        total = _add_step(total, x, gate, place, start, S, D)
        if len(up) > 0:
            up_total = _add_step(up_total, x, up, place, start, S, D)
    y = _finished(total, gate, place, shares, S, D)
    if S.interleaved:
        even, odd = tl.split(tl.reshape(y, (S.rows, S.outputs // 2, 2)))
        result = even, odd
    elif len(up) > 0:
        result = y, _finished(up_total, up, place, shares, S, D)
    else:
        result = (y,)  # type: ignore[assignment]
    return result


@triton.jit(do_not_specialize=["slots"])
def rocmfx_routed_product(
    X: tl.tensor, Out: tl.tensor, gate: tl.tuple, up: tl.tuple,
    Routes: tl.tensor, Order: tl.tensor, Shares: tl.tensor,
    slots: int, x_stride: int, S: tl.constexpr, D: tl.constexpr, OVERLAP: tl.constexpr,
    KeptGate: tl.tensor, KeptUp: tl.tensor,
) -> None:  # fmt: skip
    """`Routes` is the slots' ids if a tile has one row, and else where each expert's slots end.

    In training it also writes what `ExpertsGradients` keeps. Otherwise those two are None.
    """
    overlap.begin(OVERLAP)
    if S.rows == 1:
        BLOCKS: tl.constexpr = (S.width + S.outputs - 1) // S.outputs
        first, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
        expert, last = expert_of(tl.load(Routes + first), S.experts, S.wraps), first
    else:
        expert, first, last, block = _locate(Routes, slots, S)
    if first <= last:
        position = first + tl.arange(0, S.rows)[:, None]
        is_real = position <= last
        position = tl.minimum(position, last)  # spare rows repeat the last, so loads need no mask
        slot = position if Order is None else tl.load(Order + position)
        row, place = slot if S.scatters else position, (expert, block * S.outputs)
        if expert < S.experts:
            token = (slot if S.gathers else position) // S.repeat
            shares = () if Shares is None else (tl.load(Shares + slot).to(tl.float32),)
            sums = _multiply(X + token.to(tl.int64) * x_stride, gate, up, place, shares, S, D)
            if KeptGate is not None:
                _store(KeptGate, gating.marked(sums[0], S.before), slot, is_real, place[1], S)
            if KeptUp is not None:
                _store(KeptUp, gating.marked(sums[1], S.up_bounds), slot, is_real, place[1], S)
            y = gating.gated(sums[0], sums[1], S) if len(sums) > 1 else gating.activated(sums[0], S)
            _store(Out, y, row, is_real, place[1], S)
        elif S.zero_fills:
            _store(Out, tl.zeros((S.rows, S.outputs), tl.float32), row, is_real, place[1], S)
