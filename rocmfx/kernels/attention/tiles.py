"""Tile sizes, by architecture and by the wider of the two head sizes.

Those for sm_90 were timed. Those for AMD are the largest that compile without spills and leave
two waves on each SIMD. Where 64 lanes have 32 rows, they use the 32x32 matrix instruction, which
reads half as much of LDS for the same work as the 16x16. On RDNA a lane has only 256
registers, so a wave has 16 rows, and heads of 256 divide the result's columns among waves.
"""

from rocmfx import _torch, _triton
from rocmfx.kernels.attention import rules
from rocmfx.kernels.attention.specialisation import Tile
from rocmfx.problems.attention import Attention
from rocmfx.targets import Target

Table = dict[int, tuple[Tile, Tile]]
"""The widest head that a row serves -> a tile for many queries, and one for a few."""

_PORTABLE: Table = {
    64: (Tile(64, 32, 4, 2), Tile(16, 32, 4, 2)),
    128: (Tile(64, 32, 4, 2), Tile(16, 32, 4, 2)),
    256: (Tile(32, 16, 4, 2), Tile(16, 16, 4, 2)),
}

_IS_NEW = _triton.VERSION >= (3, 8)  # older compilers need more registers, so a wave gets less

TRITON: dict[str, Table] = {
    "gfx90a": {
        64: (Tile(128, 64, 4, 1), Tile(16, 64, 4, 1)),
        128: (Tile(128, 32, 4, 1), Tile(16, 64, 4, 1)),
        256: (Tile(64, 16, 4, 1), Tile(16, 32, 4, 1)),
    },
    "gfx942": {
        64: (Tile(128, 64, 4, 1), Tile(16, 64, 4, 1)),
        128: (Tile(128, 32, 4, 2), Tile(16, 64, 4, 1)),
        256: (Tile(64, 16, 4, 1), Tile(16, 32, 4, 1)),
    },
    "gfx950": {
        64: (Tile(128, 64, 4, 2), Tile(16, 64, 4, 2)),
        128: (Tile(128, 64 if _IS_NEW else 32, 4, 2), Tile(16, 64, 4, 2)),
        256: (Tile(64, 16, 4, 2), Tile(16, 32, 4, 2)),
    },
    "gfx1250": {
        64: (Tile(128, 32, 8, 2), Tile(16, 64, 4, 2)),
        128: (Tile(128, 32, 8, 2), Tile(16, 64, 4, 2)),
        256: (Tile(128, 32, 8, 2), Tile(16, 32, 4, 2)),
    },
    "rdna3": {
        64: (Tile(64, 32, 4, 1), Tile(16, 64, 4, 1)),
        128: (Tile(64, 16, 4, 1), Tile(16, 32, 8, 1)),
        256: (Tile(16, 16, 4, 1), Tile(16, 16, 4, 1)),
    },
    "rdna4": {
        64: (Tile(128, 64, 8, 1), Tile(16, 64, 4, 1)),
        128: (Tile(128, 32, 8, 1), Tile(16, 32, 4, 1)),
        256: (Tile(64, 16, 4 if _IS_NEW else 8, 1), Tile(16, 16, 4, 1)),
    },
    "sm_90": {
        64: (Tile(128, 64, 8, 3), Tile(16, 64, 4, 3)),
        128: (Tile(128, 64, 8, 3), Tile(16, 64, 4, 3)),
        256: (Tile(128, 64, 8, 2), Tile(16, 32, 4, 3)),
    },
}

GLUON: dict[str, Table] = {
    "gfx942": {
        64: (Tile(128, 64, 4, 1), Tile(16, 64, 4, 1)),
        128: (Tile(128, 32, 4, 1), Tile(16, 32, 4, 1)),
        256: (Tile(64, 16, 4, 1), Tile(16, 32, 8, 1)),
    },
    "gfx950": {
        64: (Tile(128, 64, 4, 2), Tile(16, 64, 4, 2)),
        128: (Tile(128, 64 if _IS_NEW else 32, 4, 2), Tile(16, 64, 4, 2)),
        256: (Tile(64, 32, 4, 2), Tile(16, 32, 4, 2)),
    },
    "gfx1250": {
        64: (Tile(128, 64, 4, 2), Tile(16, 64, 4, 2)),
        128: (Tile(128, 32, 4, 2), Tile(16, 64, 4, 2)),
        256: (Tile(128, 32, 8, 2), Tile(16, 32, 4, 2)),
    },
    "rdna3": {
        64: (Tile(128, 64 if _IS_NEW else 32, 8, 1), Tile(16, 64, 4, 1)),
        128: (Tile(128, 32, 8, 1), Tile(16, 32, 8, 1)),
        256: (Tile(64 if _IS_NEW else 32, 16, 8, 1), Tile(16, 16, 4, 1)),
    },
    "rdna4": {
        64: (Tile(128, 64, 8, 1), Tile(16, 64, 4, 1)),
        128: (Tile(128, 32, 8, 1), Tile(16, 32, 4, 1)),
        256: (Tile(64, 32 if _IS_NEW else 16, 8, 1), Tile(16, 32, 8, 1)),
    },
    "sm_90": {
        64: (Tile(128, 64, 8, 2), Tile(16, 128, 4, 2)),
        128: (Tile(128, 64, 8, 2), Tile(16, 64, 4, 2)),
        256: (Tile(64, 32, 4, 2), Tile(16, 32, 4, 2)),
    },
}

SHORT = Tile(64, 64, 4, 2)
"""For Triton on sm_90, where sequences are short or a mask leaves a narrow band."""

HOPPER = {64: Tile(128, 128, 4, 3), 128: Tile(128, 128, 4, 2), 256: Tile(128, 64, 4, 2)}


def width_of(problem: Attention) -> int:
    return next(n for n in (64, 128, 256) if problem.q.shape[3] <= n and problem.v.shape[3] <= n)


def table_of(tables: dict[str, Table], target: Target) -> Table:
    return tables.get(target.family, _PORTABLE)


def pick(tables: dict[str, Table], problem: Attention, target: Target) -> Tile:
    width = width_of(problem)
    many, few = table_of(tables, target)[width]
    if not rules.is_decoding(problem):
        if target.is_rdna and rules.term_bytes(problem):
            is_full = target.family == "rdna3" and many.keys == 64
            if is_full or not rules.has_aligned_terms(problem):
                return _with_fewer_scores(many, width)
        needs_room = tables is TRITON and target.vendor == "amd" and problem.terms
        return _with_room(many, problem, target) if needs_room else many
    rows = problem.q.shape[2] * rules.heads_per_tile(problem)
    return few._replace(rows=32) if width < 256 and _torch.surely(rows > 16) else few


def _with_fewer_scores(tile: Tile, width: int) -> Tile:
    """The tile, changed to leave RDNA registers for masks and biases, unaligned ones above all."""
    return tile._replace(keys=max(tile.keys // 2, 16), warps=8 if width == 256 else tile.warps)


def _with_room(tile: Tile, problem: Attention, target: Target) -> Tile:
    """The tile, changed to leave registers for masks and biases. For Triton's kernel on AMD."""
    width, term_bytes = width_of(problem), rules.term_bytes(problem)
    is_tall = tile.side(target) == 32
    if not is_tall and tile.rows * width < 128 * 256:
        return tile
    if width == 128:
        tile = tile._replace(keys=32)
    if term_bytes <= 2 and rules.has_aligned_terms(problem) and (_IS_NEW or problem.sinks is None):
        return tile
    # Twice the waves have 16 rows each, and so half the terms.
    return tile._replace(warps=2 * tile.warps if is_tall and term_bytes else tile.warps, stages=1)
