"""Summaries of masks: for each block of queries, the tiles of keys that are worth a visit.

A summary is int32 [B, H, blocks * (2 + tiles)], with a count of 1 wherever no mask varies.
Each block holds the count of plain tiles, the count of all tiles to visit, and then their numbers,
plain ones first. In a plain tile the masks change nothing, so kernels do not read them.

A tile is left out if, in each of its rows, the masks give minus infinity or lie at least `gap`
below that row's best. So a row that is hidden throughout by a finite value keeps all its tiles,
and gets the average that PyTorch gives it.
"""

import torch
from torch import Tensor

from rocmfx import _triton
from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels.attention import steps
from rocmfx.kernels.attention.specialisation import Specialisation, constants
from rocmfx.kernels.attention.views import View, broadcast_view, by_row, geometry, is_wide
from rocmfx.kernels.ops import launcher
from rocmfx.problems.attention import Attention
from rocmfx.problems.latent_attention import LatentAttention

_CHUNK = 32  # tiles that `_route` sorts at a time


def gap_for(dtype: torch.dtype) -> float:
    """How far below a row's best a mask must put a key, for that key to count as hidden.

    It is more than real scores differ by, and less than the lowest finite value, which masks use.
    """
    return 6e4 if dtype == torch.float16 else 1e8


