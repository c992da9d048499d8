"""From tensors to a launch: the one op behind all the Triton kernels."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rocmfx import _triton, targets
from rocmfx.kernels.grouped_conv import planar, sliding, streamed, tiles
from rocmfx.kernels.grouped_conv.layer import Constants, Layer
from rocmfx.kernels.grouped_conv.tiles import Shape, ceil
from rocmfx.kernels.ops import opaque
from rocmfx.targets import Target


class Plan(NamedTuple):
    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    """Those after the sizes of the input and the output."""
    options: dict[str, int]


_constants = functools.cache(Constants)


def _merged(layer: Layer, width: int, shape: Shape, target: Target, numbers: Shape) -> Plan:
    tile = tiles.MergedTile(*numbers)
    block = tiles.block_of(layer, tile.channels, target)
    programs = ceil(tiles.patches(layer, shape, tile.rows, tile.columns), tile.patches)
    programs *= ceil(layer.groups, block.merge * tile.blocks)
    arguments = tile.rows, _constants(layer), block.merge, block.depth, block.outputs
    rest = tile.blocks, tile.patches, tile.columns, tile.stages
    return Plan(sliding.merged_conv, programs, arguments + rest, {"num_warps": tile.warps})


def _depthwise(layer: Layer, width: int, shape: Shape, target: Target, numbers: Shape) -> Plan:
    tile = tiles.DepthwiseTile(*numbers)
    lanes = tile.vector * tile.warps * target.lanes
    programs = ceil(tiles.patches(layer, shape, tile.rows, tile.columns) * shape[1], lanes)
    arguments = tile.rows, _constants(layer), lanes, tile.columns, tile.stages
    return Plan(sliding.depthwise_conv, programs, arguments, {"num_warps": tile.warps})


def _streamed(layer: Layer, width: int, shape: Shape, target: Target, numbers: Shape) -> Plan:
    tile = tiles.StreamedTile(*numbers)
    merge = tiles.block_of(layer, tile.channels, target).merge
    depth = min(tiles.padded(merge * layer.group_in), tile.depth)
    outputs = min(tiles.padded(merge * layer.group_out), 64)
    programs = ceil(shape[0] * shape[2] * shape[3], tile.pixels)
    programs *= ceil(layer.groups, merge) * ceil(merge * layer.group_out, outputs)
    arguments = _constants(layer), merge, depth, outputs, tile.pixels
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    return Plan(streamed.streamed_conv, programs, arguments, options)


def _planar(layer: Layer, width: int, shape: Shape, target: Target, numbers: Shape) -> Plan:
    warps, run = tiles.PlanarTile(*numbers).warps, planar.RUN.value
    lanes = warps * target.lanes
    programs = ceil(math.prod(shape[:3]) * ceil(shape[3], run), lanes)
    arguments = _constants(layer), math.gcd(width, run), math.gcd(shape[3], run), lanes
    return Plan(planar.planar_conv, programs, arguments, {"num_warps": warps, "num_stages": 1})


_PLANNERS = {"merged": _merged, "depthwise": _depthwise, "streamed": _streamed, "planar": _planar}


@functools.lru_cache(1024)
def _plan(
    method: str, fields: tuple[Any, ...], width: int, shape: Shape, architecture: str, tile: Shape
) -> Plan:
    layer, target = Layer(*fields), targets.of_architecture(architecture)
    tile = tile or tiles.TABLES[method](layer, shape, target)[0]
    return _PLANNERS[method](layer, width, shape, target, tile)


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
