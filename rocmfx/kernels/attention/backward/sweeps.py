"""The steps of the backward that do not depend on layouts, shared by Triton and Gluon kernels.

A *sweep* holds one block of rows, its *own*, and goes through the tiles of the *other* side. The
sweep by query holds Q and `upstream`, meets K and V, and gives Q's gradient. The sweep by key is
its mirror image, with transposed scores, and gives those of K and V. It meets each head of its
group in turn. No two workgroups add to one sum, so results repeat bit for bit.

`S` is a `Specialisation`, and `W` a `Sweep`.
"""

from typing import NamedTuple

from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels.attention import steps
from rocmfx.kernels.attention.backward import notes
from rocmfx.problems.attention import MaskOp

_ADD, _KEEP = tl.constexpr(int(MaskOp.ADD)), tl.constexpr(int(MaskOp.KEEP))


class Sweep(NamedTuple):
    """The constants that a sweep is compiled for, besides its `Specialisation`."""

    by_key: bool
    own: int  # rows that a workgroup holds
    other: int  # rows in one step
    depth: int  # as in `tiles.Sweeping`
    group: int  # heads that it meets
    ragged: bool  # the other side's last tile is not whole
    of_scores: bool  # it gives the gradient that comes through the scores: Q's or K's
    of_values: bool  # it gives V's
    absorbs: bool  # a term may put a row so far from zero that it needs its log-sum-exp in parts
    edits: bool  # some tiles are edited ones


@triton.jit
def locate(
    job: tl.tensor, sizes: tl.tuple, S: tl.constexpr, W: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A job's batch, head and block of rows. Those that a causal mask makes longest come first."""
    batches, heads, group, _, n_keys, together = sizes
    if W.by_key:
        tiles = (n_keys + S.keys - 1) // S.keys
        mirrored = batches, heads // group, 1, tiles * S.rows, n_keys, together
        batch, head, block = steps.locate(job, mirrored, S)
        block = tiles - 1 - block
    else:
        batch, head, block = steps.locate(job, sizes, S)
    return batch, head, block


@triton.jit
def span(
    summary: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    block: tl.tensor,
    sizes: tl.tuple,
    S: tl.constexpr,
    W: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A job's `(route, plain, last)`. Steps before `plain` are plain, and there is at least one."""
    if W.by_key and len(summary) == 0:
        route, blocks = block, block * 0 + (sizes[3] + S.rows - 1) // S.rows
        plain, last = blocks, blocks
        if S.causal:  # from the last queries back to the diagonal
            plain = tl.maximum(blocks - ((block + 1) * S.keys + S.rows - 2) // S.rows, 0)
            last = tl.maximum(blocks - block * S.keys // S.rows, 1)
        if len(S.edits) > 0:
            plain = block * 0
    else:
        route, _, plain, last = steps.key_range(summary, batch, head, block, sizes, S)
    return route, plain * W.group, last * W.group


@triton.jit
def start_at(route: tl.tensor, step: tl.tensor, sizes: tl.tuple, W: tl.constexpr) -> tl.tensor:
    """The other side's first row at this step."""
    tile = steps.tile_at(route, step // W.group)
    if W.by_key and not route.dtype.is_ptr():
        tile = (sizes[3] - 1) // W.other - tile
    return tile * W.other


@triton.jit
def head_at(head: tl.tensor, step: tl.tensor, sizes: tl.tuple, W: tl.constexpr) -> tl.tensor:
    """The other side's head at this step."""
    return head * W.group + step % W.group if W.by_key else head // sizes[2]


@triton.jit
def load(
    rows: tl.tuple,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    RAGGED: tl.constexpr,
    S: tl.constexpr,
    first: tl.tensor = 0,
) -> tl.tensor:
    """WIDTH columns from `first` on, with zeros past the edges. For Triton's kernels.

    `rows` is a view, a batch, a head, the rows' numbers, and the count of all the head's rows.
    """
    view, batch, head, row, count = rows
    column = first + tl.arange(0, WIDTH)[None, :]
    pointers = steps.address(steps.aligned(view, S), batch, head, row[:, None], column, S)
    if RAGGED and SIZE % WIDTH != 0:
        tile = tl.load(pointers, (row[:, None] < count) & (column < SIZE), 0.0)
    elif RAGGED:
        tile = tl.load(pointers, row[:, None] < count, 0.0)
    elif SIZE % WIDTH != 0:
        tile = tl.load(pointers, column < SIZE, 0.0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def product(
    left: tl.tuple, right: tl.tuple, SIZE: tl.constexpr, DEPTH: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """The rows of `left` times those of `right`, DEPTH columns at a time, to save registers."""
    sums = tl.zeros((left[3].shape[0], right[3].shape[0]), tl.float32)
    for first in tl.range(0, SIZE, DEPTH, num_stages=1):
        lefts = load(left, SIZE, DEPTH, True, S, first)
        sums = tl.dot(lefts, load(right, SIZE, DEPTH, True, S, first).T, sums)
    return sums


@triton.jit
def note(
    noted: tl.tuple, batch: tl.tensor, head: tl.tensor, KIND: tl.constexpr, row: tl.tensor
) -> tl.tensor:
    return tl.load(steps.origin(noted, batch, head) + (KIND * noted[3] + row))


@triton.jit
def log_sums(
    noted: tl.tuple, batch: tl.tensor, head: tl.tensor, row: tl.tensor, IN_PARTS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """What `weights` takes off the scores of these rows."""
    if IN_PARTS:
        peak = note(noted, batch, head, notes.PEAK, row)
        return peak, note(noted, batch, head, notes.LOG_TOTAL, row)
    else:
        return (note(noted, batch, head, notes.SHIFT, row),)


@triton.jit
def weights(products: tl.tensor, unit: float, log_sum: tl.tuple) -> tl.tensor:
    """The softmax of the scores `products * unit`."""
    if len(log_sum) == 2:
        return tl.exp2((products * unit - log_sum[0]) * steps.LOG2_E - log_sum[1])
    else:
        return tl.exp2(products * (unit * steps.LOG2_E) - log_sum[0])


@triton.jit
def before_terms(
    gradient: tl.tensor, read: tl.tuple, FIRST: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """The scores' gradient, taken back through the terms from FIRST on. A fill passes none."""
    for i in tl.static_range(FIRST, len(read)):
        if S.edits[i] != _ADD and S.numbers[i] != float("-inf"):  # else the weight is zero
            if S.edits[i] == _KEEP:
                gradient = tl.where(read[i], gradient, 0.0)
            else:
                gradient = tl.where(read[i], 0.0, gradient)
    return gradient


@triton.jit
def slopes(weights: tl.tensor, capped: tl.tensor, read: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """The weights, times the derivative of each score by its scaled product."""
    if S.capped:
        weights *= 1 - capped * capped
    return before_terms(weights, read, 0, S)
