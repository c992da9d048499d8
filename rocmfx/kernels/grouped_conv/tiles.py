"""Tile sizes for each target.

NVIDIA's were timed on an H200. AMD's were chosen by their machine code: no spills, two waves or
more on a SIMD, and 16 patches a wave, which selects the 16x16 MFMA and keeps the sums small.
RDNA has half the registers for each lane, so it keeps smaller filters on the chip.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rocmfx import _triton
from rocmfx.kernels.grouped_conv.layer import Layer
from rocmfx.targets import Target

Shape = tuple[int, ...]

MOST_DEPTHWISE_TAPS = 49

# By family and whether channels are last, then by the width of a block. A 16x16 tap takes 8 of a
# lane's 256 registers on RDNA 3, and 4 on RDNA 4.
_MOST_TAPS_ON_RDNA = {
    ("rdna3", True): {16: 9, 32: 9, 64: 4},
    ("rdna3", False): {16: 9, 32: 4, 64: 2},
    ("rdna4", True): {16: 25, 32: 9, 64: 9},
    ("rdna4", False): {16: 16, 32: 9, 64: 4},
}

_WARPS_PER_UNIT = 6  # fewer leave memory idle; more only repeat the filter's load and the halo


class MergedTile(NamedTuple):
    channels: int  # groups are merged until a block is this wide
    blocks: int
    patches: int
    columns: int
    rows: int
    warps: int
    stages: int  # 0 loads the next row into registers; more is Triton's pipelining


class DepthwiseTile(NamedTuple):
    vector: int  # channels in a thread
    columns: int
    rows: int
    warps: int
    stages: int


class StreamedTile(NamedTuple):
    channels: int
    depth: int  # input channels in a step
    pixels: int
    warps: int
    stages: int


class PlanarTile(NamedTuple):
    warps: int


class Block(NamedTuple):
    """Groups that share a matrix, which takes their inputs in `chunks` of `depth`."""

    merge: int
    depth: int
    chunks: int
    outputs: int


def ceil(size: int, step: int) -> int:
    return -(-size // step)


def padded(channels: int) -> int:
    """The side of the smallest matrix tile that holds this many."""
    return max(16, 1 << (channels - 1).bit_length())


def most_merged_taps(width: int, channels_last: bool, target: Target) -> int:
    """The largest filter for groups of this width that fits a wave's registers beside its sums."""
    if target.is_rdna:
        return _MOST_TAPS_ON_RDNA[target.family, channels_last][padded(width)]
    if width > 32:
        return 9
    return 25 if width > 16 or (target.vendor, target.lanes) == ("amd", 32) else 49