@triton.jit
def _survey(
    Notes: tl.tensor, terms: tl.tuple, heads: int, n_queries: int, n_keys: int, S: tl.constexpr
) -> None:
    """Apply the masks to one tile of zero scores.

    For each row, it notes the highest result, and whether the masks change any score.
    """
    tiles, blocks = (n_keys + S.keys - 1) // S.keys, (n_queries + S.rows - 1) // S.rows
    job = tl.program_id(0)
    tile, block, flat = job % tiles, job // tiles % blocks, job // tiles // blocks
    row = tl.arange(0, S.rows)
    query = tl.minimum(block * S.rows + row, n_queries - 1)[:, None]
    key = tile * S.keys + tl.arange(0, S.keys)[None, :]
    read = steps.read_terms(terms, (flat // heads, flat % heads, query), key, n_keys, S)
    edits = steps.edited(tl.zeros((S.rows, S.keys), tl.float32), read, query, key, n_keys, S)
    edits = tl.where(edits == edits, edits, float("inf"))  # NaN must reach the result
    changed = edits != 0
    if not _fills_show(S.edits, S.numbers):
        ones = tl.full((S.rows, S.keys), 1, tl.float32)
        changed |= steps.edited(ones, read, query, key, n_keys, S) != 1
    notes = Notes + job.to(tl.int64) * (2 * S.rows) + row
    tl.store(notes, tl.max(edits, 1))
    tl.store(notes + S.rows, tl.max(changed.to(tl.float32), 1))


@triton.constexpr_function
def _fills_show(edits: tuple[int, ...], numbers: tuple[float, ...]) -> bool:
    """Whether a score that was replaced always differs from zero afterwards."""
    fills = [number for edit, number in zip(edits, numbers) if edit]
    return all(n == float("-inf") for n in fills) or (len(edits) == 1 and fills[0] != 0)


@triton.jit
def _read(
    Notes: tl.tensor, tile: tl.tensor, tiles: int, ROWS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """What `_survey` noted of these tiles: each row's highest score, and which tiles change."""
    notes, inside = Notes + tile[:, None] * (2 * ROWS) + tl.arange(0, ROWS), tile[:, None] < tiles
    changed = tl.max(tl.load(notes + ROWS, inside, 1.0), 1) != 0
    return tl.load(notes, inside, float("-inf")), changed


@triton.jit
def _route(
    Summary: tl.tensor,
    Notes: tl.tensor,
    tiles: int,
    gap: float,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Write one block's row of the summary: first its plain tiles, then the others to visit."""
    job = tl.program_id(0).to(tl.int64)
    Notes += job * tiles * (2 * ROWS)
    Summary += job * (tiles + 2)
    best, plain = tl.full((ROWS,), float("-inf"), tl.float32), 0
    for start in range(0, tiles, CHUNK):
        tile = start + tl.arange(0, CHUNK)
        highest, changed = _read(Notes, tile, tiles, ROWS)
        best = tl.maximum(best, tl.max(highest, 0))
        plain = append(Summary, plain, tile, ~changed)
    count = plain
    for start in range(0, tiles, CHUNK):
        tile = start + tl.arange(0, CHUNK)
        highest, changed = _read(Notes, tile, tiles, ROWS)
        faint = (highest == float("-inf")) | (best[None, :] - highest >= gap)
        count = append(Summary, count, tile, changed & (tl.min(faint.to(tl.int32), 1) == 0))
    close(Summary, plain, count)


@triton.jit
def close(Summary: tl.tensor, plain: tl.tensor, count: tl.tensor) -> None:
    """Write a list's counts."""
    tl.store(Summary, plain)
    tl.store(Summary + 1, tl.maximum(count, 1))  # pipelined kernels take at least one step
    tl.store(Summary + 2, 0, count == 0)


@triton.jit
def append(Summary: tl.tensor, count: tl.tensor, tile: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    """Add the chosen tiles to a list that holds `count`. Returns its new length."""
    tl.store(Summary + 1 + count + tl.cumsum(chosen.to(tl.int32), 0), tile, chosen)
    return count + tl.sum(chosen.to(tl.int32), 0)


def _allocate(
    terms: list[Tensor],
    edits: list[int],
    numbers: list[float],
    causal: bool,
    n_queries: int,
    n_keys: int,
    gap: float,
    rows: int,
    keys: int,
) -> Tensor:
    batch, heads = (next((x.shape[i] for x in terms if x.shape[i] != 1), 1) for i in (0, 1))
    # Blocks have no axis of their own, since whether that has size 1 would be guarded on.
    length = (n_queries + rows - 1) // rows * (2 + (n_keys + keys - 1) // keys)
    return terms[0].new_empty((batch, heads, length), dtype=torch.int32)


def summary_view(summary: Tensor | None, tiles: int) -> View:
    """The summary as a view [B, H, blocks], which points at the start of each block's row."""
    if summary is None:
        return ()
    return (*broadcast_view(summary)[:3], 2 + tiles if summary.shape[2] > 2 + tiles else 0)


@launcher("summarise_masks", _allocate)
def summarise(
    terms: list[Tensor],
    edits: list[int],
    numbers: list[float],
    causal: bool,
    n_queries: int,
    n_keys: int,
    gap: float,
    rows: int,
    keys: int,
) -> Tensor:
    summary = _allocate(terms, edits, numbers, causal, n_queries, n_keys, gap, rows, keys)
    batch, heads, blocks, tiles = *summary.shape[:2], -(-n_queries // rows), -(-n_keys // keys)
    rows = min(rows, 1 << (n_queries - 1).bit_length())
    geometries = list(map(geometry, terms))
    specialisation = Specialisation(
        rows=rows,
        keys=keys,
        edits=tuple(edits),
        numbers=tuple(numbers),
        by_row=by_row(geometries),
        causal=causal,
        ragged=n_keys % keys != 0,
        wide=any(map(is_wide, geometries)),
    )
    jobs = batch * heads * blocks
    notes = summary.new_empty((jobs * tiles, 2, rows), dtype=torch.float32)
    _triton.launch(
        _survey,
        (jobs * tiles,),
        notes,
        terms=tuple(map(broadcast_view, terms)),
        heads=heads,
        n_queries=n_queries,
        n_keys=n_keys,
        S=constants(specialisation),
        num_warps=8 if rows * keys > 4096 else 4,
    )
    _triton.launch(_route, (jobs,), summary, notes, tiles=tiles, gap=gap, ROWS=rows, CHUNK=_CHUNK)
    return summary


def of_problem(problem: Attention | LatentAttention, rows: int, keys: int) -> Tensor:
    """The summary of its masks, for tiles of this size. One block serves queries masked alike."""
    terms = [term.tensor for term in problem.terms]
    varies = problem.causal or any(term.shape[2] != 1 for term in terms)
    return summarise(
        terms,
        [int(term.edit) for term in problem.terms],
        [term.number for term in problem.terms],
        causal=problem.causal,
        n_queries=problem.q.shape[2] if varies else 1,
        n_keys=problem.n_keys,
        gap=gap_for(problem.q.dtype),
        rows=rows,
        keys=keys,
    )
