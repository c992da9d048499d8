"""From tensors to a launch: the one op behind all the Triton kernels."""

import functools
import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from rocmfx import layouts, targets
from rocmfx._triton.repeat import RepeatedLaunch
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


class Recipe(NamedTuple):
    """All that a launch needs besides its tensors.

    It crosses the dispatcher as one string: as separate numbers, it would cost more host time
    than the rest of the launch.
    """

    method: str
    layer: Layer
    target: str
    tile: Shape
    """Empty to pick from the table by the sizes of each call."""

    def encoded(self) -> str:
        return json.dumps(self._asdict() | {"layer": self.layer._asdict()})

    @classmethod
    def decoded(cls, text: str) -> "Recipe":
        fields = json.loads(text)
        return cls(**fields | {"layer": Layer(**fields["layer"]), "tile": tuple(fields["tile"])})


def _result(layer: Layer, shape: Sequence[int]) -> tuple[Shape, Shape]:
    """The shape and strides of the result."""
    batch, _, height, width = shape
    height += layer.pad_h + layer.pad_below - layer.dilation_h * (layer.taps_h - 1)
    width += layer.pad_w + layer.pad_right - layer.dilation_w * (layer.taps_w - 1)
    sizes = (height - 1) // layer.stride_h + 1, (width - 1) // layer.stride_w + 1
    result = batch, layer.groups * layer.group_out, *sizes
    order = layouts.CHANNELS_LAST if layer.channels_last else layouts.CONTIGUOUS
    return result, tuple(layouts.dense_strides(result, order))


@functools.lru_cache(4096)
def _prepared(text: str, shape: Shape, strides: Shape) -> tuple[Shape, Shape, RepeatedLaunch]:
    """For an input of `shape` and a weight with `strides`: the result's layout, and the launch."""
    method, layer, architecture, tile = Recipe.decoded(text)
    outputs, inputs, down, across = strides
    layer = layer._replace(weight_out=outputs, weight_in=inputs, weight_h=down, weight_w=across)
    target, (result, result_strides) = targets.of_architecture(architecture), _result(layer, shape)
    tile = tile or tiles.TABLES[method](layer, result, target)[0]
    kernel, programs, arguments, options = _PLANNERS[method](layer, shape[3], result, target, tile)
    sizes = shape[0], *shape[2:], *result[2:]
    return (
        result,
        result_strides,
        RepeatedLaunch(kernel, (programs,), *sizes, *arguments, **options),
    )


def _fake(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty_strided(*_result(Recipe.decoded(rest[-1]).layer, x.shape))


@opaque("grouped_conv", _fake)
def grouped_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    gamma: Tensor | None,
    beta: Tensor | None,
    recipe: str,
) -> Tensor:
    shape, strides, launch = _prepared(recipe, x.shape, weight.stride())
    y = x.new_empty_strided(shape, strides)
    launch(x, weight, bias, mean, variance, gamma, beta, y)
    return y
