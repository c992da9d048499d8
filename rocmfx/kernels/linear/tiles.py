"""Tile sizes for the few-row GEMM."""

from typing import NamedTuple

from rocmfx.targets import Target

FEW_ROWS = 64
"""Up to here the product is bound by reading the weight. Beyond it the vendor's GEMM wins."""


class GemmTile(NamedTuple):
    rows: int
    """Of x. 1 multiplies on the vector unit, and from 16 on the matrix unit does."""
    outputs: int
    depth: int
    """The stretch of K that one step of the loop reads."""
    slices: int
    """The parts of `depth` that separate waves sum."""
    splits: int
    """The parts of K that separate workgroups sum."""
    warps: int
    stages: int
    pdl: int = 1


def tiles(rows: int, outputs: int, depth: int, shuffled: bool, target: Target) -> list[GemmTile]:
    if rows > FEW_ROWS:
        return [GemmTile(128, 64, 64, 1, 1, 4, 2)]
    block = 16 if rows <= 16 else 32 if rows <= 32 else 64
    if rows == 1 and not shuffled:
        return [GemmTile(1, 2, 2048, 1, 1, 4, 1), GemmTile(16, 16, 512, 4, 1, 4, 4)]
    if target.vendor == "nvidia" and rows <= 16:
        return [GemmTile(16, 16, 512, 4, 1, 4, 4), GemmTile(16, 32, 256, 4, 1, 4, 3)]
    return [GemmTile(block, 32, 256, 4, 1, 4, 2)]
