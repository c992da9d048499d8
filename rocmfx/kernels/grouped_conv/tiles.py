"""Tile sizes for each target."""

from typing import NamedTuple

from rocmfx.kernels.grouped_conv.layer import Layer
from rocmfx.targets import Target


class MergedTile(NamedTuple):
    channels: int  # groups are merged until a block is this wide
    blocks: int
    patches: int
    columns: int
    rows: int
    warps: int
    stages: int


class DepthwiseTile(NamedTuple):
    vector: int  # channels in a thread
    columns: int
    rows: int
    warps: int
    stages: int


class StreamedTile(NamedTuple):
    channels: int
    block_in: int
    pixels: int
    warps: int
    stages: int


class PlanarTile(NamedTuple):
    warps: int


MOST_DEPTHWISE_TAPS = 49


def most_merged_taps(group_width: int) -> int:
    return 49 if group_width <= 16 else 25 if group_width <= 32 else 9


def merged(layer: Layer, shape: tuple[int, ...], target: Target) -> list[MergedTile]:
    return [MergedTile(16, 4, 16, 2, 14, 4, 3)]


def depthwise(layer: Layer, shape: tuple[int, ...], target: Target) -> list[DepthwiseTile]:
    return [DepthwiseTile(2, 4, 14, 4, 0)]


def streamed(layer: Layer, shape: tuple[int, ...], target: Target) -> list[StreamedTile]:
    return [StreamedTile(16, 64, 128, 4, 3)]


def planar(layer: Layer, shape: tuple[int, ...], target: Target) -> list[PlanarTile]:
    return [PlanarTile(4)]


TABLES = {"merged": merged, "depthwise": depthwise, "streamed": streamed, "planar": planar}
