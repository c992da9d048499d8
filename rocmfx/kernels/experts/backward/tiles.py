"""Tile sizes for the gradients of experts.

Those for AMD were chosen by their machine code, and those for NVIDIA were timed on an H200.
"""

from typing import NamedTuple

from rocmfx.kernels.experts import tiles as forward
from rocmfx.targets import Target


class WeightTile(NamedTuple):
    """A tile of one expert's gradient."""

    rows: int
    columns: int
    """Along the axis that is contiguous."""
    step: int
    """The slots that one turn of the loop reads."""
    warps: int
    stages: int
    span: int
    """The most tiles that a workgroup makes. It loads for the next one while it stores the last."""


class Tile(NamedTuple):
    """A tile of the routed product, which gives the gradients of rows, and then a `WeightTile`."""

    rows: int
    outputs: int
    step: int
    warps: int
    stages: int
    weight_rows: int
    weight_columns: int
    weight_step: int
    weight_warps: int
    weight_stages: int
    weight_span: int


def parts(tile: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """For the routed product and for weights. Both are empty if `tile` is."""
    count = len(forward.Tile._fields)
    return tile[:count], tile[count:]


def product_tile(slots: int, experts: int, target: Target) -> forward.Tile:
    return forward.tiles(slots, experts, "nk", target, has_ids=False)[0]


def weight_tiles(target: Target) -> list[WeightTile]:
    if target.matrix_unit == "wmma":
        return [WeightTile(64, 64, 32, 4, 1, 1)]
    if target.matrix_unit == "mfma":
        return [WeightTile(128, 128, 32, 4, 2, 1)]
    if not target.warpgroups:
        return [WeightTile(128, 128, 32, 8, 3, 1)]
    return [WeightTile(128, 256, 32, 8, 5, 4), WeightTile(128, 256, 64, 8, 3, 4)]


def tiles(slots: int, experts: int, target: Target) -> list[Tile]:
    product = product_tile(slots, experts, target)
    return [Tile(*product, *each) for each in weight_tiles(target)]
