"""Tile sizes, and the order in which workgroups take their tiles."""

import functools
from typing import NamedTuple, TypeVar

from rocmfx import _triton
from rocmfx._triton.triton_language import tl, triton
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
    """For the staged kernel. Its warps form a grid, each taking 128 of K at a time."""

    m: int
    n: int
    warps_along_k: int
    warps_along_n: int
    stages: int
    splits: int = 1

    @property
    def turn(self) -> int:
        """How much of K its loop takes at a time."""
        return 128 * self.warps_along_k


class DirectTile(NamedTuple):
    """For the direct kernel. Each wave takes all of the tile's rows, and 128 of K at a time."""

    m: int
    n: int
    waves: int
    steps_ahead: int
    splits: int = 1

    @property
    def turn(self) -> int:
        """How much of K its loop takes at a time."""
        return 128 * self.waves * self.steps_ahead


T = TypeVar("T", DotTile, WarpTile, DirectTile)

_IS_NEW = _triton.VERSION >= (3, 8)  # older compilers need more registers

# Each table goes from the largest M that a row serves to its tiles. The last row serves any M.
# Those for sm_90 were timed on an H200. The others were chosen by their machine code.
_DECODING = {
    "sm_90 mxfp4": {
        16: [DotTile(16, 64, 256, 4, 4)],
        32: [DotTile(32, 64, 256, 4, 4)],
        64: [DotTile(64, 64, 256, 4, 3)],
        128: [DotTile(128, 128, 128, 4, 4)],
        256: [DotTile(256, 128, 128, 8, 3)],
    },
    "sm_90": {
        16: [DotTile(16, 64, 128, 4, 4)],
        64: [DotTile(64, 64, 64, 4, 4)],
        128: [DotTile(128, 64, 64, 4, 3)],
        256: [DotTile(256, 128, 64, 8, 3)],
    },
    "instinct": {
        16: [DotTile(16, 64, 128, 4, 2)],
        64: [DotTile(64, 64, 128, 4, 2)],
        128: [DotTile(128, 128, 64, 8, 2)],
    },
    # With one stage, Triton has both halves of an RDNA 3 wave decode the same weights. With two,
    # it leaves x unswizzled in LDS. Only a timing can say which costs more.
    "rdna3": {
        16: [DotTile(16, 64, 64, 4, 2), DotTile(16, 64, 64, 4, 1)],
        64: [DotTile(64, 64, 64, 4, 2), DotTile(64, 64, 64, 4, 1)],
        128: [DotTile(128, 64, 64, 8, 2)],
    },
    "rdna4": {
        16: [DotTile(16, 64, 128, 4, 1)],
        64: [DotTile(64, 64, 64, 4, 1)],
        128: [DotTile(128, 128, 64, 8, 1)],
    },
    "portable": {16: [DotTile(16, 64, 128, 4, 2)], 64: [DotTile(64, 64, 128, 4, 2)]},
}
_SCALED = {
    16: [DotTile(16, 64, 512, 4, 2), DotTile(16, 128, 256, 4, 2)],
    64: [DotTile(64, 64, 256, 4, 2), DotTile(64, 128, 256, 4, 2)],
    128: [DotTile(128, 128, 256, 4, 2), DotTile(128, 256, 256, 8, 2)],
}
_STAGED = {
    1: [WarpTile(1, 64, 4, 1, 3), WarpTile(1, 32, 4, 1, 4), WarpTile(1, 16, 8, 1, 4)],
    8: [WarpTile(8, 32, 4, 1, 3)],
    16: [WarpTile(16, 64, 4, 1, 3), WarpTile(16, 64, 4, 2, 3)],
    32: [WarpTile(32, 128, 4, 2, 3)],
    64: [WarpTile(64, 128, 2, 4, 4)],
}
_STAGED_NARROW = {  # not timed: for layers too narrow to fill the GPU with those, unless split
    1: [WarpTile(1, 16, 8, 1, 4)],
    8: [WarpTile(8, 16, 8, 1, 3)],
    16: [WarpTile(16, 32, 4, 1, 3), WarpTile(16, 32, 8, 1, 3)],
}
_ONE_MXFP4_ROW = {  # by the outputs for each multiprocessor, and timed on an H100
    8: [],
    16: [WarpTile(1, 16, 8, 1, 4)],
    32: [WarpTile(1, 32, 8, 1, 4)],
    48: [WarpTile(1, 16, 8, 1, 4)],
    96: [WarpTile(1, 32, 4, 1, 4)],
    128: [WarpTile(1, 64, 4, 2, 3)],
    256: [WarpTile(1, 32, 4, 1, 3)],
}
_DIRECT_RDNA3 = {  # where a lane holds twice as much of x
    4: [DirectTile(16, 16, 4, 2), DirectTile(16, 32, 4, 1)],
    16: [DirectTile(16, 32, 4, 1), DirectTile(16, 16, 4, 2)],
    32: [DirectTile(32, 16, 4, 1)],
}
_DIRECT = {
    "nvidia": {8: [DirectTile(8, 16, 4, 2)], 16: [DirectTile(16, 32, 4, 1)]},
    "amd": {
        4: [DirectTile(16, 16, 4, 2), DirectTile(16, 32, 4, 2)],
        16: [DirectTile(16, 32, 4, 2), DirectTile(16, 64, 4, 1)],
        32: [DirectTile(32, 32, 4, 1)],
    },
    "rdna3": _DIRECT_RDNA3 if _IS_NEW else {16: [DirectTile(16, 16, 4, 1)]},
    "rdna4": {
        4: [DirectTile(16, 16, 4, 2), DirectTile(16, 32, 4, 2)],
        16: [DirectTile(16, 32, 4, 2), DirectTile(16, 16, 4, 2)],
        32: [DirectTile(32, 32, 4, 1)],
    },
}
_MOST_SPLITS = 8
_FEWEST_STEPS = 4
_WARPS_A_UNIT = 16


