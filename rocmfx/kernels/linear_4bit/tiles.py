"""Tile sizes, and the order in which workgroups take their tiles."""

import functools
from typing import NamedTuple

import triton
import triton.language as tl

from rocmfx.targets import Target


class DotTile(NamedTuple):
    """For the Triton kernels."""

    m: int
    n: int
    k: int
    warps: int
    stages: int
    splits: int = 1


class WarpTile(NamedTuple):
    """For the Gluon kernel. Its warps form a grid, each taking 128 of K at a time."""

    m: int
    n: int
    warps_along_k: int
    warps_along_n: int
    stages: int
    splits: int = 1


# Each table goes from the largest M that a row serves to its tiles. The last row serves any M.
_DECODING: dict[str, dict[int, list[DotTile]]] = {
    "nvidia": {
        16: [DotTile(16, 64, 256, 4, 4)],
        32: [DotTile(32, 128, 128, 8, 4)],
        64: [DotTile(64, 128, 128, 8, 4)],
        128: [DotTile(128, 128, 128, 8, 3)],
    },
    "amd": {
        16: [DotTile(16, 64, 256, 4, 2), DotTile(16, 64, 128, 4, 2)],
        64: [DotTile(64, 64, 128, 4, 2)],
        128: [DotTile(128, 128, 64, 8, 2)],
    },
    "portable": {16: [DotTile(16, 64, 128, 4, 2)], 64: [DotTile(64, 64, 128, 4, 2)]},
}
_SCALED = {
    16: [DotTile(16, 64, 512, 4, 2), DotTile(16, 128, 256, 4, 2)],
    64: [DotTile(64, 64, 256, 4, 2), DotTile(64, 128, 256, 4, 2)],
    128: [DotTile(128, 128, 256, 4, 2), DotTile(128, 256, 256, 8, 2)],
}
_WARPS = {
    1: [WarpTile(1, 32, 4, 1, 3)],
    8: [WarpTile(8, 32, 4, 1, 3)],
    16: [WarpTile(16, 64, 2, 2, 4)],
    32: [WarpTile(32, 128, 2, 4, 3)],
    64: [WarpTile(64, 128, 2, 4, 3)],
}
_MOST_SPLITS = 8
_FEWEST_STEPS = 4


def _row(table: dict[int, list], m: int) -> list:
    return table[next((limit for limit in table if m <= limit), max(table))]


def _splits(tiles: int, steps: int, wanted: int) -> int:
    """As many as bring the workgroups near `wanted`, while each keeps a loop worth pipelining."""
    most = max(min(wanted // max(tiles, 1), steps // _FEWEST_STEPS, _MOST_SPLITS), 1)
    return -(-steps // -(-steps // most))  # none of them empty


def _split_dots(tiles: list[DotTile], m: int, n: int, k: int, target: Target) -> list[DotTile]:
    wanted = 2 * target.compute_units
    return [
        tile._replace(splits=_splits(-(-m // tile.m) * -(-n // tile.n), -(-k // tile.k), wanted))
        for tile in tiles
    ]


@functools.lru_cache(4096)
def for_decoding(m: int, n: int, k: int, target: Target) -> list[DotTile]:
    family = "amd" if target.name.startswith(("gfx9", "gfx125")) else "portable"
    return _split_dots(
        _row(_DECODING["nvidia" if target.name == "sm_90" else family], m), m, n, k, target
    )


@functools.lru_cache(4096)
def for_scaled(m: int, n: int, k: int, target: Target) -> list[DotTile]:
    return _split_dots(_row(_SCALED, m), m, n, k, target)


@functools.lru_cache(4096)
def for_warps(m: int, n: int, k: int, target: Target) -> list[WarpTile]:
    found = []
    for tile in _row(_WARPS, m):
        wanted = target.compute_units * (4 if m <= 8 else 2 if m <= 16 else 1)
        steps = -(-k // (128 * tile.warps_along_k))
        found.append(
            tile._replace(splits=_splits(-(-m // tile.m) * -(-n // tile.n), steps, wanted))
        )
    return found


@triton.jit
def corner(
    N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, CHIPLETS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first row and column of this workgroup's tile.

    Workgroups are dealt to chiplets in turn, so each chiplet is given a run of neighbouring tiles.
    Those go down eight tiles of M at a time, and so share both operands in its L2 cache.
    """
    DOWN: tl.constexpr = 8
    ACROSS: tl.constexpr = (N + BN - 1) // BN
    tile, count = tl.program_id(0), tl.num_programs(0)
    if CHIPLETS > 1:
        chiplet = tile % CHIPLETS
        start = chiplet * (count // CHIPLETS) + tl.minimum(chiplet, count % CHIPLETS)
        tile = start + tile // CHIPLETS
    band, place = tile // (DOWN * ACROSS) * DOWN, tile % (DOWN * ACROSS)
    height = tl.minimum(count // ACROSS - band, DOWN)
    return (band + place % height).to(tl.int64) * BM, place // height * BN
