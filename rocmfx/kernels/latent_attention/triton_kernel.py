"""Flash decoding over latents, in Triton, for every GPU.

Once the projection is folded, all heads have the same keys, and those keys are also the values.
So the heads share a tile, the keys are split among workgroups, and `merge` joins their shares.

It takes fp16 or bf16, any strides, and any widths. Scores, softmax and sums are fp32; the weights
are rounded to the latents' dtype for the second product. Tiles that the masks hide are not read.
`S` is a `Specialisation`, in which `size` is the rotary width and `size_v` that of a latent.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rocmfx import _torch, _triton, targets
from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels import base, overlap
from rocmfx.kernels.attention import merge, plan, steps, summary
from rocmfx.kernels.attention.specialisation import Specialisation, constants, padded
from rocmfx.kernels.attention.views import broadcast_view, by_row, geometry, is_wide, view
from rocmfx.kernels.base import Kernel, Tensors
from rocmfx.kernels.latent_attention import folding, tiles
from rocmfx.kernels.latent_attention.tiles import Tile
from rocmfx.kernels.ops import launcher
from rocmfx.problems.latent_attention import MOST_QUERIES, LatentAttention
from rocmfx.targets import Target

_MOST_TILES = 2**22  # of 16 rows. HIP counts a grid's threads in 32 bits
_DEEPEST_PART = 128  # columns, where the scores are summed in parts


@triton.jit
def _queries(
    q: tl.tuple, place: tl.tuple, column: tl.tensor, SIZE: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    batch, heads, query = place
    return tl.load(steps.address(q, batch, heads, query, column, S), column < SIZE, 0.0)


@triton.jit
def _keys(
    cache: tl.tuple, source: tl.tuple, column: tl.tensor, SIZE: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """Some columns of a tile of the latents or the rotary keys, with zeros past its edges."""
    batch, start, n_keys = source
    key = start + tl.arange(0, S.keys)[:, None]
    pointers = steps.address(cache, batch, batch * 0, key, column, S)
    return tl.load(pointers, (key < n_keys) & (column < SIZE), 0.0)


@triton.jit
def _add_in_parts(
    products: tl.tensor,
    q: tl.tuple,
    cache: tl.tuple,
    place: tl.tuple,
    source: tl.tuple,
    SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """Add `q @ cache.mT`, DEPTH columns at a time. Reading Q anew spares its registers."""
    for left in range(0, SIZE, DEPTH):
        column = left + tl.arange(0, DEPTH)[None, :]
        keys = _keys(cache, source, column, SIZE, S)
        products = tl.dot(_queries(q, place, column, SIZE, S), keys.T, products)
    return products


@triton.jit
def _latent_attention(
    Out: tl.tensor,
    out_strides: tl.tuple,
    q: tl.tuple,
    latents: tl.tuple,
    q_rotary: tl.tuple,
    k_rotary: tl.tuple,
    terms: tl.tuple,
    summary: tl.tuple,
    sizes: tl.tuple,
    scale: float,
    S: tl.constexpr,
    DEPTH: tl.constexpr,
    ROTARY_DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """With a DEPTH of 0, the queries stay on the chip and each tile of latents is loaded once."""
    overlap.begin(S.overlaps)
    n_queries, n_keys = sizes[3], sizes[4]
    batch, head, block = steps.locate(tl.program_id(0), sizes, S)
    route, first, _, last = steps.key_range(summary, batch, head, block, sizes, S)
    row = block * S.rows + tl.arange(0, S.rows)[:, None]
    heads, query = steps.head_and_query(row, head, n_queries, S)
    place = batch, heads, query
    q, latents = steps.aligned(q, S), steps.aligned(latents, S)
    if S.size > 0:
        q_rotary, k_rotary = steps.aligned(q_rotary, S), steps.aligned(k_rotary, S)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    rotary_column = tl.arange(0, ROTARY_DEPTH)[None, :]
    if DEPTH == 0:
        queries = _queries(q, place, column, S.size_v, S)
        if S.size > 0:
            rotary_queries = _queries(q_rotary, place, rotary_column, S.size, S)

    acc = tl.zeros((S.rows, COLUMNS), tl.float32)
    peak, total = tl.full((S.rows,), steps.LOWEST, tl.float32), tl.zeros((S.rows,), tl.float32)
    # Looking one step ahead keeps the summary's latency out of the loads' pipeline.
    coming = steps.tile_at(route, tl.maximum(tl.minimum(first, last - 1), 0))
    for step in range(first, last):
        start = (coming if route.dtype.is_ptr() else step) * S.keys
        coming = steps.tile_at(route, tl.minimum(step + 1, last - 1))
        source = batch, start, n_keys
        if DEPTH == 0:
            values = _keys(latents, source, column, S.size_v, S)
            products = tl.dot(queries, values.T)
            if S.size > 0:
                keys = _keys(k_rotary, source, rotary_column, S.size, S)
                products = tl.dot(rotary_queries, keys.T, products)
        else:
            products = tl.zeros((S.rows, S.keys), tl.float32)
            products = _add_in_parts(products, q, latents, place, source, S.size_v, DEPTH, S)
            if S.size > 0:
                products = _add_in_parts(
                    products, q_rotary, k_rotary, place, source, S.size, ROTARY_DEPTH, S
                )
            values = _keys(latents, source, column, S.size_v, S)
        # Beside products this deep, masks cost too little to give plain tiles a loop of their own.
        key = start + tl.arange(0, S.keys)[None, :]
        read = steps.read_terms(terms, place, key, n_keys, S)
        scores = steps.edited(products * scale, read, query, key, n_keys, S)
        weights, new_peak = steps.edited_weights(scores, peak)
        decay = steps.decay(peak, new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        acc = tl.dot(steps.narrowed(weights, values.dtype, S), values, acc * decay[:, None])

    out = Out, out_strides[0], out_strides[1], out_strides[2], out_strides[3]
    live = row < n_queries * S.heads_per_tile
    steps.store(out, (), (acc, peak, total), (), place, column, live, S)


def _allocate(q: Tensor, *rest: Any) -> Tensor:
    """With the heads outermost in memory, which is how the product that follows takes them."""
    batch, heads, n_queries, size = q.shape
    return q.new_empty((heads, batch, n_queries, size)).transpose(0, 1)


@launcher("latent_attention", _allocate)
def _attend(
    q: Tensor,
    latents: Tensor,
    q_rotary: Tensor | None,
    k_rotary: Tensor | None,
    terms: list[Tensor],
    edits: list[int],
    numbers: list[float],
    route: Tensor | None,
    scale: float,
    causal: bool,
    zero_empty_rows: bool,
    target_key: str,
    tile_sizes: list[int],
) -> Tensor:
    """`q` is folded already, and the caches have an axis of one head."""
    out, target, tile = _allocate(q), targets.of_key(target_key), Tile(*tile_sizes)
    if not latents.numel() or not out.numel():
        return out.zero_()
    (batch, heads, n_queries, size), n_keys = q.shape, latents.shape[2]
    operands = [x for x in (q, latents, q_rotary, k_rotary) if x is not None]
    rotary = 0 if k_rotary is None else k_rotary.shape[3]
    columns, rotary_depth = min(tile.columns, padded(size)), padded(rotary)
    is_resident = max(size, 8 * rotary) <= tile.depth and size <= columns
    jobs, blocks = batch * -(-heads * n_queries // tile.rows), -(-size // columns)
    n_steps = -(-n_keys // tile.keys)
    held = 2 * (columns + rotary_depth) * (tile.stages * tile.keys + is_resident * tile.rows)
    shares = plan.shares_for(jobs * blocks, n_steps, held, target)
    written = out if shares == 1 else merge.allocate_shares(out, shares, padded(size))
    strides = [step for x in operands for n, step in zip(x.shape[:3], x.stride()) if n > 1]
    specialisation = Specialisation(
        rows=tile.rows,
        keys=tile.keys,
        edits=tuple(edits),
        numbers=tuple(numbers),
        by_row=by_row(map(geometry, terms)),
        causal=causal,
        ragged=n_keys % tile.keys != 0,
        wide=any(is_wide(geometry(x)) for x in (*operands, *terms, written)),
        size=rotary,
        size_v=size,
        width_v=padded(size),
        heads_per_tile=heads,
        align=1 if any(step % 8 for step in strides) else 8,
        split=shares > 1,
        overlaps=shares > 1 and target.overlaps_launches,
        zero_empty_rows=zero_empty_rows,
        native_bf16=target.native_bf16,
        chiplets=target.chiplets,
    )
    _triton.launch(
        _latent_attention,
        (jobs, shares, blocks),
        written,
        out_strides=written.stride(),
        q=view(q),
        latents=view(latents),
        q_rotary=broadcast_view(q_rotary),
        k_rotary=broadcast_view(k_rotary),
        terms=tuple(map(broadcast_view, terms)),
        summary=summary.summary_view(route, n_steps),
        sizes=(batch, heads, heads, n_queries, n_keys, target.chiplets),
        scale=scale,
        S=constants(specialisation),
        DEPTH=0 if is_resident else min(tile.depth, _DEEPEST_PART, padded(size)),
        ROTARY_DEPTH=rotary_depth if is_resident else min(tile.depth, _DEEPEST_PART, rotary_depth),
        COLUMNS=columns,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **({"matrix_instr_nonkdim": 16} if target.vendor == "amd" else {}),
    )
    if shares > 1:
        merge.merge(written, out, shares, constants(specialisation))
    return out


class TritonLatentAttention(Kernel[LatentAttention]):
    name = "triton.latent_attention"
    uses_matrix_unit = True

    def refusal(self, problem: LatentAttention, target: Target) -> str | None:
        if reason := base.why_not_gpu(target) or base.why_not_half(problem.q.dtype):
            return reason
        batch, heads, n_queries, _ = problem.q.shape
        if n_queries > MOST_QUERIES:
            return f"it takes up to {MOST_QUERIES} queries, not {_torch.hint(n_queries)}"
        if _torch.surely(batch * ((heads * n_queries + 15) // 16) > _MOST_TILES):
            return f"it has over {_MOST_TILES} tiles, too many for one grid: split the batch"
        return base.why_no_matrix_product(target)

    def why_not_by_default(self, problem: LatentAttention, target: Target) -> str | None:
        return folding.why_too_small(problem)

    def why_by_default(self, problem: LatentAttention, target: Target) -> str:
        return folding.why_large_enough(problem)

    def tiles(self, problem: LatentAttention, target: Target) -> Sequence[Tile]:
        return tiles.tiles(problem, target)

    def apply(
        self, problem: LatentAttention, packs: Tensors, target: Target, tile: base.Tile
    ) -> Tensors:
        p, shape = problem, Tile(*tile) if tile else self.tiles(problem, target)[0]
        terms = [term.tensor for term in p.terms]
        edits, numbers = [int(term.edit) for term in p.terms], [term.number for term in p.terms]
        route = None
        is_shared = bool(terms) and all(term.shape[1] == 1 for term in terms)
        if is_shared and not _torch.surely(p.n_keys <= 2 * shape.keys):
            # One block of queries, which serves all of a sequence's tiles of rows.
            route = summary.of_problem(p, MOST_QUERIES, shape.keys)
        attended = _attend(
            folding.queries(p),
            p.latents[:, None],
            q_rotary=p.q_rotary,
            k_rotary=None if p.k_rotary is None else p.k_rotary[:, None],
            terms=terms,
            edits=edits,
            numbers=numbers,
            route=route,
            scale=p.scale,
            causal=p.causal,
            zero_empty_rows=p.zero_empty_rows,
            target_key=target.key,
            tile_sizes=list(shape),
        )
        return (folding.result(p, attended),)