def _row(table: dict[int, list[T]], m: int) -> list[T]:
    return table[next((limit for limit in table if m <= limit), max(table))]


def _split(tile: T, m: int, n: int, steps: int, workgroups: int, unrolled: int = 1) -> T:
    """Split K as far as one wave of `workgroups` allows, while each keeps a useful loop."""
    count = max(-(-m // tile.m) * -(-n // tile.n), 1)
    most = max(min(workgroups // count, steps // _FEWEST_STEPS, _MOST_SPLITS), 1)
    turns = -(-steps // unrolled)
    return tile._replace(splits=-(-turns // -(-turns // most)))  # none of them empty


def _split_dots(tiles: list[DotTile], m: int, n: int, k: int, target: Target) -> list[DotTile]:
    return [
        _split(tile, m, n, -(-k // tile.k), target.compute_units * (2 if tile.m <= 64 else 1))
        for tile in tiles
    ]


@functools.lru_cache(4096)
def for_decoding(m: int, n: int, k: int, is_mxfp4: bool, target: Target) -> list[DotTile]:
    family = "instinct" if target.lanes == 64 or target.family == "gfx1250" else "portable"
    if target.is_rdna:
        family = target.family
    elif target.family == "sm_90":
        family = "sm_90 mxfp4" if is_mxfp4 and k % 128 == 0 else "sm_90"
    return _split_dots(_row(_DECODING[family], m), m, n, k, target)


@functools.lru_cache(4096)
def for_scaled(m: int, n: int, k: int, target: Target) -> list[DotTile]:
    return _split_dots(_row(_SCALED, m), m, n, k, target)


def _split_staged(tile: WarpTile, m: int, n: int, k: int, target: Target) -> WarpTile:
    depth = 128 * tile.warps_along_k
    nbytes = tile.stages * depth * (2 * tile.m + tile.n * 9 // 16)
    warps = tile.warps_along_k * tile.warps_along_n
    resident = min(target.shared_bytes // nbytes, _WARPS_A_UNIT // warps)
    return _split(tile, m, n, -(-k // depth), resident * target.compute_units)


@functools.lru_cache(4096)
def for_staged(m: int, n: int, k: int, target: Target) -> list[WarpTile]:
    found = [_split_staged(tile, m, n, k, target) for tile in _row(_STAGED, m)]
    return sorted(found, key=lambda tile: tile.splits > 1)[:2]


def for_even_spread(m: int, n: int, target: Target) -> list[WarpTile]:
    """The staged kernel's tile that gives every multiprocessor the same work, if one is known."""
    return _row(_ONE_MXFP4_ROW, -(-n // target.compute_units)) if m == 1 else []


@functools.lru_cache(4096)
def for_staged_whole(m: int, n: int, k: int, target: Target) -> list[WarpTile]:
    """Tiles that take all of K: first those that fill the GPU so, then the narrowest."""
    known = [*dict.fromkeys(_row(_STAGED, m) + _row(_STAGED_NARROW, m))]
    filling = [tile for tile in known if _split_staged(tile, m, n, k, target).splits == 1]
    return [*dict.fromkeys(filling[:2] + known[::-1])][:3]


@functools.lru_cache(4096)
def for_direct(m: int, n: int, k: int, target: Target) -> list[DirectTile]:
    is_crowded = target.family == "gfx90a" and not _IS_NEW  # 64 outputs leave one wave
    return [
        _split(tile, m, n, -(-k // (128 * tile.waves)), 4 * target.compute_units, tile.steps_ahead)
        for tile in _row(_DIRECT[target.family if target.is_rdna else target.vendor], m)
        if tile.n < 64 or not is_crowded
    ]


@functools.lru_cache(4096)
def for_direct_whole(m: int, n: int, k: int, is_mxfp4: bool, target: Target) -> list[DirectTile]:
    """Tiles that take all of K. Wide ones are preferred, as each workgroup reads all of x.

    A layer too narrow to fill the GPU with them gets more workgroups, of more waves.
    """
    usual = sorted(for_direct(m, n, k, target), key=lambda tile: -tile.n)
    if target.is_rdna and not is_mxfp4:  # which has no registers for wide tiles with a long queue
        usual = [tile._replace(steps_ahead=1) if tile.n > 16 else tile for tile in usual]
    narrow = usual[-1]._replace(n=16, waves=8, splits=1)
    filling = [tile for tile in usual if tile.splits == 1]
    if filling and filling[0].n == 16 and target.vendor == "nvidia":  # its table has no wider one
        filling.append(filling[0]._replace(n=32, steps_ahead=1))
    return filling or [narrow, *(tile._replace(splits=1) for tile in usual[::-1])]


def whole_first(whole: list[T], usual: list[T]) -> list[T]:
    """For a product with more to do. A split one needs a launch to finish, but may still win."""
    return whole + usual[:1] if usual[0].splits > 1 else whole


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
