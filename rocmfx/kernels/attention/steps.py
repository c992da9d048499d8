"""The steps of flash attention that do not depend on layouts, shared by Triton and Gluon kernels.

A `view` is a pointer followed by its strides, and `S` is a `Specialisation`. A *term* is a mask or
a bias. A tile of scores is *edited* if a term, causality or the end of the keys changes it, and
*plain* otherwise.

Scores and their running maximum are not scaled to base 2 until the maximum has been taken off:
the lowest finite value, which masks hold, would overflow.
"""

import numpy as np

from rocmfx._triton.interpreter import ASSEMBLY
from rocmfx._triton.triton_language import tl, triton
from rocmfx.problems.attention import MaskOp

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-3.4028234663852886e38)
"""The first running maximum. Unlike minus infinity, it can be taken off a hidden score."""

_HUGE = tl.constexpr(2.0**24)
_ADD, _KEEP = tl.constexpr(int(MaskOp.ADD)), tl.constexpr(int(MaskOp.KEEP))
_TANH = tl.constexpr("tanh.approx.f32 $0, $1;")
ASSEMBLY[_TANH.value] = np.tanh


@triton.jit
def locate(job: tl.tensor, sizes: tl.tuple, S: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The batch, first query head and block of rows of a job.

    Jobs go through a few heads at a time, whose K and V stay in the cache. Neighbours differ in
    head, so that chiplets, which take jobs in turn, keep to their own heads: a run of them, which
    may share K and V. The last rows come first, since under a causal mask they take longest.
    """
    batches, heads, _, n_queries, _, together = sizes
    tiles = heads // S.heads_per_tile
    blocks = (n_queries * S.heads_per_tile + S.rows - 1) // S.rows
    first = job // (together * blocks) * together
    count = tl.minimum(together, batches * tiles - first)
    rank = job - first * blocks
    turn = rank % count
    if S.chiplets > 1:
        # `runs` has to divide `count`, or two jobs would get one head.
        EVEN: tl.constexpr = S.chiplets & -S.chiplets
        ODD: tl.constexpr = S.chiplets // EVEN
        runs = tl.minimum(count & -count, EVEN)
        if ODD > 1:
            runs *= tl.where(count % ODD == 0, ODD, 1)
        turn = turn % runs * (count // runs) + turn // runs
    flat = first + turn
    return flat // tiles, flat % tiles * S.heads_per_tile, blocks - 1 - rank // count


@triton.jit
def head_and_query(
    row: tl.tensor, head: tl.tensor, n_queries: int, S: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The head and query of each row. Rows past the end repeat the last, so loads need no mask."""
    row = tl.minimum(row, n_queries * S.heads_per_tile - 1)
    if S.heads_per_tile > 1:
        head, row = head + row % S.heads_per_tile, row // S.heads_per_tile
    return head, row


@triton.jit
def aligned(view: tl.tuple, S: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The same view, with strides that the compiler can see are multiples of `S.align`.

    By itself Triton notices only multiples of 16, and would load heads of 40 or 72 one by one.
    """
    pointer, batch, head, row, column = view
    A: tl.constexpr = S.align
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
    S: tl.constexpr,
) -> tl.tensor:
    if S.wide:
        row, column = row.to(tl.int64), column.to(tl.int64)
    return origin(view, batch, head) + (row * view[3] + column * view[4])


@triton.jit
def page_of(table: tl.tuple, batch: tl.tensor, key: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The page that holds each key, clamped to the cache. Negative numbers count from its end."""
    pointer, batch_stride, stride, n_pages = table
    page = tl.load(pointer + batch * batch_stride + key // S.page * stride).to(tl.int32)
    return tl.minimum(tl.maximum(tl.where(page < 0, page + n_pages, page), 0), n_pages - 1)


@triton.jit
def route_of(summary: tl.tuple, batch: tl.tensor, head: tl.tensor, block: tl.tensor) -> tl.tensor:
    """A pointer to a block's row of the masks' summary. With no summary, an unused number."""
    return origin(summary, batch, head) + block * summary[3] if len(summary) > 0 else block


@triton.jit
def key_range(
    summary: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    block: tl.tensor,
    sizes: tl.tuple,
    S: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Which tiles of keys this workgroup visits, as `(route, first, plain, last)`.

    Steps from `first` to `plain` visit plain tiles, and those from `plain` to `last` edited ones.
    `tile_at(route, step)` is the tile at each step.
    """
    n_queries, n_keys = sizes[3], sizes[4]
    route, first = route_of(summary, batch, head, block), block * 0
    if len(summary) > 0:
        plain, last = tl.load(route), tl.load(route + 1)
    else:
        plain, last = first + n_keys // S.keys, first + (n_keys + S.keys - 1) // S.keys
        if S.causal:
            top = block * S.rows // S.heads_per_tile
            bottom = tl.minimum(((block + 1) * S.rows - 1) // S.heads_per_tile, n_queries - 1)
            plain = tl.minimum(plain, (top + 1) // S.keys)
            last = tl.minimum(last, bottom // S.keys + 1)
        if len(S.edits) > 0:
            plain = first
    if S.split:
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
    products: tl.tensor, scale: tl.tensor, softcap: float, S: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Scale and cap the products. The scores are the returned tile times the returned number.

    That number is positive, and the caller fuses the multiplication with what follows.
    """
    if S.capped:
        if S.native_tanh:
            x = products * (scale / softcap)
            products = tl.inline_asm_elementwise(_TANH, "=f,f", [x], tl.float32, True, 1)
        else:
            # On AMD a division takes ten instructions, and a reciprocal square root one.
            root = tl.rsqrt(tl.exp2(products * (2 * LOG2_E * scale / softcap)) + 1)
            products = 1 - 2 * root * root
        unit = softcap
    elif S.flipped:
        products, unit = products * scale, 1.0
    else:
        unit = scale
    return products, unit


@triton.jit
def read_terms(
    terms: tl.tuple, place: tl.tuple, key: tl.tensor, n_keys: int, S: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Load a tile of every mask and bias. `place` is the tile's batch, heads and queries."""
    batch, head, query = place
    tiles = ()
    for i in tl.static_range(len(S.edits)):
        pointers = address(terms[i], batch, head, query if S.by_row[i] else batch * 0, key, S)
        tile = tl.load(pointers, key < n_keys) if S.ragged else tl.load(pointers)
        tiles += (tile,)  # type: ignore[assignment]
    return tiles


@triton.jit
def edited(
    scores: tl.tensor,
    tiles: tl.tuple,
    query: tl.tensor,
    key: tl.tensor,
    n_keys: int,
    S: tl.constexpr,
) -> tl.tensor:
    """The scores after each term, then the causal mask, then hiding keys past the end."""
    for i in tl.static_range(len(S.edits)):
        if S.edits[i] == _ADD:
            scores += tiles[i].to(tl.float32) * S.numbers[i]
        elif S.edits[i] == _KEEP:
            scores = tl.where(tiles[i], scores, S.numbers[i])
        else:
            scores = tl.where(tiles[i], S.numbers[i], scores)
    if S.causal:
        scores = tl.where(key <= query, scores, float("-inf"))
    if S.ragged:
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
    """As `plain_weights`, for scores that are already scaled and edited."""
    peak = tl.maximum(peak, tl.max(scores, 1))
    return tl.exp2((scores - peak[:, None]) * LOG2_E), peak


@triton.jit
def narrowed(weights: tl.tensor, DTYPE: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """The weights rounded to DTYPE, for the second product.

    On a GPU that cannot round to bf16, Triton spends five instructions on each. Two are enough
    here, since ties may round up, and a NaN may be lost: it is in the row's sum already.
    """
    if tl.bfloat16 == DTYPE and not S.native_bf16:
        bits = (weights.to(tl.uint32, bitcast=True) + 0x8000) >> 16
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return weights.to(DTYPE)


@triton.jit
def decay(old_peak: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """What earlier sums are multiplied by when the running maximum rises."""
    return tl.exp2((old_peak - peak) * LOG2_E)


@triton.jit
def with_sink(
    total: tl.tensor, peak: tl.tensor, sinks: tl.tuple, place: tl.tuple, S: tl.constexpr
) -> tl.tensor:
    """Each row's sum of weights with its sink's added. It is called once all keys are summed.

    A sink far above the row's maximum makes the sum infinite, and so the result zero, as it should
    be. One that is infinite itself gives NaN, as it does in a softmax.
    """
    batch, head, query = place
    sink = tl.load(address(sinks, batch, head, query, batch * 0, S)).to(tl.float32)
    return total + tl.where(sink == float("inf"), float("nan"), decay(sink, peak))


@triton.jit
def keep(
    log_sums: tl.tuple,
    peak: tl.tensor,
    total: tl.tensor,
    place: tl.tuple,
    live: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Write each row's log-sum-exp in its two parts, for the backward."""
    batch, head, query = place
    pointers = address(log_sums, batch, head, query, batch * 0, S)
    tl.store(pointers, peak, live)
    tl.store(pointers + 1, tl.log(total), live)


@triton.jit
def normalised(acc: tl.tensor, total: tl.tensor, ZERO_EMPTY_ROWS: tl.constexpr) -> tl.tensor:
    if ZERO_EMPTY_ROWS:
        total = tl.where(total == 0, 1.0, total)
    return acc * (1 / total)


@triton.jit
def store(
    out: tl.tuple,
    log_sums: tl.tuple,
    state: tl.tuple,
    sinks: tl.tuple,
    place: tl.tuple,
    column: tl.tensor,
    live: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Write the result or, for `merge` to finish, this workgroup's share of it, less the sinks."""
    acc, peak, total = state
    batch, head, query = place
    inside = live if S.size_v == S.width_v else live & (column < S.size_v)
    if S.split:
        slot = tl.program_id(1) * (S.width_v + 4)
        tl.store(address(out, batch, head, query, slot + column, S), acc, inside)
        statistics = address(out, batch, head, query, slot + S.width_v, S)
        tl.store(statistics, peak[:, None], live)
        tl.store(statistics + 1, total[:, None], live)
    else:
        total = total[:, None]
        if len(sinks) > 0:
            total = with_sink(total, peak[:, None], sinks, place, S)
        if len(log_sums) > 0:
            keep(log_sums, peak[:, None], total, place, live, S)
        acc = normalised(acc, total, S.zero_empty_rows)
        pointers = address(out, batch, head, query, column, S)
        tl.store(pointers, acc.to(out[0].dtype.element_ty), inside)
