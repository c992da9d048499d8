"""How a flash kernel divides its work, and what it is specialised for."""

import functools
from typing import Any, NamedTuple

from rocmfx import targets
from rocmfx.kernels.attention import merge
from rocmfx.kernels.attention.specialisation import Specialisation, Tile, constants, padded
from rocmfx.kernels.attention.views import Geometry, alignment, by_row, is_wide
from rocmfx.targets import Target

FEW_QUERIES = 16
MOST_SHORT_SHARES = 32
"""A share of the keys costs a start-up and a merge, so past this many each has to be longer."""
_CACHED_BYTES = 2**24  # of K and V, for the heads that run at the same time
_MOST_RESIDENT = 4  # workgroups on a compute unit


class Request(NamedTuple):
    """All that a plan depends on. The fields without a comment are those of the problem."""

    q: Geometry
    k: Geometry
    v: Geometry
    out_strides: tuple[int, ...]
    terms: tuple[Geometry, ...]
    sinks: tuple[Geometry, ...]  # one or none
    edits: tuple[int, ...]
    numbers: tuple[float, ...]
    pages: int  # for each sequence, and 0 where K and V are not paged
    flipped: bool  # the scale may not be positive
    capped: bool  # the scores have a soft cap
    causal: bool
    zero_empty_rows: bool
    heads_per_tile: int
    target: str  # a `Target.key`
    tile: tuple[int, ...]


class Plan(NamedTuple):
    grid: tuple[int, int]  # jobs, and shares of each job's keys
    steps: int  # tiles of keys
    sizes: tuple[int, ...]  # as in `flash.Arguments`
    constants: Any  # those of a `Specialisation`
    target: Target
    tile: Tile


@functools.lru_cache(maxsize=256)  # every layer of a model asks for the same plan
def make_plan(request: Request) -> Plan:
    """A job is one tile of rows. Where there are too few jobs, each is split along its keys."""
    q, k, v, heads_per_tile = request.q, request.k, request.v, request.heads_per_tile
    target, tile = targets.of_key(request.target), Tile(*request.tile)
    (batch, heads, n_queries, size), (_, kv_heads, page, size_v) = q[0], v[0]
    n_keys, group = page * (request.pages or 1), heads // kv_heads
    jobs = batch * (heads // heads_per_tile) * -(-n_queries * heads_per_tile // tile.rows)
    steps, shares = -(-n_keys // tile.keys), 1
    if n_queries <= FEW_QUERIES and tile.rows <= 64:
        held = tile.stages * tile.keys * (padded(size) + padded(size_v)) * 2
        shares = shares_for(jobs, steps, held, target)
    out = (batch, heads, n_queries, size_v), request.out_strides, 2
    specialisation = Specialisation(
        rows=tile.rows,
        keys=tile.keys,
        edits=request.edits,
        numbers=request.numbers,
        by_row=by_row(request.terms),
        causal=request.causal,
        ragged=n_keys % tile.keys != 0,
        wide=any(map(is_wide, (q, k, v, out, *request.terms, *request.sinks))),
        size=size,
        size_v=size_v,
        width=padded(size),
        width_v=padded(size_v),
        heads_per_tile=heads_per_tile,
        page=page if request.pages else 0,
        align=alignment((q, k, v, out)),
        split=shares > 1,
        overlaps=shares > 1 and target.overlaps_launches,
        flipped=request.flipped,
        capped=request.capped,
        zero_empty_rows=request.zero_empty_rows,
        native_tanh=target.native_tanh,
        native_bf16=target.native_bf16,
        loads_transposed=target.copies == "direct",
        chiplets=target.chiplets,
    )
    together = heads_together(2 * n_keys * (size + size_v) / group, target)
    sizes = batch, heads, group, n_queries, n_keys, together
    return Plan((jobs, shares), steps, sizes, constants(specialisation), target, tile)


def heads_together(read: float, target: Target) -> int:
    """How many heads run at the same time, if each brings `read` bytes into the cache."""
    run = target.chiplets if 8 % target.chiplets else 8  # which the chiplets share evenly
    return max(min(int(_CACHED_BYTES / read), 32) // run, 1) * run


def shares_for(jobs: int, steps: int, held: int, target: Target) -> int:
    """Among how many workgroups to split each job's keys, so as to fill the GPU once.

    `held` is the bytes of shared memory that one workgroup takes.
    """
    resident = target.shared_bytes // held
    wanted = min(max(resident, 1), _MOST_RESIDENT) * target.compute_units // jobs
    worthwhile = max(min(steps // 2, MOST_SHORT_SHARES), steps // 4)
    return max(1, min(wanted, worthwhile, merge.MOST_SHARES))
