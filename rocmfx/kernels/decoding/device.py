"""The device code of a decoding step's attention.

Every workgroup prepares the queries and the new key for itself. None reads the new token's row of
the caches, so nothing races with its write: the first share starts from that token, out of
registers, and writes it.

In a full sliding window each tile is stored one row before the place it was read from. A share's
first row is the last that the share before it reads, so it waits in scratch memory. The workgroup
that finishes the job writes those rows and the new token, once all others are done.

`S` is a `Specialisation`, and `F` a `Form`.
"""

from typing import NamedTuple

from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels import overlap
from rocmfx.kernels.attention import steps
from rocmfx.kernels.decoding import heads, sharing

_LINE = tl.constexpr(64)  # elements of K or V in a line of the L2 cache


class Form(NamedTuple):
    """The constants that a `Specialisation` lacks."""

    group: int  # query heads for each head of K and V
    writes: bool  # a token enters the caches
    slides: bool  # at their end, and the other rows move back
    by_head: bool  # some mask or bias differs between heads
    scanned: int  # keys at a time, in the search for those that are visible. 0 visits all
    gap: float | None  # as in `summary.gap_for`. None where masks hide only by minus infinity
    merged_rows: int  # `group`, rounded up to a power of two
    merged_shares: int  # in one step of the merge
    edges: int  # waiting rows of a sliding window that are moved in one step
    drains: bool  # a wave has to wait for its own stores, as a barrier on CDNA does not


