"""The router's kernel. One wave takes a few whole tokens. `S` is a `Specialisation`.

A last bit of a probability can make or break a tie, and so change an id. So a softmax that comes
first repeats the steps of PyTorch's own for short rows: the device library's exponential, the same
order of additions, and a correctly rounded division.
"""

from typing import NamedTuple

from rocmfx._triton.triton_language import libdevice, tl, triton
from rocmfx.kernels import overlap

_MAGNITUDE = tl.constexpr(2**31 - 1)


class Specialisation(NamedTuple):
    """The constants that the kernel is compiled for."""

    experts: int
    columns: int  # `experts`, up to a power of two
    k: int
    slots: int  # k, up to a power of two
    rows: int  # tokens of a workgroup
    lanes: int  # among which PyTorch's softmax shares out a row
    softmax: str
    ranked: str
    signs_zeros: bool  # 0 ranks above -0
    epsilon: float | None
    scale: float


@triton.jit
def _halved(x: tl.tensor) -> tl.tensor:
    """The sum of each row, by adding its second half to its first until one column is left."""
    for _ in tl.static_range(6):  # a wave has at most 64 lanes
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), 1)
    return x


@triton.jit
def _probabilities(logits: tl.tensor, S: tl.constexpr) -> tl.tensor:
    TURNS: tl.constexpr = S.columns // S.lanes
    powers = libdevice.exp(logits - tl.max(logits, 1)[:, None])
    by_lane, turns = tl.reshape(powers, (S.rows, TURNS, S.lanes)), tl.arange(0, TURNS)
    total = tl.zeros((S.rows, S.lanes), tl.float32)
    for turn in tl.static_range(TURNS):
        total += tl.sum(tl.where(turns[None, :, None] == turn, by_lane, 0.0), 1)
    found = tl.div_rn(powers, tl.broadcast_to(_halved(total), powers.shape))
    if S.ranked == "bf16":
        found = found.to(tl.bfloat16).to(tl.float32)
    elif S.ranked == "fp16":
        found = found.to(tl.float16).to(tl.float32)
    return found


@triton.jit
def _flipped(bits: tl.tensor) -> tl.tensor:
    """Between a float's bits and an integer that ranks as it does, either way."""
    return bits ^ ((bits >> 31) & _MAGNITUDE)


@triton.jit
def _top(scores: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The k highest and their ids, `[rows, slots]`. A key is a score, then its id's complement."""
    column, slot = tl.arange(0, S.columns)[None, :], tl.arange(0, S.slots)[None, :]
    bits = scores.to(tl.int32, bitcast=True)
    is_nan = (bits & _MAGNITUDE) > 0x7F800000
    if not S.signs_zeros:
        bits = tl.where((bits & _MAGNITUDE) == 0, 0, bits)
    keys = (tl.where(is_nan, _MAGNITUDE, _flipped(bits)).to(tl.int64) << 32) | (0xFFFF - column)
    out_of_the_race = tl.full((1, 1), -_MAGNITUDE, tl.int64) << 32
    keys = tl.where(column < S.experts, keys, out_of_the_race)
    chosen = tl.zeros((S.rows, S.slots), tl.int64)
    for turn in range(S.k):
        best = tl.max(keys, 1)[:, None]
        chosen = tl.where(slot == turn, best, chosen)
        keys = tl.where(keys == best, out_of_the_race, keys)
    highest = _flipped((chosen >> 32).to(tl.int32)).to(tl.float32, bitcast=True)
    return highest, 0xFFFF - (chosen & 0xFFFF)


@triton.jit(do_not_specialize=["tokens"])
def rocmfx_router(
    Scores: tl.tensor, Ids: tl.tensor, Shares: tl.tensor, tokens: int, stride: int,
    S: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * S.rows + tl.arange(0, S.rows)[:, None]
    column, slot = tl.arange(0, S.columns)[None, :], tl.arange(0, S.slots)[None, :]
    overlap.begin(OVERLAP)
    is_real = (token < tokens) & (column < S.experts)
    scores = tl.load(Scores + token * stride + column, is_real, float("-inf")).to(tl.float32)
    if S.softmax == "first":
        scores = _probabilities(scores, S)
    shares, ids = _top(scores, S)
    if S.softmax == "last":
        shares = tl.where(slot < S.k, shares, float("-inf"))
        shares = tl.exp(shares - tl.max(shares, 1)[:, None])
        shares /= tl.sum(shares, 1)[:, None]
    if S.epsilon is not None:
        shares /= tl.sum(tl.where(slot < S.k, shares, 0.0), 1)[:, None] + S.epsilon
    place, is_kept = token * S.k + slot, (token < tokens) & (slot < S.k)
    tl.store(Ids + place, ids, is_kept)
    tl.store(Shares + place, (shares * S.scale).to(Shares.dtype.element_ty), is_kept)
