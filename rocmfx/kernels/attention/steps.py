"""The steps of flash attention that do not depend on layouts, shared by Triton and Gluon kernels.

A `view` is a pointer followed by its strides, and `F` is a `Form`. Scores and their running
maximum are in natural units: the lowest finite value, which masks hold, would overflow if it
were scaled to base 2 before the maximum is taken off.
"""

import numpy as np
import triton
import triton.language as tl

from rocmfx._triton.interpreter.triton_builtins import ASSEMBLY
from rocmfx.problems.attention import MaskOp

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-3.4028234663852886e38)
"""The first running maximum. Unlike minus infinity, it can be taken off a hidden score."""

_HUGE = tl.constexpr(2.0**24)
_ADD, _KEEP = tl.constexpr(int(MaskOp.ADD)), tl.constexpr(int(MaskOp.KEEP))
_TANH = tl.constexpr("tanh.approx.f32 $0, $1;")
ASSEMBLY[_TANH.value] = np.tanh


@triton.jit
def locate(job: tl.tensor, sizes: tl.tuple, F: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The batch, first query head and block of rows of a job.

    Jobs go through a few heads at a time, whose K and V stay in the cache. Neighbours differ in
    head, so that chiplets, which take jobs in turn, keep to their own heads: a run of them, which
    may share K and V. The last rows come first, since under a causal mask they take longest.
    """
    batches, heads, _, n_queries, _, together = sizes
    tiles = heads // F.pack
    blocks = (n_queries * F.pack + F.rows - 1) // F.rows
    first = job // (together * blocks) * together
    count = tl.minimum(together, batches * tiles - first)
    rank = job - first * blocks
    turn = rank % count
    if F.chiplets > 1:
        runs = tl.minimum(count & -count, F.chiplets)
        turn = turn % runs * (count // runs) + turn // runs
    flat = first + turn
    return flat // tiles, flat % tiles * F.pack, blocks - 1 - rank // count


@triton.jit
def unpack(
    row: tl.tensor, head: tl.tensor, n_queries: int, F: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The head and query of each row. Rows past the end repeat the last, so loads need no mask."""
    row = tl.minimum(row, n_queries * F.pack - 1)
    if F.pack > 1:
        head, row = head + row % F.pack, row // F.pack
    return head, row


@triton.jit
def aligned(view: tl.tuple, F: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Triton notices only multiples of 16, and would load heads of 40 or 72 element by element."""
    pointer, batch, head, row, column = view
    A: tl.constexpr = F.align
    return pointer, batch // A * A, head // A * A, row // A * A, column


@triton.jit
def origin(view: tl.tuple, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    return view[0] + (batch.to(tl.int64) * view[1] + head.to(tl.int64) * view[2])


@triton.jit
def address(
    view: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    F: tl.constexpr,
) -> tl.tensor:
    if F.wide:
        row, column = row.to(tl.int64), column.to(tl.int64)
    return origin(view, batch, head) + (row * view[3] + column * view[4])


@triton.jit
def page_of(table: tl.tuple, batch: tl.tensor, key: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Negative numbers count from the end, as in indexing. None leads outside the cache."""
    pointer, batch_stride, stride, n_pages = table
    page = tl.load(pointer + batch * batch_stride + key // F.page * stride).to(tl.int32)
    return tl.minimum(tl.maximum(tl.where(page < 0, page + n_pages, page), 0), n_pages - 1)


@triton.jit
def route_of(summary: tl.tuple, batch: tl.tensor, head: tl.tensor, block: tl.tensor) -> tl.tensor:
    """A block's row of the summary; with no summary, a number that is not used."""
    return origin(summary, batch, head) + block * summary[3] if len(summary) > 0 else block


@triton.jit
def itinerary(
    summary: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    block: tl.tensor,
    sizes: tl.tuple,
    F: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The tiles of keys to visit: steps `first` to `last`, of which those from `plain` are edited.

    `tile_at(route, step)` is the tile at each step.
    """
    n_queries, n_keys = sizes[3], sizes[4]
    route, first = route_of(summary, batch, head, block), block * 0
    if len(summary) > 0:
        plain, last = tl.load(route), tl.load(route + 1)
    else:
        plain, last = first + n_keys // F.keys, first + (n_keys + F.keys - 1) // F.keys
        if F.causal:
            top = block * F.rows // F.pack
            bottom = tl.minimum(((block + 1) * F.rows - 1) // F.pack, n_queries - 1)
            plain = tl.minimum(plain, (top + 1) // F.keys)
            last = tl.minimum(last, bottom // F.keys + 1)
        if len(F.edits) > 0:
            plain = first
    if F.split:
        share = (last + tl.num_programs(1) - 1) // tl.num_programs(1)
        first = tl.minimum(tl.program_id(1) * share, last)
        last = tl.minimum(first + share, last)
        plain = tl.minimum(tl.maximum(plain, first), last)
    return route, first, plain, last


@triton.jit
def tile_at(route: tl.tensor, step: tl.tensor) -> tl.tensor:
    if route.dtype.is_ptr():
        step = tl.load(route + 2 + step)
    return step


@triton.jit
def scaled(
    products: tl.tensor, scale: tl.tensor, softcap: float, F: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Scores as a tile and a positive number, whose product can be fused with what follows."""
    if F.capped:
        if F.native_tanh:
            x = products * (scale / softcap)
            products = tl.inline_asm_elementwise(_TANH, "=f,f", [x], tl.float32, True, 1)
        else:
            # On AMD a division takes ten instructions, and a reciprocal square root one.
            root = tl.rsqrt(tl.exp2(products * (2 * LOG2_E * scale / softcap)) + 1)
            products = 1 - 2 * root * root
        unit = softcap
    elif F.flipped:
        products, unit = products * scale, 1.0
    else:
        unit = scale
    return products, unit


@triton.jit
def read_terms(
    terms: tl.tuple, place: tl.tuple, key: tl.tensor, n_keys: int, F: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A tile of every mask and bias, where `place` is its batch, head and query."""
    batch, head, query = place
    tiles = ()
    for i in tl.static_range(len(F.edits)):
        pointers = address(terms[i], batch, head, query if F.by_row[i] else batch * 0, key, F)
        tile = tl.load(pointers, key < n_keys) if F.ragged else tl.load(pointers)
        tiles += (tile,)  # type: ignore[assignment]
    return tiles


@triton.jit
def edited(
    scores: tl.tensor,
    tiles: tl.tuple,
    query: tl.tensor,
    key: tl.tensor,
    n_keys: int,
    F: tl.constexpr,
) -> tl.tensor:
    for i in tl.static_range(len(F.edits)):
        if F.edits[i] == _ADD:
            scores += tiles[i].to(tl.float32) * F.numbers[i]
        elif F.edits[i] == _KEEP:
            scores = tl.where(tiles[i], scores, F.numbers[i])
        else:
            scores = tl.where(tiles[i], F.numbers[i], scores)
    if F.causal:
        scores = tl.where(key <= query, scores, float("-inf"))
    if F.ragged:
        scores = tl.where(key < n_keys, scores, float("-inf"))
    return scores


@triton.jit
def plain_weights(products: tl.tensor, unit: float, peak: tl.tensor) -> tuple[tl.tensor, ...]:
    """The unnormalised weights of a tile that nothing edits, and the new running maximum."""
    top = tl.max(products, 1)
    own = top * unit
    peak = tl.maximum(peak, own)
    # One fused multiply-add scales a product and takes the maximum off. From _HUGE on, rounding
    # that maximum could overflow the exponential, so the row gets a slope that rounds nothing.
    # Scores there are 2 or more apart, and the softmax only picks the largest.
    bits = tl.cast(2 * unit, tl.float32).to(tl.uint32, bitcast=True) & 0x7F800000
    power_of_two, is_huge = bits.to(tl.float32, bitcast=True), tl.abs(own) > _HUGE
    slope = tl.where(is_huge, power_of_two, unit * LOG2_E)
    exact = tl.where(own < peak, float("inf"), top * power_of_two)
    shift = tl.where(is_huge, exact, peak * LOG2_E)
    return tl.exp2(products * slope[:, None] - shift[:, None]), peak


@triton.jit
def edited_weights(scores: tl.tensor, peak: tl.tensor) -> tuple[tl.tensor, ...]:
    peak = tl.maximum(peak, tl.max(scores, 1))
    return tl.exp2((scores - peak[:, None]) * LOG2_E), peak


@triton.jit
def narrowed(weights: tl.tensor, DTYPE: tl.constexpr, F: tl.constexpr) -> tl.tensor:
    """Rounded to the nearest, for the second product.

    With no instruction for bf16, Triton spends five on each. Two do where ties may round up and a
    NaN may be lost: it is in the row's sum already.
    """
    if tl.bfloat16 == DTYPE and not F.native_bf16:
        bits = (weights.to(tl.uint32, bitcast=True) + 0x8000) >> 16
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return weights.to(DTYPE)


@triton.jit
def decay(old_peak: tl.tensor, peak: tl.tensor) -> tl.tensor:
    return tl.exp2((old_peak - peak) * LOG2_E)


@triton.jit
def normalised(acc: tl.tensor, total: tl.tensor, ZERO_EMPTY_ROWS: tl.constexpr) -> tl.tensor:
    if ZERO_EMPTY_ROWS:
        total = tl.where(total == 0, 1.0, total)
    return acc * (1 / total)


@triton.jit
def store(
    out: tl.tuple,
    state: tl.tuple,
    place: tl.tuple,
    column: tl.tensor,
    live: tl.tensor,
    F: tl.constexpr,
) -> None:
    """Write the result or, for `merge` to finish, this workgroup's share of it."""
    acc, peak, total = state
    batch, head, query = place
    inside = live if F.size_v == F.width_v else live & (column < F.size_v)
    if F.split:
        slot = tl.program_id(1) * (F.width_v + 4)
        tl.store(address(out, batch, head, query, slot + column, F), acc, inside)
        statistics = address(out, batch, head, query, slot + F.width_v, F)
        tl.store(statistics, peak[:, None], live)
        tl.store(statistics + 1, total[:, None], live)
    else:
        acc = normalised(acc, total[:, None], F.zero_empty_rows)
        pointers = address(out, batch, head, query, column, F)
        tl.store(pointers, acc.to(out[0].dtype.element_ty), inside)
