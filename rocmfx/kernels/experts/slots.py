"""The kernels around the products: sorting slots by expert, and adding up each token's slots.

Neither uses atomics or tells the host anything, so equal inputs give equal bits, and a CUDA graph
can replay them.
"""

import torch
from torch import Tensor

from rocmfx import _triton
from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels import overlap
from rocmfx.targets import Target

_COLUMNS = 2048


@triton.jit
def expert_of(ids: tl.tensor, EXPERTS: tl.constexpr, WRAPS: tl.constexpr) -> tl.tensor:
    """As int32, with EXPERTS for an id that is no expert's."""
    if WRAPS:
        ids = tl.where(ids < 0, ids + EXPERTS, ids)
    return tl.where((ids < 0) | (ids > EXPERTS), EXPERTS, ids).to(tl.int32)


@triton.jit(do_not_specialize=["slots"])
def rocmfx_sort_slots(
    Ids: tl.tensor, Order: tl.tensor, Ends: tl.tensor, slots: int,
    EXPERTS: tl.constexpr, WRAPS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A workgroup for each expert counts the slots before its own, and then lists its own.

    One more lists the slots that have no expert.
    """
    expert, lane = tl.program_id(0), tl.arange(0, BLOCK)
    overlap.begin(OVERLAP)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, slots, BLOCK):
        ids = tl.load(Ids + start + lane, start + lane < slots, EXPERTS)
        earlier += (expert_of(ids, EXPERTS, WRAPS) < expert).to(tl.int32)
    end = tl.sum(earlier, 0)
    for start in range(0, slots, BLOCK):
        ids = tl.load(Ids + start + lane, start + lane < slots, EXPERTS)
        is_ours = (expert_of(ids, EXPERTS, WRAPS) == expert) & (start + lane < slots)
        ones = is_ours.to(tl.int32)
        tl.store(Order + (end - 1 + tl.cumsum(ones, 0)), start + lane, is_ours)
        end += tl.sum(ones, 0)
    tl.store(Ends + expert, end)


def sort(ids: Tensor, experts: int, wraps: bool, target: Target) -> tuple[Tensor, Tensor]:
    """The slots in the order of their experts, and where in that order each expert's end."""
    slots = ids.numel()
    order, ends = (ids.new_empty(n, dtype=torch.int32) for n in (slots, experts + 1))
    is_long = slots > 1024
    _triton.launch(
        rocmfx_sort_slots,
        (experts + 1,),
        ids,
        order,
        ends,
        slots,
        EXPERTS=experts,
        WRAPS=wraps,
        BLOCK=2048 if is_long else 256,
        num_warps=8 if is_long else 4,
        **overlap.options(target),
    )
    return order, ends


@triton.jit
def rocmfx_add_slots(
    Rows: tl.tensor, Ids: tl.tensor, Shares: tl.tensor, Out: tl.tensor,
    WIDTH: tl.constexpr, K: tl.constexpr, EXPERTS: tl.constexpr, WRAPS: tl.constexpr,
    BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """The rows of slots that have no expert were never written, and are not read."""
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    column = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    overlap.begin(OVERLAP)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(K):
        slot = token * K + choice
        is_live = expert_of(tl.load(Ids + slot), EXPERTS, WRAPS) < EXPERTS
        row = tl.load(Rows + slot * WIDTH + column, is_live & (column < WIDTH), 0.0).to(tl.float32)
        if Shares is not None:
            row *= tl.where(is_live, tl.load(Shares + slot).to(tl.float32), 0.0)
        total += row
    tl.store(Out + token * WIDTH + column, total, column < WIDTH)


def add_up(
    rows: Tensor,
    out: Tensor,
    *,
    ids: Tensor,
    shares: Tensor | None,
    experts: int,
    wraps: bool,
    target: Target,
) -> None:
    """Fill `out` with the sum of each token's `rows`, times their `shares`, in the slots' order."""
    tokens, width = out.shape
    _triton.launch(
        rocmfx_add_slots,
        (tokens * -(-width // _COLUMNS),),
        rows,
        ids,
        shares,
        out,
        WIDTH=width,
        K=ids.shape[1],
        EXPERTS=experts,
        WRAPS=wraps,
        BLOCK=_COLUMNS,
        num_warps=_COLUMNS // (8 * target.lanes),
        **overlap.options(target),
    )
