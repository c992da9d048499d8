"""Copying each slot's token into sorted order, as the gradients of a bank read it many times."""

from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels import overlap


@triton.jit
def rocmfx_sort_rows(
    Out: tl.tensor, Tokens: tl.tensor, Shares: tl.tensor, Order: tl.tensor, Ends: tl.tensor,
    stride: int, EXPERTS: tl.constexpr, K: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Times the slot's share, unless `Shares` is None. Slots with no expert are skipped."""
    position = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    overlap.begin(OVERLAP)
    is_live = position < tl.load(Ends + EXPERTS - 1)
    slot, is_inside = tl.load(Order + position, is_live, 0), is_live & (column < WIDTH)
    rows = tl.load(Tokens + (slot // K).to(tl.int64) * stride + column, is_inside)
    if Shares is not None:
        rows = rows.to(tl.float32) * tl.load(Shares + slot).to(tl.float32)
    tl.store(Out + position.to(tl.int64) * WIDTH + column, rows, is_inside)
