"""Tile sizes of the backward kernels for each target.

NVIDIA's were timed on an H200. AMD's were chosen by their machine code, as the forward's were.
"""

from collections.abc import Callable
from typing import NamedTuple

from rocmfx import _triton
from rocmfx.kernels.grouped_conv import tiles
from rocmfx.kernels.grouped_conv.layer import Layer
from rocmfx.kernels.grouped_conv.tiles import Shape, ceil
from rocmfx.targets import Target

NEITHER, INPUT, WEIGHT = range(3)
_PATCHES = 16  # of a program of the input's gradient


class DepthwiseTile(NamedTuple):
    """For the weight's gradient. The input's takes the default of its own table."""

    taps: int  # the most whose sums a lane keeps
    vector: int  # channels in a thread
    columns: int
    warps: int
    stages: int  # 0 loads the next row into registers; more is Triton's pipelining
    waves: int  # the warps to give each compute unit
    library: int = NEITHER  # which gradient is left to the vendor's library


class MergedTile(NamedTuple):
    """Likewise."""

    taps: int
    side: int  # the most channels along either side of the sums
    patches: int
    columns: int
    warps: int
    stages: int
    waves: int
    library: int = NEITHER


class DepthwiseInputsTile(NamedTuple):
    vector: int
    rows: int
    warps: int
    stages: int


class MergedInputsTile(NamedTuple):
    blocks: int
    patches: int
    rows: int
    warps: int
    stages: int


