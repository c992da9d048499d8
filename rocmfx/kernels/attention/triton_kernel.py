"""Flash attention in Triton, for every GPU. `flash.py` states the contract; any strides will do."""

from collections.abc import Sequence

from rocmfx import _triton
from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels import overlap
from rocmfx.kernels.attention import rules, steps, tiles
from rocmfx.kernels.attention.flash import Arguments, Flash, flash_op
from rocmfx.kernels.attention.specialisation import Tile
from rocmfx.problems.attention import Attention
from rocmfx.targets import Target


@triton.jit
def _load(
    view: tl.tuple,
    source: tl.tuple,
    start: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    RAGGED: tl.constexpr,
    S: tl.constexpr,
    TRANSPOSED: tl.constexpr = False,
) -> tl.tensor:
    """A tile of K or V, with zeros past its edges."""
    table, batch, head, n_keys = source
    if TRANSPOSED:
        key, column = start + tl.arange(0, S.keys)[None, :], tl.arange(0, WIDTH)[:, None]
    else:
        key, column = start + tl.arange(0, S.keys)[:, None], tl.arange(0, WIDTH)[None, :]
    if S.page == 0:
        pointers = steps.address(view, batch, head, key, column, S)
    else:
        page = steps.page_of(table, batch, tl.minimum(key, n_keys - 1), S)
        pointers = steps.address(view, page, head, key % S.page, column, S)
    if RAGGED:
        tile = tl.load(pointers, (key < n_keys) & (column < SIZE), 0.0)
    elif SIZE < WIDTH:
        tile = tl.load(pointers, column < SIZE, 0.0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def _visit(
    state: tl.tuple,
    work: tl.tuple,
    softcap: float,
    route: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    EDIT: tl.constexpr,
    S: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Add the steps from `first` to `last` to the sums. With EDIT, their tiles are edited ones."""
    acc, peak, total = state
    q, k, v, source, terms, place, scale = work
    RAGGED: tl.constexpr = S.ragged and EDIT
    # Looking one step ahead keeps the summary's latency out of the loads' pipeline.
    coming = steps.tile_at(route, tl.maximum(tl.minimum(first, last - 1), 0))
    for step in range(first, last):
        start = (coming if route.dtype.is_ptr() else step) * S.keys
        coming = steps.tile_at(route, tl.minimum(step + 1, last - 1))
        keys = _load(k, source, start, S.size, S.width, RAGGED, S, S.loads_transposed)
        products = tl.dot(q, keys if S.loads_transposed else keys.T)
        products, unit = steps.scaled(products, scale, softcap, S)
        if EDIT:
            key = start + tl.arange(0, S.keys)[None, :]
            read = steps.read_terms(terms, place, key, source[3], S)
            scores = steps.edited(products * unit, read, place[2], key, source[3], S)
            weights, new_peak = steps.edited_weights(scores, peak)
        else:
            weights, new_peak = steps.plain_weights(products, unit, peak)
        decay = steps.decay(peak, new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        values = _load(v, source, start, S.size_v, S.width_v, RAGGED, S)
        acc = tl.dot(steps.narrowed(weights, values.dtype, S), values, acc * decay[:, None])
    return acc, peak, total


@triton.jit
def _attention(
    Out: tl.tensor,
    out_strides: tl.tuple,
    log_sums: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    terms: tl.tuple,
    factor: tl.tuple,
    sinks: tl.tuple,
    summary: tl.tuple,
    table: tl.tuple,
    sizes: tl.tuple,
    scale: float,
    softcap: float,
    S: tl.constexpr,
) -> None:
    overlap.begin(S.overlaps)
    _, _, group, n_queries, n_keys, _ = sizes
    batch, head, block = steps.locate(tl.program_id(0), sizes, S)
    route, first, plain, last = steps.key_range(summary, batch, head, block, sizes, S)
    row = block * S.rows + tl.arange(0, S.rows)[:, None]
    heads, query = steps.head_and_query(row, head, n_queries, S)
    column = tl.arange(0, S.width)[None, :]
    pointers = steps.address(steps.aligned(q, S), batch, heads, query, column, S)
    queries = tl.load(pointers, column < S.size, 0.0)
    if len(factor) > 0:
        scale *= tl.load(steps.address(factor, batch, heads, query, batch * 0, S)).to(tl.float32)

    place, source = (batch, heads, query), (table, batch, head // group, n_keys)
    work = queries, steps.aligned(k, S), steps.aligned(v, S), source, terms, place, scale
    state = (
        tl.zeros((S.rows, S.width_v), tl.float32),
        tl.full((S.rows,), steps.LOWEST, tl.float32),
        tl.zeros((S.rows,), tl.float32),
    )
    if len(summary) > 0 or len(S.edits) == 0:
        state = _visit(state, work, softcap, route, first, plain, False, S)
    if len(S.edits) > 0 or S.causal or S.ragged:
        state = _visit(state, work, softcap, route, plain, last, True, S)
    out = Out, out_strides[0], out_strides[1], out_strides[2], out_strides[3]
    if not S.split:
        out = steps.aligned(out, S)
    column = tl.arange(0, S.width_v)[None, :]
    steps.store(out, log_sums, state, sinks, place, column, row < n_queries * S.heads_per_tile, S)


def _start(grid: tuple[int, int], arguments: Arguments, target: Target, tile: Tile) -> None:
    options = tile.options(target) | {"num_stages": tile.stages}
    if target.vendor == "amd":
        options["matrix_instr_nonkdim"] = tile.side(target)
    _triton.launch(_attention, grid, *arguments, **options)


def _fitted(tile: Tile, problem: Attention, target: Target) -> Tile:
    """The tile, with no more stages than fit in shared memory, where masks are buffered too."""
    if not rules.can_pipeline(problem, target):
        return tile._replace(stages=1)
    row_bytes = 2 * tiles.width_of(problem)
    stage = tile.keys * (2 * row_bytes + tile.rows * rules.term_bytes(problem))
    room = target.shared_bytes - tile.rows * row_bytes
    return tile._replace(stages=max(1, min(tile.stages, room // stage)))


class TritonAttention(Flash):
    name = "triton.attention"
    op = flash_op("attention_triton", _start)
    keeping_op = flash_op("attention_triton_keeping", _start, keeps=True)

    def tiles(self, problem: Attention, target: Target) -> Sequence[Tile]:
        tile = tiles.pick(tiles.TRITON, problem, target)
        chosen = [tile]
        if (
            target.family == "sm_90"
            and not rules.is_decoding(problem)
            and tiles.width_of(problem) < 256
        ):
            chosen = [tiles.SHORT] if rules.is_short(problem) else [tile, tiles.SHORT]
        return [_fitted(each, problem, target) for each in chosen]
