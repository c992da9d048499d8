"""What the gate on AMD machine code needs to know of grouped convolution."""

import functools
import random
from collections.abc import Hashable, Iterator
from itertools import product
from typing import Any

from rocmfx.kernels.base import Tile
from rocmfx.kernels.gate_rules import META, WIDE, GateRules, any_size
from rocmfx.kernels.grouped_conv.examples import random_problem
from rocmfx.kernels.grouped_conv.tiles import DepthwiseTile, MergedTile, PlanarTile, padded
from rocmfx.problems.grouped_conv import GroupedConv
from rocmfx.strided import has_channels_last
from rocmfx.targets import Target


def _sweep() -> Iterator[tuple[Hashable, GroupedConv]]:
    filters = (7, 7), (5, 5), (3, 3), (1, 1), (1, 49), (1, 31), (1, 9), (1, 4), (1, 2)
    kinds = (64, 8), (32, 8), (16, 16), (16, 2), (16, 1), (1, 128), (1, 63)  # width, groups
    for taps, (width, groups), stride, last, side in product(
        filters, kinds, (2, 1), (True, False), (56, 32, 1)
    ):
        shape = 8, width * groups, side if taps[0] == taps[1] else 1, side
        steps = stride if shape[2] > 1 else 1, stride
        fields: dict[str, Any] = {"channels_last": last, "stride": steps, "activation": "silu"}
        problem = random_problem(META, shape, groups, taps, bias=True, **fields)
        yield (padded(width), stride if side > 1 else 1, has_channels_last(problem.x)), problem


def _tile_class(tile: Tile) -> Hashable:
    return tile._replace(rows=0) if isinstance(tile, MergedTile | DepthwiseTile) else tile


def _why_narrow(function: str, problem: GroupedConv, tile: Tile, target: Target) -> str | None:
    if isinstance(tile, PlanarTile):
        if problem.x.shape[3] % WIDE:
            return "rows do not start on 16-byte boundaries"
        return "each tap is one element, and LLVM trims the outer loads to the halo that is used"
    if not has_channels_last(problem.x):
        return "channels are not adjacent, and a tap's window of a row starts at any element"
    if problem.x.shape[1] % WIDE:
        return "pixels do not start on 16-byte boundaries"
    if isinstance(tile, DepthwiseTile):
        too_few = tile.vector < WIDE
        return "a lane keeps its channels' filters, and has no room for eight" if too_few else None
    if isinstance(tile, MergedTile):
        too_few = tile.patches < 32 and not target.is_rdna
        return "16 patches, which keep the sums small, are 64 bits a lane" if too_few else None
    if problem.group_in < 16:
        return "narrow groups' weights are gathered one by one into a block-diagonal matrix"
    return None


def _random_problem(rng: random.Random) -> GroupedConv:
    size = functools.partial(any_size, rng)
    groups, is_flat, side, step = size(128), rng.random() < 0.3, size(7), size(2)
    shape = 2, groups * rng.choice([1, size(80)]), 1 if is_flat else size(64), size(64)
    taps, is_last = (1, size(64)) if is_flat else (side, side), rng.random() < 0.6
    return random_problem(META, shape, groups, taps, stride=(step, step), channels_last=is_last)


GATE = GateRules(
    sweep=_sweep, tile_class=_tile_class, why_narrow=_why_narrow, random_problem=_random_problem
)
