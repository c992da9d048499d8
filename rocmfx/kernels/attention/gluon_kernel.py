"""Flash attention in Gluon: one source for gfx942, gfx950, gfx1250, RDNA and NVIDIA.

`flash.py` states the contract. The last stride of Q, K and V must be 1, and their other strides
and head sizes multiples of 8, so that tiles move 128 bits a lane.

The next tile of K and V is on its way while this one is used. On gfx942 and RDNA it waits in
registers; on gfx950 it goes straight to LDS; on gfx1250 the tensor data mover (TDM) brings it; on
NVIDIA, `cp.async`. `L` is a `layouts.Layouts`.
"""

from collections.abc import Sequence

from rocmfx import _triton
from rocmfx._triton.gluon_language import ampere, cdna3, cdna4, gfx1250, gl, gluon
from rocmfx.kernels import matrix, overlap
from rocmfx.kernels.attention import layouts, rules, steps, tiles
from rocmfx.kernels.attention.flash import Arguments, Flash, flash_op
from rocmfx.kernels.attention.specialisation import Tile
from rocmfx.kernels.attention.views import on_boundary
from rocmfx.kernels.base import why_no_gluon
from rocmfx.problems.attention import Attention
from rocmfx.targets import Target

_barrier = gl.barrier if hasattr(gl, "barrier") else gl.thread_barrier
_FURTHEST_ROWS = 2**22  # elements, so that a tile of 128 rows spans less than 2 GiB


@gluon.jit
def _product(a: gl.tensor, b: gl.tensor, acc: gl.tensor, L: gl.constexpr) -> gl.tensor:
    return matrix.product(a, b, acc, L.matrix_unit, L.matrix_version)


