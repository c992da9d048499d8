"""Several weights in one launch, each read where it lies.

Each weight has its own run of tiles. Under a gate, a tile's first half is of the first weight and
its second half has the same outputs of the second, so the main loop is that of a single weight.
"""

from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels.linear_4bit import tiles


@triton.constexpr_function
def _columns(widths: tuple[int, ...], count: int, step: int) -> int:
    """How many the tiles of the first `count` weights span."""
    return sum(-(-int(widths[index]) // step) * step for index in range(count))


@triton.jit
def place(
    WIDTHS: tl.constexpr,
    GATED: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    CHIPLETS: tl.constexpr,
) -> tl.tuple:
    """This workgroup's first row, its first output, and the index and width of its weight."""
    COUNT: tl.constexpr = 1 if GATED else len(WIDTHS)
    STEP: tl.constexpr = BN // 2 if GATED else BN
    first_row, column = tiles.corner(_columns(WIDTHS, COUNT, STEP), BM, STEP, CHIPLETS)
    first, which, width = column, tl.cast(0, tl.int32), tl.cast(WIDTHS[0], tl.int32)
    for index in tl.static_range(1, COUNT):
        is_later = column >= _columns(WIDTHS, index, STEP)
        first = tl.where(is_later, column - _columns(WIDTHS, index, STEP), first)
        which, width = tl.where(is_later, index, which), tl.where(is_later, WIDTHS[index], width)
    return first_row, first, which, width


@triton.constexpr_function
def _workgroups(counts: tuple[int, ...], count: int) -> int:
    return sum(int(counts[index]) for index in range(count))


@triton.jit
def share(WIDTHS: tl.constexpr, COUNTS: tl.constexpr, BM: tl.constexpr) -> tl.tuple:
    """`place`, where COUNTS workgroups share each weight evenly. It ends with this one's end."""
    ACROSS: tl.constexpr = _workgroups(COUNTS, len(COUNTS))
    number = tl.program_id(0) % ACROSS
    which, first, end = tl.cast(0, tl.int32), tl.cast(0, tl.int32), tl.cast(0, tl.int32)
    for index in tl.static_range(len(COUNTS)):
        own = number - _workgroups(COUNTS, index)
        least, more = WIDTHS[index] // COUNTS[index], WIDTHS[index] % COUNTS[index]
        which = tl.where(own >= 0, index, which)
        first = tl.where(own >= 0, own * least + tl.minimum(own, more), first)
        end = tl.where(own >= 0, (own + 1) * least + tl.minimum(own + 1, more), end)
    return (tl.program_id(0) // ACROSS).to(tl.int64) * BM, first, which, end


@triton.jit
def outputs(line: tl.tensor, spot: tl.tuple, BN: tl.constexpr, GATED: tl.constexpr) -> tl.tuple:
    """The output that each of these lines of a tile stands for, and the index of its weight.

    `spot` is what `place` gave. Lines past the end repeat the last, which keeps masks out of loops.
    """
    _, first, which, width = spot
    if GATED:
        line, which = line % (BN // 2), line // (BN // 2)
    return tl.minimum(first + line, width - 1), which


@triton.jit
def chosen(
    pointers: tl.tuple, which: tl.tensor, FIRST: tl.constexpr = 0, STEP: tl.constexpr = 1
) -> tl.tensor:
    """`pointers[FIRST + which * STEP]`. They are all on 16-byte boundaries."""
    pointer = pointers[FIRST]
    for index in tl.static_range(1, len(pointers) // STEP):
        pointer = tl.where(which == index, pointers[FIRST + index * STEP], pointer)
    if len(which.shape) == 2:  # the compiler forgets that, if the choice is by line
        pointer = tl.multiple_of(pointer, [16, 16])
    elif len(which.shape) == 4:
        pointer = tl.multiple_of(pointer, [16, 16, 16, 16])
    return pointer


@triton.jit
def chosen_nested(nested: tl.tuple, which: tl.tensor) -> tl.tuple:
    """One weight's share of `Call.nested`."""
    if len(nested):
        return chosen(nested, which, 0, 3), chosen(nested, which, 1, 3), chosen(nested, which, 2, 3)
    else:
        return nested
