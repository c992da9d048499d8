"""From tensors to a launch: the one op behind all the Triton kernels."""

import functools
import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from rocmfx import _triton, strided, targets
from rocmfx.kernels.constants import Constants
from rocmfx.kernels.grouped_conv import planar, sliding, streamed, tiles
from rocmfx.kernels.grouped_conv.layer import Layer
from rocmfx.kernels.grouped_conv.tiles import Shape, ceil
from rocmfx.kernels.ops import launcher
from rocmfx.targets import Target


class Plan(NamedTuple):
    kernel: Any
    programs: int
    keywords: dict[str, int]
    """The arguments that only this kernel takes, and the options for the compiler."""


_constants = functools.cache(Constants)


def _merged(layer: Layer, width: int, shape: Shape, target: Target, numbers: Shape) -> Plan:
    tile = tiles.MergedTile(*numbers)
    block = tiles.block_of(layer, tile.channels, target)
    programs = ceil(tiles.patches(layer, shape, tile.rows, tile.columns), tile.patches)
    programs *= ceil(layer.groups, block.merge * tile.blocks)
    keywords = {
        "rows": tile.rows,
        "MERGE": block.merge,
        "BLOCK_IN": block.depth,
        "BLOCK_OUT": block.outputs,
        "BLOCKS": tile.blocks,
        "PATCHES": tile.patches,
        "COLUMNS": tile.columns,
        "STAGES": tile.stages,
        "num_warps": tile.warps,
    }
    return Plan(sliding.merged_conv, programs, keywords)


def _depthwise(layer: Layer, width: int, shape: Shape, target: Target, numbers: Shape) -> Plan:
    tile = tiles.DepthwiseTile(*numbers)
    lanes = tile.vector * tile.warps * target.lanes
    programs = ceil(tiles.patches(layer, shape, tile.rows, tile.columns) * shape[1], lanes)
    keywords = {
        "rows": tile.rows,
        "LANES": lanes,
        "COLUMNS": tile.columns,
        "STAGES": tile.stages,
        "num_warps": tile.warps,
    }
    return Plan(sliding.depthwise_conv, programs, keywords)


def _streamed(layer: Layer, width: int, shape: Shape, target: Target, numbers: Shape) -> Plan:
    tile = tiles.StreamedTile(*numbers)
    merge = tiles.block_of(layer, tile.channels, target).merge
    outputs = min(tiles.padded(merge * layer.group_out), 64)
    programs = ceil(shape[0] * shape[2] * shape[3], tile.pixels)
    programs *= ceil(layer.groups, merge) * ceil(merge * layer.group_out, outputs)
    keywords = {
        "MERGE": merge,
        "BLOCK_IN": min(tiles.padded(merge * layer.group_in), tile.depth),
        "BLOCK_OUT": outputs,
        "PIXELS": tile.pixels,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }
    return Plan(streamed.streamed_conv, programs, keywords)


def _planar(layer: Layer, width: int, shape: Shape, target: Target, numbers: Shape) -> Plan:
    warps, run = tiles.PlanarTile(*numbers).warps, planar.RUN.value
    lanes = warps * target.lanes
    programs = ceil(math.prod(shape[:3]) * ceil(shape[3], run), lanes)
    keywords = {
        "ALIGN_IN": math.gcd(width, run),
        "ALIGN_OUT": math.gcd(shape[3], run),
        "LANES": lanes,
        "num_warps": warps,
        "num_stages": 1,
    }
    return Plan(planar.planar_conv, programs, keywords)


_PLANNERS = {"merged": _merged, "depthwise": _depthwise, "streamed": _streamed, "planar": _planar}


class Request(NamedTuple):
    """All that the op needs besides its tensors.

    An op's arguments cannot be records, and as twenty separate numbers these would cost more host
    time than the rest of the launch. So the op takes them as one JSON string.
    """

    method: str
    """Which kernel: a key of `_PLANNERS` and of `tiles.TABLES`."""
    layer: Layer
    target: str
    """A `Target.key`."""
    tile: Shape
    """Empty to pick from the table by the sizes of each call."""

    def encoded(self) -> str:
        return json.dumps(self._asdict() | {"layer": self.layer._asdict()})

    @classmethod
    def decoded(cls, text: str) -> "Request":
        fields = json.loads(text)
        return cls(**fields | {"layer": Layer(**fields["layer"]), "tile": tuple(fields["tile"])})


def _result(layer: Layer, shape: Sequence[int]) -> tuple[Shape, Shape]:
    """The shape and strides of the result."""
    batch, _, height, width = shape
    height += layer.pad_h + layer.pad_below - layer.dilation_h * (layer.taps_h - 1)
    width += layer.pad_w + layer.pad_right - layer.dilation_w * (layer.taps_w - 1)
    sizes = (height - 1) // layer.stride_h + 1, (width - 1) // layer.stride_w + 1
    result = batch, layer.groups * layer.group_out, *sizes
    order = strided.CHANNELS_LAST if layer.channels_last else strided.CONTIGUOUS
    return result, tuple(strided.dense_strides(result, order))


decoded = functools.lru_cache(1024)(Request.decoded)


@functools.lru_cache(1024)
def with_strides(text: str, strides: Shape) -> Request:
    """The request, with the weight's strides in its layer."""
    request, (outputs, inputs, down, across) = decoded(text), strides
    layer = request.layer._replace(
        weight_out=outputs, weight_in=inputs, weight_h=down, weight_w=across
    )
    return request._replace(layer=layer)


def _fake(x: Tensor, *rest: Any) -> Tensor:
    request = rest[-1]
    return x.new_empty_strided(*_result(decoded(request).layer, x.shape))


@launcher("grouped_conv", _fake)
def grouped_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    gamma: Tensor | None,
    beta: Tensor | None,
    request: str,
) -> Tensor:
    method, layer, key, tile = with_strides(request, weight.stride())
    target, (shape, strides) = targets.of_key(key), _result(layer, x.shape)
    y = x.new_empty_strided(shape, strides)
    tile = tile or tiles.TABLES[method](layer, shape, target)[0]
    batch, _, height, width = x.shape
    plan = _PLANNERS[method](layer, width, shape, target, tile)
    _triton.launch(
        plan.kernel,
        (plan.programs,),
        x,
        weight=weight,
        bias=bias,
        mean=mean,
        variance=variance,
        gamma=gamma,
        beta=beta,
        y=y,
        batch=batch,
        height=height,
        width=width,
        out_height=shape[2],
        out_width=shape[3],
        L=_constants(layer),
        **plan.keywords,
    )
    return y