def part_of(layer: Layer, most: int) -> tuple[int, int]:
    """The height and width of the equal parts, of at most `most` taps, that cover the filter."""
    width = ceil(layer.taps_w, ceil(layer.taps_w, most))
    return ceil(layer.taps_h, ceil(layer.taps_h, most // width)), width


def _has_vectors(layer: Layer, vector: int) -> bool:
    is_aligned = layer.groups % vector == layer.pitch % vector == 0
    return layer.channels_last and layer.group_out == 1 and is_aligned


def depthwise(layer: Layer, shape: Shape, target: Target) -> DepthwiseTile:
    taps, width, is_amd = layer.taps_h * layer.taps_w, shape[3], target.vendor == "amd"
    is_strided = layer.stride_h > 1 or layer.stride_w > 1
    many = 7 if width % 7 == 0 else 8
    if not layer.channels_last and shape[2] == 1:
        tile = DepthwiseTile(32, 1, 8, 4, 1, 32)
    elif not layer.channels_last:  # more columns save loads, but spread a wave over more lines
        columns, warps = (4, 4) if width > 16 else (2, 1)
        tile = DepthwiseTile(49, 1, columns, warps, 0, 16 if taps > 9 else 32)
    elif width == 1:
        vector, stages = (4, 0 if is_amd else 6) if taps <= 9 else (2, 0)
        tile = DepthwiseTile(32, vector, 1, 4, stages, 24)
    elif taps > 25:
        tile = DepthwiseTile(49, 1, 2 if is_strided else many, 2, 0, 8)
    elif taps > 9:
        tile = DepthwiseTile(25, *((2, 4, 4, 0, 8) if is_strided else (1, many, 4, 0, 16)))
    else:
        tile = DepthwiseTile(9, 4, 4, 4, 0, 8 if is_strided else 12)
    if is_amd:  # it hides a load's latency by more waves, so these keep fewer values
        most = 4 if tile.vector == 1 else 1 if is_strided else 2
        tile = tile._replace(columns=min(tile.columns, most), warps=min(tile.warps, 2))
    if layer.stride_w > 2 or layer.stride_h > 2:
        tile = tile._replace(columns=1)
    if not _has_vectors(layer, tile.vector):
        tile = tile._replace(vector=1, stages=min(tile.stages, 1))
    return tile


def merged(layer: Layer, shape: Shape, target: Target) -> MergedTile:
    is_narrow = max(layer.group_in, layer.group_out) <= 16
    if target.vendor == "amd":  # with channels last, a lane loads 128 bits of each tile
        warps = 1 if is_narrow else 2 if target.lanes == 64 and layer.channels_last else 4
        taps = 6 if warps == 2 and _triton.VERSION < (3, 8) else 9  # 9 take over 256 registers
        return MergedTile(taps, 32, 32 if layer.channels_last else 16, 1, warps, 1, 8)
    # Triton shares chained products among warps by rows alone, so more warps would repeat them.
    warps = 1 if is_narrow else 2
    if not layer.channels_last:  # a stride leaves no registers for a row ahead
        is_crowded = layer.stride_h > 1 and not is_narrow
        return MergedTile(9, 32, 16, 1, warps, int(is_crowded), 8)
    columns = 2 if shape[3] > 1 and layer.stride_w <= 2 else 1
    if min(layer.group_in, layer.group_out) > 32 and target.warpgroups:
        return MergedTile(3, 64, 32, columns, 4, 3, 12)
    if is_narrow and shape[3] >= 16 and layer.stride_h == layer.stride_w == 1:
        columns = 4
    return MergedTile(9, 32, 16, columns, warps, 3, 8)


def _rows(layer: Layer, shape: Shape, warps: float, target: Target) -> int:
    """The cells in a patch. Each column of cells gives work to this many `warps`."""
    batch, _, height, width = shape
    cells, columns = ceil(height, layer.stride_h), batch * ceil(width, layer.stride_w)
    wanted = int(24 * target.compute_units / max(columns * warps, 1))
    strips = max(ceil(cells, 7 if layer.taps_h <= 3 else 14), min(wanted, cells // 4), 1)
    return max(ceil(cells, strips), 1)


def depthwise_inputs(layer: Layer, shape: Shape, target: Target) -> DepthwiseInputsTile:
    taps = layer.taps_h * layer.taps_w
    vector = 4 if taps <= 9 else 2 if taps <= 25 else 1
    vector = vector if _has_vectors(layer, vector) else 1
    rows = _rows(layer, shape, shape[1] / vector / target.lanes, target)
    return DepthwiseInputsTile(vector, rows, 4, 1)


def merged_inputs(layer: Layer, shape: Shape, target: Target) -> MergedInputsTile:
    block = tiles.block_of(layer, 16, target)
    count, warps = ceil(layer.groups, block.merge), block.outputs // 16
    is_narrow = max(layer.group_in, layer.group_out) <= 16 and layer.channels_last
    most = 1 if not is_narrow else 4 if layer.taps_h * layer.taps_w <= 9 else 2
    blocks = min(most, 1 << (count - 1).bit_length())
    rows = _rows(layer, shape, count * warps / _PATCHES, target)
    # NVIDIA's shared memory holds the filter, the cells in flight, and a cell's results.
    cell = 2 * _PATCHES * tiles.padded(block.merge * layer.group_in) * _inputs_of_a_cell(layer)
    needed = blocks * (tiles.filter_bytes(layer, block) + 3 * cell)
    stages = 3 if target.vendor == "nvidia" and needed <= target.shared_bytes * 3 // 4 else 1
    return MergedInputsTile(blocks, _PATCHES, rows, blocks * warps, stages)


def _inputs_of_a_cell(layer: Layer) -> int:
    down = {(layer.pad_h - i * layer.dilation_h) // layer.stride_h for i in range(layer.taps_h)}
    across = {(layer.pad_w - i * layer.dilation_w) // layer.stride_w for i in range(layer.taps_w)}
    return len(down) * len(across)


WEIGHTS: dict[str, Callable[[Layer, Shape, Target], DepthwiseTile | MergedTile]] = {
    "depthwise": depthwise,
    "merged": merged,
}
INPUTS: dict[str, Callable[[Layer, Shape, Target], Shape]] = {
    "depthwise": depthwise_inputs,
    "merged": merged_inputs,
}
