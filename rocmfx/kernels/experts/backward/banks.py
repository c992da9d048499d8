"""The gradients of a bank: sums over each expert's rows, which come sorted.

One workgroup has all of an expert's rows for its part of the result. So the sums are in fp32 and
in a fixed order, and are rounded once. An expert with no rows gets zeros.
"""

from typing import NamedTuple

from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels import overlap

WIDEST_ROW = 2**23  # a stride with which offsets inside a tile fit 32 bits
_BAND = tl.constexpr(8)  # rows of tiles that go through the right operand together


class Specialisation(NamedTuple):
    """The constants that the kernel for weights is compiled for."""

    height: int  # of an expert's gradient
    width: int
    rows: int  # of a tile
    columns: int
    step: int  # slots
    span: int


@triton.jit
def _stretch(Ends: tl.tensor, expert: tl.tensor, slots: int) -> tuple[tl.tensor, tl.tensor]:
    """Where the expert's rows start and end. Offsets may be the model's own, and out of range."""
    start, end = tl.load(Ends + expert - 1, expert > 0, 0), tl.load(Ends + expert)
    start = tl.minimum(tl.maximum(start, 0), slots).to(tl.int32)
    return start, tl.minimum(tl.maximum(end, 0), slots).to(tl.int32)


@triton.jit
def _rows(
    matrix: tl.tuple, start: tl.tensor, end: tl.tensor, first: tl.tensor,
    STEP: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile from the row `start` and the column `first`, with zeros past `end` and past WIDTH."""
    row, column = tl.arange(0, STEP)[:, None], first + tl.arange(0, COLUMNS)[None, :]
    is_inside = row < end - start
    pointers = matrix[0] + start.to(tl.int64) * matrix[1] + (row * matrix[1] + column)
    if WIDTH % COLUMNS != 0:
        is_inside &= column < WIDTH
    return tl.load(pointers, is_inside, 0.0)


@triton.jit(do_not_specialize=["slots"])
def rocmfx_weight_gradient(
    Out: tl.tensor, left: tl.tuple, right: tl.tuple, Ends: tl.tensor, slots: int,
    S: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """`Out[e] = left[rows of e].T @ right[rows of e]`. Each is a pointer and its rows' stride."""
    DOWN: tl.constexpr = (S.height + S.rows - 1) // S.rows
    TILES: tl.constexpr = (S.width + S.columns - 1) // S.columns
    ACROSS: tl.constexpr = (TILES + S.span - 1) // S.span
    expert, job = tl.program_id(0) // (DOWN * ACROSS), tl.program_id(0) % (DOWN * ACROSS)
    top = job // (_BAND * ACROSS) * _BAND
    band, job = tl.minimum(DOWN - top, _BAND), job - top * ACROSS
    first_row, first_tile = (top + job % band) * S.rows, job // band * S.span
    overlap.begin(OVERLAP)
    first, end = _stretch(Ends, expert, slots)
    row = first_row + tl.arange(0, S.rows)[:, None]
    rows = Out + (expert.to(tl.int64) * S.height + row) * S.width
    # Flattening needs a turn of the inner loop for each tile. With no rows, it adds zeros.
    turns = tl.maximum((end - first + S.step - 1) // S.step, 1)
    tl.assume(turns > 0)
    count = 1 if S.span == 1 else tl.minimum(TILES - first_tile, S.span)
    for tile in tl.range(0, count, flatten=S.span > 1):
        first_column = (first_tile + tile) * S.columns
        total = tl.zeros((S.rows, S.columns), tl.float32)
        for turn in range(turns):
            start = first + turn * S.step
            a = _rows(left, start, end, first_row, S.step, S.rows, S.height)
            b = _rows(right, start, end, first_column, S.step, S.columns, S.width)
            total = tl.dot(tl.trans(a), b, total)
        column = first_column + tl.arange(0, S.columns)[None, :]
        is_inside = (row < S.height) & (column < S.width)
        tl.store(rows + column, total.to(Out.dtype.element_ty), is_inside)


@triton.jit(do_not_specialize=["slots"])
def rocmfx_bias_gradient(
    Out: tl.tensor, matrix: tl.tuple, Ends: tl.tensor, slots: int,
    WIDTH: tl.constexpr, STEP: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """`Out[e] = matrix[rows of e].sum(0)`."""
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    expert, first_column = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * COLUMNS
    overlap.begin(OVERLAP)
    first, end = _stretch(Ends, expert, slots)
    total = tl.zeros((STEP, COLUMNS), tl.float32)
    for start in range(first, end, STEP):
        total += _rows(matrix, start, end, first_column, STEP, COLUMNS, WIDTH).to(tl.float32)
    column = first_column + tl.arange(0, COLUMNS)
    tl.store(Out + expert.to(tl.int64) * WIDTH + column, tl.sum(total, 0), column < WIDTH)
