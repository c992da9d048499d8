"""From tensors to a launch: the one op behind the three Triton kernels."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rocmfx import _triton, targets
from rocmfx.kernels.grouped_conv import planar, sliding, streamed, tiles
from rocmfx.kernels.grouped_conv.layer import Constants, Layer
from rocmfx.kernels.ops import opaque
from rocmfx.targets import Target

Shape = tuple[int, ...]


class Plan(NamedTuple):
    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    """Those after the sizes of the input and the output."""
    options: dict[str, int]


_constants = functools.cache(Constants)


def _ceil(size: int, step: int) -> int:
    return -(-size // step)


def _patches(layer: Layer, shape: Shape, rows: int, columns: int) -> int:
    batch, _, height, width = shape
    down = _ceil(height, rows * layer.dilation_h) * layer.dilation_h
    return batch * down * _ceil(width, columns * layer.dilation_w) * layer.dilation_w


def block_of(layer: Layer, channels: int) -> tuple[int, int, int]:
    """How many groups a block of about `channels` merges, and its padded widths in and out."""
    merge = max(1, min(layer.groups, channels // max(layer.group_in, layer.group_out)))
    sizes = (merge * layer.group_in, merge * layer.group_out)
    block_in, block_out = (max(16, 1 << (size - 1).bit_length()) for size in sizes)
    return merge, block_in, block_out


def _merged(layer: Layer, width: int, shape: Shape, target: Target, given: Sequence[int]) -> Plan:
    tile = tiles.MergedTile(*given) if given else tiles.merged(layer, shape, target)[0]
    merge, *widths = block_of(layer, tile.channels)
    if tile.channels == 8:
        widths[0] = 16
    programs = _ceil(_patches(layer, shape, tile.rows, tile.columns), tile.patches)
    programs *= _ceil(layer.groups, merge * tile.blocks)
    constants = merge, *widths, tile.blocks, tile.patches, tile.columns, tile.stages
    options = {"num_warps": tile.warps}
    return Plan(sliding.merged_conv, programs, (tile.rows, _constants(layer), *constants), options)


def _depthwise(
    layer: Layer, width: int, shape: Shape, target: Target, given: Sequence[int]
) -> Plan:
    tile = tiles.DepthwiseTile(*given) if given else tiles.depthwise(layer, shape, target)[0]
    lanes = tile.vector * tile.warps * target.lanes
    programs = _ceil(_patches(layer, shape, tile.rows, tile.columns) * shape[1], lanes)
    arguments = tile.rows, _constants(layer), lanes, tile.columns, tile.stages
    return Plan(sliding.depthwise_conv, programs, arguments, {"num_warps": tile.warps})


def _streamed(layer: Layer, width: int, shape: Shape, target: Target, given: Sequence[int]) -> Plan:
    tile = tiles.StreamedTile(*given) if given else tiles.streamed(layer, shape, target)[0]
    merge, block_in, block_out = block_of(layer, tile.channels)
    block_in, block_out = min(block_in, tile.block_in), min(block_out, 64)
    programs = _ceil(shape[0] * shape[2] * shape[3], tile.pixels)
    programs *= _ceil(layer.groups, merge) * _ceil(merge * layer.group_out, block_out)
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    arguments = _constants(layer), merge, block_in, block_out, tile.pixels
    return Plan(streamed.streamed_conv, programs, arguments, options)


def _planar(layer: Layer, width: int, shape: Shape, target: Target, given: Sequence[int]) -> Plan:
    tile = tiles.PlanarTile(*given) if given else tiles.PlanarTile(4)
    lanes, run = tile.warps * target.lanes, planar.RUN.value
    programs = _ceil(math.prod(shape[:3]) * _ceil(shape[3], run), lanes)
    arguments = _constants(layer), math.gcd(width, run), math.gcd(shape[3], run), lanes
    return Plan(planar.planar_conv, programs, arguments, {"num_warps": tile.warps, "num_stages": 1})


_PLANNERS: dict[str, Callable[[Layer, int, Shape, Target, Sequence[int]], Plan]] = {
    "merged": _merged,
    "depthwise": _depthwise,
    "streamed": _streamed,
    "planar": _planar,
}


@functools.lru_cache(1024)
def _plan(
    method: str, fields: tuple[Any, ...], width: int, shape: Shape, target: str, tile: Shape
) -> Plan:
    return _PLANNERS[method](Layer(*fields), width, shape, targets.of_architecture(target), tile)


def _empty_result(x: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)


def _fake(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    shape, _, channels_last = rest[5:8]
    return _empty_result(x, shape, channels_last)


@opaque("grouped_conv", _fake)
def grouped_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    gamma: Tensor | None,
    beta: Tensor | None,
    shape: list[int],
    geometry: list[int],
    channels_last: bool,
    pitch: int,
    epsilon: float,
    activation: str,
    method: str,
    target: str,
    tile: list[int],
) -> Tensor:
    """`shape` is the result's, and `geometry` holds `Layer`'s fields up to the padding."""
    y = _empty_result(x, shape, channels_last)
    fields = *geometry, channels_last, pitch, *weight.stride(), epsilon, activation
    kernel, programs, arguments, options = _plan(
        method, fields, x.shape[3], tuple(shape), target, tuple(tile)
    )
    tensors = x, weight, bias, mean, variance, gamma, beta, y
    batch, _, height, width = x.shape
    sizes = batch, height, width, shape[2], shape[3]
    _triton.launch(kernel, (programs,), *tensors, *sizes, *arguments, **options)
    return y