@gluon.jit
def _send(
    dest: gl.shared_memory_descriptor,
    view: gl.tuple,
    source: gl.tuple,
    start: gl.tensor,
    SIZE: gl.constexpr,
    LAYOUT: gl.constexpr,
    S: gl.constexpr,
    L: gl.constexpr,
) -> gl.tensor:
    """Start copying a tile of K or V to `dest`.

    Where copies go through registers, it returns the tile, for the caller to store.
    """
    table, batch, head, n_keys = source
    WIDTH: gl.constexpr = dest.shape[1]
    row = gl.arange(0, S.keys, gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    stride, carried = view[3] // 8 * 8, start
    if S.page % S.keys != 0:  # the tile straddles pages, so each row has an address of its own
        key = gl.minimum(start + row, n_keys - 1)
        pointers = steps.origin(view, steps.page_of(table, batch, key, S), head)
        pointers = gl.multiple_of(pointers + (key % S.page * stride + column), [16, 16])
        inside = column < SIZE
        if L.copy == "registers":
            carried = gl.load(pointers, inside, 0.0)
        elif L.copy == "direct":
            cdna4.async_copy.global_load_to_shared(dest, pointers, inside, 0.0)
        elif L.copy == "tdm":
            gfx1250.async_copy.global_to_shared(dest, pointers, inside, 0.0)
        else:
            ampere.async_copy.async_copy_global_to_shared(dest, pointers, inside)
    else:
        left = n_keys - start
        if S.page > 0:
            batch, start = steps.page_of(table, batch, start, S), start % S.page
        base = steps.origin(view, batch, head) + start.to(gl.int64) * stride
        offsets, inside = row * stride + column, column < SIZE
        if S.ragged:
            inside &= row < left
        if L.copy == "registers":
            carried = cdna3.buffer_load(base, offsets, inside)
        elif L.copy == "direct":
            cdna4.async_copy.buffer_load_to_shared(dest, base, offsets, inside)
        elif L.copy == "tdm":
            block = gfx1250.tdm.make_tensor_descriptor(
                base, (left, SIZE), (stride, 1), (S.keys, WIDTH), dest.layout
            )
            gfx1250.tdm.async_load(block, [0, 0], dest)
        else:
            ampere.async_copy.async_copy_global_to_shared(dest, base + offsets, inside)
    return carried


@gluon.jit
def _fetch(
    feed: gl.tuple, step: gl.tensor, last: gl.tensor, S: gl.constexpr, L: gl.constexpr
) -> tuple[gl.tensor, ...]:
    """Start copying a step's K and V. Past the end it repeats the last, which saves a branch."""
    keys, values, k, v, source, route = feed
    start = steps.tile_at(route, gl.maximum(gl.minimum(step, last - 1), 0)) * S.keys
    slot = step % keys.shape[0]
    k_tile = _send(keys.index(slot), k, source, start, S.size, L.k_copied, S, L)
    v_tile = _send(values.index(slot), v, source, start, S.size_v, L.v_copied, S, L)
    if L.copy == "direct":
        cdna4.async_copy.commit_group()
    elif L.copy == "cp.async":
        ampere.async_copy.commit_group()
    elif L.copy == "tdm" and S.page % S.keys != 0:
        gfx1250.async_copy.commit_group()
    return start, k_tile, v_tile


@gluon.jit
def _await(S: gl.constexpr, L: gl.constexpr) -> None:
    if L.copy == "direct":
        cdna4.async_copy.wait_group(0)
    elif L.copy == "cp.async":
        ampere.async_copy.wait_group(0)
    elif L.copy == "tdm" and S.page % S.keys != 0:
        gfx1250.async_copy.wait_group(0)
    elif L.copy == "tdm":
        gfx1250.tdm.async_wait(0)


@gluon.jit
def _read(tile: gl.shared_memory_descriptor, LAYOUT: gl.constexpr, L: gl.constexpr) -> gl.tensor:
    # A plain load would make the compiler wait for the copies into the other buffer too.
    return (
        cdna4.async_copy.load_shared_relaxed(tile, LAYOUT)
        if L.copy == "direct"
        else tile.load(LAYOUT)
    )


@gluon.jit
def _visit(
    state: gl.tuple,
    coming: gl.tuple,
    feed: gl.tuple,
    work: gl.tuple,
    span: gl.tuple,
    EDIT: gl.constexpr,
    S: gl.constexpr,
    L: gl.constexpr,
) -> tuple[gl.tuple, ...]:
    """Add the steps from `span[0]` to `span[1]` to the sums. `span[2]` ends the last span."""
    acc, peak, total = state
    start, k_tile, v_tile = coming
    q, terms, place, n_keys, scale, softcap = work
    for step in range(span[0], span[1]):
        k, v = feed[0].index(step % feed[0].shape[0]), feed[1].index(step % feed[0].shape[0])
        if L.copy == "registers":
            k.store(k_tile)
            v.store(v_tile)
        else:
            _await(S, L)
            _barrier()  # every wave's part has landed, and none still reads the other buffer
        column = gl.arange(0, S.keys, gl.SliceLayout(0, L.acc))[None, :]
        key, here = start + column, start
        # In a short share, fetching once too often would cost more than this branch.
        if not S.split or L.copy == "registers" or step + 1 < span[2]:
            start, k_tile, v_tile = _fetch(feed, step + 1, span[2], S, L)

        products = gl.zeros([S.rows, S.keys], gl.float32, L.acc)
        queries = q if L.q_shared is None else q.load(L.q)
        products = _product(queries, _read(k.permute([1, 0]), L.k, L), products, L)
        products, unit = steps.scaled(products, scale, softcap, S)
        if EDIT:
            read = steps.read_terms(terms, place, key, n_keys, S)
            query, end = place[2], n_keys
            if L.copy != "cp.async":
                # Counted from a lane's first, its keys are constants, and need no registers.
                own = here + (column & L.lane_bits)
                query, key, end = query - own, column & ~L.lane_bits, end - own
            scores = steps.edited(products * unit, read, query, key, end, S)
            weights, new_peak = steps.edited_weights(scores, peak)
        else:
            weights, new_peak = steps.plain_weights(products, unit, peak)
        decay = steps.decay(peak, new_peak)
        peak, total = new_peak, total * decay + gl.sum(weights, 1)
        operand = gl.convert_layout(steps.narrowed(weights, q.dtype, S), L.weights)
        acc = _product(operand, _read(v, L.v, L), acc * decay[:, None], L)
    return (acc, peak, total), (start, k_tile, v_tile)


@gluon.jit
def _attention(
    Out: gl.tensor,
    out_strides: gl.tuple,
    log_sums: gl.tuple,
    q: gl.tuple,
    k: gl.tuple,
    v: gl.tuple,
    terms: gl.tuple,
    factor: gl.tuple,
    sinks: gl.tuple,
    summary: gl.tuple,
    table: gl.tuple,
    sizes: gl.tuple,
    scale: float,
    softcap: float,
    S: gl.constexpr,
    L: gl.constexpr,
) -> None:
    overlap.begin(S.overlaps)
    _, _, group, n_queries, n_keys, _ = sizes
    batch, head, block = steps.locate(gl.program_id(0), sizes, S)
    route, first, plain, last = steps.key_range(summary, batch, head, block, sizes, S)
    BUFFERS: gl.constexpr = 1 if L.copy == "registers" else 2
    keys = gl.allocate_shared_memory(q[0].dtype.element_ty, [BUFFERS, S.keys, S.width], L.k_shared)
    values = gl.allocate_shared_memory(
        q[0].dtype.element_ty, [BUFFERS, S.keys, S.width_v], L.v_shared
    )
    source = table, batch, head // group, n_keys
    feed = keys, values, steps.aligned(k, S), steps.aligned(v, S), source, route
    coming = _fetch(feed, first, last, S, L)

    row = block * S.rows + gl.arange(0, S.rows, gl.SliceLayout(1, L.q))[:, None]
    heads, query = steps.head_and_query(row, head, n_queries, S)
    column = gl.arange(0, S.width, gl.SliceLayout(0, L.q))[None, :]
    pointers = steps.address(steps.aligned(q, S), batch, heads, query, column, S)
    queries = gl.load(pointers, column < S.size, 0.0)
    if L.q_shared is not None:
        queries = gl.allocate_shared_memory(queries.dtype, queries.shape, L.q_shared, queries)

    row = block * S.rows + gl.arange(0, S.rows, gl.SliceLayout(1, L.acc))[:, None]
    heads, query = steps.head_and_query(row, head, n_queries, S)
    if len(factor) > 0:
        scale *= gl.load(steps.address(factor, batch, heads, query, batch * 0, S)).to(gl.float32)
    place = batch, heads, query
    work = queries, terms, place, n_keys, scale, softcap
    state = (
        gl.zeros([S.rows, S.width_v], gl.float32, L.acc),
        gl.full([S.rows], steps.LOWEST, gl.float32, gl.SliceLayout(1, L.acc)),
        gl.zeros([S.rows], gl.float32, gl.SliceLayout(1, L.acc)),
    )
    if len(summary) > 0 or len(S.edits) == 0:
        state, coming = _visit(state, coming, feed, work, (first, plain, last), False, S, L)
    if len(S.edits) > 0 or S.causal or S.ragged:
        state, coming = _visit(state, coming, feed, work, (plain, last, last), True, S, L)
    _await(S, L)  # no copy may outlive the memory that it writes
    out = Out, out_strides[0], out_strides[1], out_strides[2], out_strides[3]
    if not S.split:
        out = steps.aligned(out, S)
    column = gl.arange(0, S.width_v, gl.SliceLayout(0, L.acc))[None, :]
    steps.store(out, log_sums, state, sinks, place, column, row < n_queries * S.heads_per_tile, S)


def _start(grid: tuple[int, int], arguments: Arguments, target: Target, tile: Tile) -> None:
    k, v = on_boundary(arguments.k), on_boundary(arguments.v)
    widths = arguments.S.width.value, arguments.S.width_v.value
    chosen = layouts.layouts(target, tile, *widths)
    arguments = arguments._replace(k=k, v=v)
    _triton.launch(_attention, grid, *arguments, chosen, **tile.options(target))


class GluonAttention(Flash):
    name = "gluon.attention"
    op = flash_op("attention_gluon", _start)
    keeping_op = flash_op("attention_gluon_keeping", _start, keeps=True)

    def is_relevant(self, problem: Attention, target: Target) -> bool:
        return problem.table is None

    def refusal(self, problem: Attention, target: Target) -> str | None:
        if reason := super().refusal(problem, target) or why_no_gluon():
            return reason
        if not self.is_relevant(problem, target):
            return "K and V are " + ("not paged" if problem.table is None else "paged")
        if not layouts.exist_for(target):
            return f"the Gluon kernel has no layouts for {target.name}"
        if max(problem.k.stride(2), problem.v.stride(2)) >= _FURTHEST_ROWS:
            return "the rows of K or V are too far apart for 32-bit offsets within a tile"
        return rules.why_unaligned(Q=problem.q, K=problem.k, V=problem.v)

    def why_not_timed(self, problem: Attention, target: Target) -> str | None:
        if target.vendor == "nvidia" and not rules.is_decoding(problem):
            return "on NVIDIA it keeps up with triton.attention only for a few queries"
        return None

    def tiles(self, problem: Attention, target: Target) -> Sequence[Tile]:
        return [tiles.pick(tiles.GLUON, problem, target)]


class GluonPagedAttention(GluonAttention):
    """The same source, reading K and V through a table of pages."""

    name = "gluon.paged_attention"

    def is_relevant(self, problem: Attention, target: Target) -> bool:
        return problem.table is not None
