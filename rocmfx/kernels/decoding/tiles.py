"""Tiles for a decoding step. They start from those of plain attention."""

from typing import NamedTuple

from rocmfx import _triton
from rocmfx.kernels.attention import plan
from rocmfx.kernels.attention import tiles as attention_tiles
from rocmfx.kernels.attention.merge import MOST_SHARES
from rocmfx.kernels.attention.specialisation import padded
from rocmfx.kernels.decoding.sharing import JOBS
from rocmfx.targets import Target

# The most steps that one workgroup is offered. Timed on a cache that is still nearly empty, it
# could win with many more, and then lose as the cache fills.
_LONGEST_ALONE = 8


class Tile(NamedTuple):
    rows: int  # the query heads of a group, padded
    keys: int  # in one step
    warps: int
    stages: int  # buffers for K and for V
    splits: int  # workgroups that may share a row's keys


class Shape(NamedTuple):
    """What a tile depends on."""

    jobs: int  # sequences, times heads of K and V
    group: int
    n_keys: int
    size: int
    size_v: int
    slides: bool
    has_terms: bool


def largest_group(size: int) -> int:
    """The most query heads, of this size, that one workgroup has registers for."""
    return 32 if size <= 128 else 16


def default(shape: Shape, target: Target) -> Tile:
    return _trimmed(_first(shape, target), shape, target)


def _first(shape: Shape, target: Target) -> Tile:
    width = max(64, padded(shape.size), padded(shape.size_v))
    _, (_, keys, warps, stages) = attention_tiles.table_of(attention_tiles.TRITON, target)[width]
    if target.family == "rdna3":  # its WMMA holds each operand twice
        keys, warps = (16, 8) if width > 64 else (32, 4)
    is_unpipelined = shape.has_terms and target.copies == "direct" and _triton.VERSION < (3, 8)
    if shape.slides or is_unpipelined:  # a window's loads have to stay on their side of a barrier
        stages = 1
    held = keys * (padded(shape.size) + padded(shape.size_v)) * 2
    stages = max(1, min(stages, (target.shared_bytes - 2 * padded(shape.group) * width) // held))
    steps = -(-shape.n_keys // keys)
    splits = plan.shares_for(shape.jobs, steps, stages * held, target)
    splits = steps if _has_a_unit_for_each_step(shape, steps, target) else splits
    return Tile(padded(shape.group), keys, warps, stages, splits if shape.jobs <= JOBS else 1)


def _has_a_unit_for_each_step(shape: Shape, steps: int, target: Target) -> bool:
    """Inside a model that is quickest, though timed by itself it only draws with fewer shares."""
    fits = 0 < steps <= plan.MOST_SHORT_SHARES and shape.jobs * steps <= target.compute_units
    return fits and target.overlaps_launches


def _trimmed(tile: Tile, shape: Shape, target: Target) -> Tile:
    """Without buffers that no share can fill, which keep the kernels beside it from starting."""
    longest = max(-(-shape.n_keys // (tile.keys * tile.splits)), 1)
    return tile._replace(stages=min(tile.stages, longest)) if target.overlaps_launches else tile


def candidates(shape: Shape, target: Target) -> list[Tile]:
    """The default, then more shares and fewer, and one share, which needs no merge."""
    tile = _first(shape, target)
    steps, tiles = -(-shape.n_keys // tile.keys), [tile]
    is_settled = _has_a_unit_for_each_step(shape, steps, target)
    if shape.jobs <= min(JOBS, 2 * target.compute_units) and not is_settled:
        counts = min(2 * tile.splits, steps, MOST_SHARES), -(-tile.splits // 2)
        tiles += [tile._replace(splits=count) for count in counts]
    if steps <= _LONGEST_ALONE:
        tiles.append(tile._replace(splits=1))
        if target.family == "sm_90" and tile.keys == 64:
            stages = min(tile.stages, 2)
            tiles.append(tile._replace(keys=128, warps=8, stages=stages, splits=1))
    return list(dict.fromkeys(_trimmed(each, shape, target) for each in tiles))
