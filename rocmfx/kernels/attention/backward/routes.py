"""Transposed summaries: for each tile of keys, the blocks of queries that are worth a visit.

They have the form that `summary.py` gives, with queries and keys exchanged. The query heads that
share K and V share a list too: it has the blocks that any of them visits.
"""

from torch import Tensor

from rocmfx import _triton
from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels.attention import steps, summary
from rocmfx.kernels.ops import launcher
from rocmfx.problems.attention import Attention

_BLOCKS, _ENTRIES = 64, 32  # of a summary, which are searched at a time


@triton.jit
def _transpose(
    Transposed: tl.tensor,
    given: tl.tuple,
    heads: int,
    group: int,
    blocks: int,
    tiles: int,
    BLOCKS: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    """Write one tile's list. The first round adds its plain blocks, and the second the others."""
    job = tl.program_id(0)
    tile, head, batch = job % tiles, job // tiles % heads, job // tiles // heads
    Transposed += job.to(tl.int64) * (2 + blocks)
    chunks = (blocks + BLOCKS - 1) // BLOCKS
    plain, count = 0, 0
    for turn in range(2 * chunks):
        block = turn % chunks * BLOCKS + tl.arange(0, BLOCKS)
        visits, plain_visits = tl.zeros((BLOCKS,), tl.int32), tl.zeros((BLOCKS,), tl.int32)
        for member in range(group):
            route = steps.route_of(given, batch, head * group + member, block)
            n_plain, n_all = (
                tl.load(route, block < blocks, 0),
                tl.load(route + 1, block < blocks, 0),
            )
            for start in range(0, tl.max(n_all, 0), ENTRIES):
                entry = start + tl.arange(0, ENTRIES)[None, :]
                found = tl.load(route[:, None] + 2 + entry, entry < n_all[:, None], -1) == tile
                visits += tl.sum(found.to(tl.int32), 1)
                plain_visits += tl.sum((found & (entry < n_plain[:, None])).to(tl.int32), 1)
        is_first = turn < chunks
        chosen = (visits > 0) & ((plain_visits == group) == is_first)
        count = summary.append(Transposed, count, block, chosen)
        plain = tl.where(is_first, count, plain)
    summary.close(Transposed, plain, count)


def _allocate(given: Tensor, group: int, blocks: int, tiles: int) -> Tensor:
    return given.new_empty((given.shape[0], given.shape[1] // group, tiles * (2 + blocks)))


@launcher("transpose_summary", _allocate)
def transpose(given: Tensor, group: int, blocks: int, tiles: int) -> Tensor:
    """Each `group` of its heads becomes one."""
    transposed = _allocate(given, group, blocks, tiles)
    batch, heads, _ = transposed.shape
    _triton.launch(
        _transpose,
        (batch * heads * tiles,),
        transposed,
        given=summary.summary_view(given, tiles),
        heads=heads,
        group=group,
        blocks=blocks,
        tiles=tiles,
        BLOCKS=_BLOCKS,
        ENTRIES=_ENTRIES,
    )
    return transposed


def by_key(problem: Attention, keys: int, rows: int) -> Tensor:
    """The transposed summary of its masks, for tiles of this size."""
    given = summary.of_problem(problem, rows, keys)
    blocks, tiles = (problem.q.shape[2] + rows - 1) // rows, (problem.n_keys + keys - 1) // keys
    return transpose(given, 1 if given.shape[1] == 1 else problem.group, blocks, tiles)