@triton.jit
def _rows(
    cache: tl.tuple, job: tl.tuple, row: tl.tensor, WIDTH: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    return steps.address(cache, job[0], job[1], row, tl.arange(0, WIDTH)[None, :], S)


@triton.jit
def _within(live: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """The mask for the `live` rows of a tile."""
    if SIZE < WIDTH:
        live = live & (tl.arange(0, WIDTH)[None, :] < SIZE)
    return live


@triton.jit
def _load_rows(
    caches: tl.tuple, job: tl.tuple, row: tl.tensor, live: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, ...]:
    k = tl.load(_rows(caches[0], job, row, S.width, S), _within(live, S.size, S.width), 0.0)
    v = tl.load(_rows(caches[1], job, row, S.width_v, S), _within(live, S.size_v, S.width_v), 0.0)
    return k, v


@triton.jit
def _store_rows(
    caches: tl.tuple,
    job: tl.tuple,
    row: tl.tensor,
    tiles: tl.tuple,
    live: tl.tensor,
    S: tl.constexpr,
) -> None:
    tl.store(_rows(caches[0], job, row, S.width, S), tiles[0], _within(live, S.size, S.width))
    tl.store(_rows(caches[1], job, row, S.width_v, S), tiles[1], _within(live, S.size_v, S.width_v))


@triton.jit
def _prefetch(
    caches: tl.tuple, job: tl.tuple, tiles: tl.tuple, n_keys: int, S: tl.constexpr
) -> None:
    """Ask for a share's first two tiles, so that they travel while the queries are prepared."""
    if S.overlaps:
        last = tl.maximum(tl.minimum(tiles[1] * S.keys, n_keys) - 1, 0)
        row = tl.minimum(tiles[0] * S.keys + tl.arange(0, 2 * S.keys), last)[:, None]
        for i in tl.static_range(2):
            for column in tl.static_range(0, S.size_v if i else S.size, _LINE):
                pointers = steps.address(caches[i], job[0], job[1], row, row * 0 + column, S)
                overlap.prefetch(pointers, S.overlaps)


@triton.jit
def _scores(
    products: tl.tensor, read: tl.tuple, key: tl.tensor, scoring: tl.tuple, S: tl.constexpr
) -> tl.tensor:
    """`read` has a tile of each mask and bias."""
    _, place, scale, softcap, n_keys = scoring
    products, unit = steps.scaled(products, scale, softcap, S)
    return steps.edited(products * unit, read, place[2], key, n_keys, S)


@triton.jit
def _visit(
    state: tl.tuple,
    queries: tl.tensor,
    caches: tl.tuple,
    job: tl.tuple,
    scoring: tl.tuple,
    position: tl.tensor,
    tiles: tl.tuple,
    S: tl.constexpr,
    F: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Add a run of tiles to the sums, less the key at `position`."""
    acc, peak, total = state
    terms, place, _, _, n_keys = scoring
    for tile in range(tiles[0], tiles[1]):
        row = tile * S.keys + tl.arange(0, S.keys)[:, None]
        key = tile * S.keys + tl.arange(0, S.keys)[None, :]
        live = (row < n_keys) & (row != position)
        keys, values = _load_rows(caches, job, row + 1 if F.slides else row, live, S)
        read = steps.read_terms(terms, place, key, n_keys, S)
        scores = _scores(tl.dot(queries, keys.T), read, key, scoring, S)
        scores = tl.where(key != position, scores, float("-inf"))
        weights, new_peak = steps.edited_weights(scores, peak)
        decay = steps.decay(peak, new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        acc = tl.dot(steps.narrowed(weights, values.dtype, S), values, acc * decay[:, None])
        if F.slides:
            tl.debug_barrier()  # each row is about to replace one that another thread has read
            is_edge = (row == tiles[0] * S.keys) & (row > 0)
            _store_rows(caches, job, row, (keys, values), live & ~is_edge, S)
    return acc, peak, total


@triton.jit
def _from_token(
    queries: tl.tensor,
    new: tl.tuple,
    scoring: tl.tuple,
    position: tl.tensor,
    S: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The sums that a share starts from: the new token's in the first, and else nothing."""
    terms, place, _, _, n_keys = scoring
    key = tl.zeros((1, 1), tl.int32) + tl.maximum(position, 0)
    read = steps.read_terms(terms, place, key, n_keys, S)
    products = tl.sum(queries.to(tl.float32) * new[0].to(tl.float32), 1)[:, None]
    scores = _scores(products, read, key, scoring, S)
    scores = tl.where(position < 0, float("nan"), scores)
    scores = tl.where(tl.program_id(1) == 0, scores, float("-inf"))
    weights, peak = steps.edited_weights(scores, tl.full((S.rows,), steps.LOWEST, tl.float32))
    acc = tl.where(weights == 0, 0.0, weights * new[1].to(tl.float32))
    return acc, peak, tl.sum(weights, 1)


@triton.jit
def _position(Position: tl.tensor, n_keys: int) -> tl.tensor:
    """The new token's row, or -1 if the caches have no such row."""
    given = tl.load(Position).to(tl.int64)
    given = tl.where(given < 0, given + n_keys, given)
    return tl.where((given >= 0) & (given < n_keys), given, -1).to(tl.int32)


@triton.jit
def _move_edges(
    caches: tl.tuple,
    job: tl.tuple,
    edges: tl.tuple,
    count: tl.tensor,
    length: tl.tensor,
    S: tl.constexpr,
    F: tl.constexpr,
) -> None:
    """Put in its place the first row of each share but the first. A share has `length` keys."""
    for first in tl.range(0, count, F.edges, num_stages=1):
        share = first + tl.arange(0, F.edges)[:, None]
        live = (share > 0) & (share < count)
        places = _rows(edges[0], job, share, S.width, S), _rows(edges[1], job, share, S.width_v, S)
        k = sharing.from_others(places[0], _within(live, S.size, S.width), 0.0)
        v = sharing.from_others(places[1], _within(live, S.size_v, S.width_v), 0.0)
        _store_rows(caches, job, share * length, (k, v), live, S)


@triton.jit
def _finish(
    state: tl.tuple,
    out: tl.tuple,
    sinks: tl.tuple,
    job: tl.tuple,
    ROWS: tl.constexpr,
    S: tl.constexpr,
    F: tl.constexpr,
) -> None:
    """Write a job's result, from sums whose `peak` and `total` are columns."""
    acc, peak, total = state
    row = tl.arange(0, ROWS)[:, None]
    head, zero = job[1] * F.group + tl.minimum(row, F.group - 1), job[0] * 0
    if len(sinks) > 0:
        total = steps.with_sink(total, peak, sinks, (job[0], head, zero), S)
    result = steps.normalised(acc, total, S.zero_empty_rows).to(out[0].dtype.element_ty)
    live = _within(row < F.group, S.size_v, S.width_v)
    tl.store(_rows(out, (job[0], head), zero, S.width_v, S), result, live)


@triton.jit
def rocmfx_decoding(
    Out: tl.tensor,
    out_strides: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    token: tl.tuple,
    affines: tl.tuple,
    tables: tl.tuple,
    terms: tl.tuple,
    factor: tl.tuple,
    sinks: tl.tuple,
    scratch: tl.tuple,
    kv_heads: int,
    n_keys: int,
    scale: float,
    softcap: float,
    S: tl.constexpr,
    F: tl.constexpr,
    Q: tl.constexpr,
    K: tl.constexpr,
    R: tl.constexpr,
) -> None:
    """Q and K are the `Steps` of the queries and of the new key, and R is their `Pairing`."""
    overlap.begin(S.overlaps)
    batch, kv_head, share = (
        tl.program_id(0) // kv_heads,
        tl.program_id(0) % kv_heads,
        tl.program_id(1),
    )
    job, zero = (batch, kv_head), batch * 0
    caches = steps.aligned(k, S), steps.aligned(v, S)
    head = kv_head * F.group + tl.minimum(tl.arange(0, S.rows), F.group - 1)[:, None]
    column, only_row = tl.arange(0, S.width)[None, :], tl.zeros((1, 1), tl.int32)

    angles = heads.read_tables(tables, batch, column, R)
    start = steps.origin(steps.aligned(q, S), batch, head)
    raw_queries = heads.read(start, q[4], affines[0], column, S.size, Q, R)
    position = zero - 1
    if F.writes:
        position = zero + n_keys - 1 if F.slides else _position(token[2], n_keys)
        start = steps.origin(steps.aligned(token[0], S), batch, kv_head)
        raw_key = heads.read(start, token[0][4], affines[1], column, S.size, K, R)
        pointers = _rows(steps.aligned(token[1], S), job, zero, S.width_v, S)
        new_value = tl.load(pointers, tl.arange(0, S.width_v)[None, :] < S.size_v, 0.0)
    if len(factor) > 0:
        scale *= tl.load(steps.address(factor, batch, head, zero, zero, S)).to(tl.float32)

    first, last = zero, zero + n_keys - (2 if F.slides else 1)
    if F.scanned > 0:
        first, last = sharing.visible_range(terms, batch, n_keys, S, F)
    first, end = first // S.keys, (last + S.keys) // S.keys
    each = tl.maximum(tl.cdiv(end - first, tl.num_programs(1)), 1)  # tiles in a share
    count = tl.maximum(tl.cdiv(end - first, each), 1)
    if share < count:
        tiles = first + share * each, tl.minimum(first + (share + 1) * each, end)
        _prefetch(caches, job, tiles, n_keys, S)
        queries = heads.prepared(raw_queries, angles, column, S.size, Q, R)
        scoring = terms, (batch, head if F.by_head else zero, zero), scale, softcap, n_keys
        if F.writes:
            new = heads.prepared(raw_key, angles, column, S.size, K, R), new_value
            new_row = only_row + position
            state = _from_token(queries, new, scoring, position, S)
            if not F.slides:
                _store_rows(caches, job, new_row, new, (share == 0) & (new_row >= 0), S)
        else:
            state = (
                tl.zeros((S.rows, S.width_v), tl.float32),
                tl.full((S.rows,), steps.LOWEST, tl.float32),
                tl.zeros((S.rows,), tl.float32),
            )
        if F.slides and S.split:
            is_later = only_row + share > 0
            edge = _load_rows(caches, job, only_row + tiles[0] * S.keys + 1, is_later, S)
            _store_rows(scratch[3], job, only_row + share, edge, is_later, S)
        state = _visit(state, queries, caches, job, scoring, position, tiles, S, F)

        out = Out, out_strides[0], out_strides[1], out_strides[2], out_strides[3]
        out, finishes = steps.aligned(out, S), count == 1
        if finishes:
            _finish((state[0], state[1][:, None], state[2][:, None]), out, sinks, job, S.rows, S, F)
        elif S.split:
            finishes = sharing.hand_in(scratch, state, count, S, F)
            if finishes:
                _finish(sharing.merged(scratch, count, S, F), out, sinks, job, F.merged_rows, S, F)
                if F.slides:
                    _move_edges(caches, job, scratch[3], count, each * S.keys, S, F)
        if F.slides:
            _store_rows(caches, job, new_row, new, finishes & (new_row >= 0), S)
