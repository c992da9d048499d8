"""Flash attention in Triton, for every GPU. `flash.py` states the contract; any strides will do."""

from collections.abc import Sequence

import triton
import triton.language as tl

from rocmfx import _triton
from rocmfx.kernels import overlap
from rocmfx.kernels.attention import rules, steps, tiles
from rocmfx.kernels.attention.flash import Arguments, Flash, flash_op
from rocmfx.kernels.attention.form import Tile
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
    F: tl.constexpr,
    TRANSPOSED: tl.constexpr = False,
) -> tl.tensor:
    """A tile of K or V, with zeros past its edges."""
    table, batch, head, n_keys = source
    if TRANSPOSED:
        key, column = start + tl.arange(0, F.keys)[None, :], tl.arange(0, WIDTH)[:, None]
    else:
        key, column = start + tl.arange(0, F.keys)[:, None], tl.arange(0, WIDTH)[None, :]
    if F.page == 0:
        pointers = steps.address(view, batch, head, key, column, F)
    else:
        page = steps.page_of(table, batch, tl.minimum(key, n_keys - 1), F)
        pointers = steps.address(view, page, head, key % F.page, column, F)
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
    F: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    acc, peak, total = state
    q, k, v, source, terms, place, scale = work
    RAGGED: tl.constexpr = F.ragged and EDIT
    # Looking one step ahead keeps the summary's latency out of the loads' pipeline.
    coming = steps.tile_at(route, tl.maximum(tl.minimum(first, last - 1), 0))
    for step in range(first, last):
        start = (coming if route.dtype.is_ptr() else step) * F.keys
        coming = steps.tile_at(route, tl.minimum(step + 1, last - 1))
        keys = _load(k, source, start, F.size, F.width, RAGGED, F, F.loads_transposed)
        products = tl.dot(q, keys if F.loads_transposed else keys.T)
        products, unit = steps.scaled(products, scale, softcap, F)
        if EDIT:
            key = start + tl.arange(0, F.keys)[None, :]
            read = steps.read_terms(terms, place, key, source[3], F)
            scores = steps.edited(products * unit, read, place[2], key, source[3], F)
            weights, new_peak = steps.edited_weights(scores, peak)
        else:
            weights, new_peak = steps.plain_weights(products, unit, peak)
        decay = steps.decay(peak, new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        values = _load(v, source, start, F.size_v, F.width_v, RAGGED, F)
        acc = tl.dot(steps.narrowed(weights, values.dtype, F), values, acc * decay[:, None])
    return acc, peak, total


@triton.jit
def _attention(
    Out: tl.tensor,
    out_strides: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    terms: tl.tuple,
    factor: tl.tuple,
    summary: tl.tuple,
    table: tl.tuple,
    sizes: tl.tuple,
    scale: float,
    softcap: float,
    F: tl.constexpr,
) -> None:
    overlap.begin(F.overlaps)
    _, _, group, n_queries, n_keys, _ = sizes
    batch, head, block = steps.locate(tl.program_id(0), sizes, F)
    route, first, plain, last = steps.itinerary(summary, batch, head, block, sizes, F)
    row = block * F.rows + tl.arange(0, F.rows)[:, None]
    heads, query = steps.unpack(row, head, n_queries, F)
    column = tl.arange(0, F.width)[None, :]
    pointers = steps.address(steps.aligned(q, F), batch, heads, query, column, F)
    queries = tl.load(pointers, column < F.size, 0.0)
    if len(factor) > 0:
        scale *= tl.load(steps.address(factor, batch, heads, query, batch * 0, F)).to(tl.float32)

    place, source = (batch, heads, query), (table, batch, head // group, n_keys)
    work = queries, steps.aligned(k, F), steps.aligned(v, F), source, terms, place, scale
    state = (
        tl.zeros((F.rows, F.width_v), tl.float32),
        tl.full((F.rows,), steps.LOWEST, tl.float32),
        tl.zeros((F.rows,), tl.float32),
    )
    if len(summary) > 0 or len(F.edits) == 0:
        state = _visit(state, work, softcap, route, first, plain, False, F)
    if len(F.edits) > 0 or F.causal or F.ragged:
        state = _visit(state, work, softcap, route, plain, last, True, F)
    out = Out, out_strides[0], out_strides[1], out_strides[2], out_strides[3]
    if not F.split:
        out = steps.aligned(out, F)
    steps.store(out, state, place, tl.arange(0, F.width_v)[None, :], row < n_queries * F.pack, F)


def _start(grid: tuple[int, int], arguments: Arguments, target: Target, tile: Tile) -> None:
    options = tile.options(target) | {"num_stages": tile.stages}
    if target.vendor == "amd":
        options["matrix_instr_nonkdim"] = tile.side(target)
    _triton.launch(_attention, grid, *arguments, **options)


def _fitted(tile: Tile, problem: Attention, target: Target) -> Tile:
    """With no more stages than fit: Triton also buffers masks and biases in shared memory."""
    is_old = _triton.VERSION < (3, 8)
    if is_old and target.copies == "direct" and not rules.has_aligned_terms(problem):
        return tile._replace(stages=1)  # it fails to compile a pipelined term that all rows share
    row_bytes = 2 * tiles.width_of(problem)
    stage = tile.keys * (2 * row_bytes + tile.rows * rules.term_bytes(problem))
    room = target.shared_bytes - tile.rows * row_bytes
    return tile._replace(stages=max(1, min(tile.stages, room // stage)))


class TritonAttention(Flash):
    name = "triton.attention"
    op = flash_op("attention_triton", _start)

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
