"""From tensors to launches: the op of the weight's gradient, and that of a strided input's."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rocmfx import _triton, strided, targets
from rocmfx.kernels.constants import Constants
from rocmfx.kernels.grouped_conv.arranging import order_of
from rocmfx.kernels.grouped_conv.backward import inputs, tiles, weights
from rocmfx.kernels.grouped_conv.backward.schedule import Schedule, schedule
from rocmfx.kernels.grouped_conv.launching import Plan, decoded, with_strides
from rocmfx.kernels.grouped_conv.layer import Layer
from rocmfx.kernels.grouped_conv.tiles import Shape, block_of, ceil, padded
from rocmfx.kernels.ops import launcher
from rocmfx.targets import Target

_SLOT_ALIGNMENT = 16  # sums, so that every slot begins on a whole vector
_SUMS_IN_A_STEP = 4096  # of a program of `add_slots`


class Walk(NamedTuple):
    """The constants of a tile that the kernels of the weight's gradient are compiled for."""

    taps_h: int
    taps_w: int
    columns: int
    stages: int
    patches: int = 1

    def parts(self, layer: Layer) -> int:
        return ceil(layer.taps_h, self.taps_h) * ceil(layer.taps_w, self.taps_w)


_constants = functools.cache(Constants)


def _depthwise(
    layer: Layer, height: int, shape: Shape, target: Target, numbers: Shape
) -> tuple[Plan, Walk, Schedule]:
    tile, channels = tiles.DepthwiseTile(*numbers), shape[1]
    walk = Walk(*tiles.part_of(layer, tile.taps), tile.columns, tile.stages)
    lanes = tile.vector * tile.warps * target.lanes
    together = 1 if layer.channels_last else lanes
    programs = tile.waves * target.compute_units // (tile.warps * walk.parts(layer))
    room = max(programs * lanes // (together * channels), 1)
    work = schedule(layer, height, shape, walk.taps_h, tile.columns, together, room)
    programs = ceil(work.slots * together * channels, lanes)
    keywords = {"LANES": lanes, "num_warps": tile.warps}
    return Plan(weights.weights_of_depthwise_conv, programs, keywords), walk, work


def _merged(
    layer: Layer, height: int, shape: Shape, target: Target, numbers: Shape
) -> tuple[Plan, Walk, Schedule]:
    tile, merge = tiles.MergedTile(*numbers), block_of(layer, 16, target).merge
    part = tiles.part_of(layer, tile.taps)
    walk = Walk(*part, tile.columns, tile.stages, tile.patches)
    ins, outs = merge * layer.group_in, merge * layer.group_out
    block_in, block_out = min(padded(ins), tile.side), min(padded(outs), tile.side)
    each = ceil(layer.groups, merge) * ceil(ins, block_in) * ceil(outs, block_out)
    room = max(tile.waves * target.compute_units // (tile.warps * each * walk.parts(layer)), 1)
    work = schedule(layer, height, shape, walk.taps_h, tile.columns, tile.patches, room)
    keywords = {
        "MERGE": merge,
        "BLOCK_IN": block_in,
        "BLOCK_OUT": block_out,
        "num_warps": tile.warps,
    }
    return Plan(weights.weights_of_merged_conv, work.slots * each, keywords), walk, work


def _new_gradients(
    x: Tensor, upstream: Tensor, order: Sequence[int], bias: torch.dtype | None, request: str
) -> list[Tensor]:
    layer = decoded(request).layer
    shape = layer.groups * layer.group_out, layer.group_in, layer.taps_h, layer.taps_w
    weight = x.new_empty_strided(shape, strided.dense_strides(shape, order))
    return [weight] if bias is None else [weight, x.new_empty(shape[0], dtype=bias)]


@launcher("grouped_conv_weights", _new_gradients)
def weight_gradient(
    x: Tensor, upstream: Tensor, order: Sequence[int], bias: torch.dtype | None, request: str
) -> list[Tensor]:
    """With its axes in this `order`. Given a dtype, the depthwise method adds the bias's."""
    gradients = _new_gradients(x, upstream, order, bias, request)
    method, layer, key, tile = decoded(request)
    target, shape = targets.of_key(key), tuple(upstream.shape)
    tile = tile or tiles.WEIGHTS[method](layer, shape, target)
    batch, _, height, width = x.shape
    planner = _depthwise if method == "depthwise" else _merged
    plan, walk, work = planner(layer, height, shape, target, tile)
    count = sum(map(Tensor.numel, gradients))
    slot = ceil(count, _SLOT_ALIGNMENT) * _SLOT_ALIGNMENT
    partial = x.new_empty((max(work.slots, 1), slot), dtype=torch.float32)
    _triton.launch(
        plan.kernel,
        (plan.programs * walk.parts(layer),),
        x,
        upstream=upstream,
        partial=partial,
        batch=batch,
        height=height,
        width=width,
        out_height=shape[2],
        out_width=shape[3],
        **work._asdict(),
        L=_constants(layer),
        T=_constants(walk),
        PARTS=walk.parts(layer),
        SLOT=slot,
        **plan.keywords,
        **({"BIAS": bias is not None} if method == "depthwise" else {}),
    )
    sums = min(padded(ceil(count, 2 * target.compute_units)), 256)
    _triton.launch(
        weights.add_slots,
        (ceil(count, sums),),
        partial,
        weight=gradients[0],
        bias=None if bias is None else gradients[1],
        slots=work.slots,
        L=_constants(with_strides(request, gradients[0].stride()).layer),
        SLOT=slot,
        SLOTS=_SUMS_IN_A_STEP // sums,
        SUMS=sums,
        num_warps=256 // target.lanes,
    )
    return gradients


def _patches(layer: Layer, shape: Shape, rows: int) -> int:
    return shape[0] * ceil(shape[2], rows * layer.stride_h) * ceil(shape[3], layer.stride_w)


def _depthwise_inputs(layer: Layer, shape: Shape, target: Target, numbers: Shape) -> Plan:
    tile = tiles.DepthwiseInputsTile(*numbers)
    lanes = tile.vector * tile.warps * target.lanes
    programs = ceil(_patches(layer, shape, tile.rows) * shape[1], lanes)
    keywords = {"rows": tile.rows, "LANES": lanes, "STAGES": tile.stages, "num_warps": tile.warps}
    return Plan(inputs.inputs_of_depthwise_conv, programs, keywords)


def _merged_inputs(layer: Layer, shape: Shape, target: Target, numbers: Shape) -> Plan:
    tile, block = tiles.MergedInputsTile(*numbers), block_of(layer, 16, target)
    programs = ceil(_patches(layer, shape, tile.rows), tile.patches)
    programs *= ceil(layer.groups, block.merge * tile.blocks)
    keywords = {
        "rows": tile.rows,
        "MERGE": block.merge,
        "BLOCK_IN": padded(block.merge * layer.group_in),
        "BLOCK_OUT": block.outputs,
        "BLOCKS": tile.blocks,
        "PATCHES": tile.patches,
        "STAGES": tile.stages,
        "num_warps": tile.warps,
    }
    return Plan(inputs.inputs_of_merged_conv, programs, keywords)


def _new_inputs(upstream: Tensor, weight: Tensor, height: int, width: int, request: str) -> Tensor:
    shape = upstream.shape[0], weight.shape[0], height, width
    order = order_of(decoded(request).layer.channels_last)
    return upstream.new_empty_strided(shape, strided.dense_strides(shape, order))


@launcher("grouped_conv_inputs", _new_inputs)
def input_gradient(
    upstream: Tensor, weight: Tensor, height: int, width: int, request: str
) -> Tensor:
    """Of this height and width. `weight` and the request's layer are the transposed problem's."""
    y = _new_inputs(upstream, weight, height, width, request)
    method, layer, key, tile = with_strides(request, weight.stride())
    target, shape = targets.of_key(key), tuple(y.shape)
    tile = tile or tiles.INPUTS[method](layer, shape, target)
    planner = _depthwise_inputs if method == "depthwise" else _merged_inputs
    plan = planner(layer, shape, target, tile)
    _triton.launch(
        plan.kernel,
        (plan.programs,),
        upstream,
        weight=weight,
        y=y,
        batch=shape[0],
        height=upstream.shape[2],
        width=upstream.shape[3],
        out_height=height,
        out_width=width,
        L=_constants(layer),
        **plan.keywords,
    )
    return y