def block_of(layer: Layer, channels: int, target: Target) -> Block:
    fitting = max(1, channels // max(layer.group_in, layer.group_out))
    merge = min(layer.groups, 1 << fitting.bit_length() - 1)  # a power of two aligns the blocks
    inputs = merge * layer.group_in
    # Three chunks of 16 save a quarter of the products, but 64 lanes would load them 2 bytes each.
    depth = 16 if 32 < inputs <= 48 and target.vendor == "nvidia" else padded(inputs)
    return Block(merge, depth, ceil(inputs, depth), padded(merge * layer.group_out))


def patches(layer: Layer, shape: Shape, rows: int, columns: int) -> int:
    batch, _, height, width = shape
    down = ceil(height, rows * layer.dilation_h) * layer.dilation_h
    return batch * down * ceil(width, columns * layer.dilation_w) * layer.dilation_w


def _heights(layer: Layer, shape: Shape, warps: float, target: Target) -> list[int]:
    """Patch heights to try, the best first. `warps` run if patches are as high as the image."""
    height = ceil(shape[2], layer.dilation_h)
    halo = (layer.taps_h - 1) // layer.stride_h
    wanted = math.ceil(_WARPS_PER_UNIT * target.compute_units / warps) if warps else 1
    strips = max(ceil(height, 16 + 8 * halo), min(wanted, ceil(height, max(2, halo))), 1)
    return list(dict.fromkeys(max(1, ceil(height, n)) for n in (strips, 2 * strips)))


def _inputs_of_a_step(layer: Layer, columns: int) -> int:
    return min(layer.stride_h, layer.taps_h) * ((columns - 1) * layer.stride_w + layer.taps_w)


def filter_bytes(layer: Layer, block: Block) -> int:
    return 2 * layer.taps_h * layer.taps_w * block.depth * block.chunks * block.outputs


def merged(layer: Layer, shape: Shape, target: Target) -> list[MergedTile]:
    taps, is_amd = layer.taps_h * layer.taps_w, target.vendor == "amd"
    # WMMA has only one depth. Where that is 32, it would be half empty on a block of 16.
    channels = target.matrix_depth if target.matrix_unit == "wmma" and taps <= 9 else 16
    block = block_of(layer, channels, target)
    warps = block.outputs // 16
    columns = 2 if shape[3] > 1 and _inputs_of_a_step(layer, 2) * block.chunks <= 12 else 1
    if not layer.channels_last:  # lanes follow a row, and each load takes 2 bytes a lane
        tile = MergedTile(channels, 1, 32 if taps <= 9 and warps == 1 else 16, 1, 0, warps, 0)
        is_crowded = is_amd and taps > (9 if target.matrix_unit == "wmma" else 25)
        tile = tile._replace(warps=warps * tile.patches // 16, stages=int(is_crowded))
        if target.is_rdna:
            tile = _on_rdna(tile, layer, block, target)
    else:
        # A program covers 128 bytes of each pixel, which is a cache line.
        blocks = 1 if warps > 1 or block.depth > 16 else 4 if taps <= 9 else 2
        blocks = min(blocks, 1 << (ceil(layer.groups, block.merge) - 1).bit_length())
        tile = MergedTile(channels, blocks, 16, columns, 0, blocks * warps, 0)
        if target.is_rdna:
            tile = _on_rdna(tile, layer, block, target)
        elif is_amd and taps > 9:
            tile = tile._replace(columns=1, stages=int(taps > 25))  # no registers for a row ahead
        elif is_amd and blocks == 4 and layer.stride_h == layer.stride_w == 1:
            is_crowded = target.family == "gfx90a" and _triton.VERSION < (3, 8)
            tile = tile._replace(patches=32, columns=1 if is_crowded else columns)  # 128-bit loads
        elif not is_amd:
            tile = tile._replace(stages=_stages(layer, block, tile, target))
    sets = ceil(layer.groups, block.merge * tile.blocks)
    across = patches(layer, shape, max(shape[2], 1), tile.columns) / tile.patches
    heights = _heights(layer, shape, across * sets * tile.warps, target)
    found = [tile._replace(rows=rows) for rows in heights]
    if tile.blocks == 4 and not is_amd:  # smaller programs often end closer together
        found.append(found[-1]._replace(blocks=2, warps=2))
    return found


def _on_rdna(tile: MergedTile, layer: Layer, block: Block, target: Target) -> MergedTile:
    """The tile, with a second column and a row loaded ahead only where the registers hold them."""
    operand = (8 if target.matrix_version == 1 else 4) * block.depth // 16  # registers
    held = layer.taps_h * layer.taps_w * operand + 8 * ceil(layer.taps_h, layer.stride_h)
    if held > 64:
        tile = tile._replace(columns=1)
    return tile._replace(stages=int(held > 100 or not layer.channels_last))


def _stages(layer: Layer, block: Block, tile: MergedTile, target: Target) -> int:
    """How many rows to keep in flight, leaving room for several programs on a multiprocessor."""
    step = 2 * _inputs_of_a_step(layer, tile.columns) * tile.patches * block.depth * block.chunks
    room = target.shared_bytes // tile.blocks - filter_bytes(layer, block) - 2 * step
    wanted = 3 if block.outputs > 16 else 4 if step <= 2048 else 2
    return min(wanted, 1 + room // step) if room >= step else 0


def depthwise(layer: Layer, shape: Shape, target: Target) -> list[DepthwiseTile]:
    taps, width, is_amd = layer.taps_h * layer.taps_w, shape[3], target.vendor == "amd"
    many = 7 if width % 7 == 0 else 8
    if not layer.channels_last:  # more columns save loads, but spread a wave over more lines
        columns = 8 if shape[2] == 1 and taps > 8 else 4 if taps > 9 and width > 32 else 2
        tile = DepthwiseTile(1, columns, 0, 4, 0 if shape[2] > 1 else 1)
    elif width == 1:
        tile = DepthwiseTile(4 if taps <= 9 else 2, 1, 0, 2, 0 if is_amd else 6)
        tile = tile if taps <= 32 else DepthwiseTile(1, 1, 0, 2, 0)
    elif layer.stride_h > 1 or layer.stride_w > 1:
        tile = DepthwiseTile(2 if taps <= 25 else 1, 2, 0, 4, 0)
    elif taps > 9:  # a thread holds the whole filter of each of its channels in fp32
        tile = DepthwiseTile(1, many, 0, 4, 0)
    else:
        tile = DepthwiseTile(8, 2, 0, 4, 0) if is_amd else DepthwiseTile(4, 4, 0, 2, 4)
    if target.lanes == 64 and taps > 25 and layer.taps_h > 1 and _triton.VERSION < (3, 8):
        tile = tile._replace(columns=min(tile.columns, 4))  # more take over 256 registers
    if shape[1] % tile.vector or layer.pitch % tile.vector or layer.group_out > 1:
        tile = tile._replace(vector=1, stages=0)
    lanes = patches(layer, shape, max(shape[2], 1), tile.columns) * shape[1] / tile.vector
    heights = _heights(layer, shape, lanes / target.lanes, target)
    return [tile._replace(rows=rows) for rows in heights]


def streamed(layer: Layer, shape: Shape, target: Target) -> list[StreamedTile]:
    if target.family == "sm_90" and layer.channels_last:
        return [StreamedTile(16, 64, 128, 4, 3), StreamedTile(16, 64, 256, 8, 3)]
    if layer.channels_last:
        return [StreamedTile(16, 64, 128, 4, 2)]
    return [StreamedTile(16, 32, 64 if target.vendor == "amd" else 128, 4, 2)]


def planar(layer: Layer, shape: Shape, target: Target) -> list[PlanarTile]:
    return [PlanarTile(4)]


TABLES: dict[str, Callable[[Layer, Shape, Target], Sequence[Shape]]] = {
    "merged": merged,
    "depthwise": depthwise,
    "streamed": streamed,
    "planar": planar,
}
