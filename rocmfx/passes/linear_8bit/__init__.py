"""Linear on FP8 or INT8 weights, and on those that `quantize` makes, merged as 16-bit ones are."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from torch import Tensor
from torch.fx import Node

from rocmfx import _torch
from rocmfx._torch.coded import OUT_DTYPE
from rocmfx.options import Options
from rocmfx.passes import merge_linears, nodes, reading
from rocmfx.passes.base import LeftAlone, Match, NearMiss, Pass
from rocmfx.passes.fusions import adapters
from rocmfx.passes.fusions.products import offering
from rocmfx.passes.linear_8bit import products, quantiser, tail
from rocmfx.passes.linear_8bit.dequantised import Dequantised
from rocmfx.passes.linear_8bit.operands import Input, Scales
from rocmfx.passes.linear_8bit.products import Layer
from rocmfx.passes.linear_8bit.quantiser import FoundQuantiser
from rocmfx.passes.linear_spelling import gating
from rocmfx.passes.nodes import aten, value
from rocmfx.passes.reading import Inputs, Values
from rocmfx.problems.linear_8bit import Linear8bit, Weight8bit

_MOST_STEPS = 5  # from an input's codes to a product
_UNSCALED = Scales(1.0)


def recognise(node: Node, options: Options) -> Iterator[Match]:
    if (first := _layer(node, options)) is None:
        return
    may_merge = options.merge_linears and not nodes.excluding(node, options)
    group = [first, *(_siblings(first, options) if may_merge else ())]
    group = group[: merge_linears.MOST_SIBLINGS]
    for gate, up in (group, group[::-1]) if len(group) == 2 else ():
        if _axes(gate) == _axes(up) and (found := gating(gate.end, up.end)):
            yield _with_offers([gate, up], [found[0]], found[1], gated=True)
    if len(group) > 1:
        yield _with_offers(group, [each.end for each in group])
    if (user := nodes.sole_user(first.end)) and (activation := nodes.activation(user)):
        yield _with_offers([first], [user], activation)
    yield _with_offers([first], [first.end])


def _layer(node: Node, options: Options) -> Layer | None:
    product = products.read(node, options)
    return product and tail.whole(product)


def _axes(layer: Layer) -> object:
    """Equal where two results of one shape hold their rows in one order."""
    axes = layer.spelling.result_axes
    return axes != tuple(sorted(axes)) and axes


def _siblings(first: Layer, options: Options) -> Iterator[Layer]:
    """The later layers that can share a launch with this one."""
    reached = frontier = set(first.x.source.users)
    for _ in range(_MOST_STEPS if first.x.is_coded else 0):
        steps = (x for x in frontier if _torch.is_view(x) or _torch.is_elementwise(x))
        frontier = {user for step in steps for user in step.users}
        reached = reached | frontier
    for node in sorted(x for x in reached if first.spelling.node < x):
        with contextlib.suppress(NearMiss):  # it is reported at its own anchor
            other = None if nodes.excluding(node, options) else _layer(node, options)
            if other and _can_join(first, other):
                yield other


def _can_join(first: Layer, other: Layer) -> bool:
    def kind(layer: Layer) -> object:
        spelling, weight = layer.spelling, layer.weight
        block = None
        if isinstance(weight, Dequantised):
            block = weight.block if spelling.weight_axes == (0, 1) else weight.block[::-1]
            weight = weight.codes
        of_x = layer.x.source, layer.x.scales, spelling.x_axes, spelling.depth
        of_weight = value(weight).dtype, layer.scales.block if layer.scales else block, layer.scheme
        return of_x, of_weight, value(layer.end).dtype, adapters.is_down(spelling)

    shapes = (value(each.spelling.x).shape for each in (first, other))
    is_alike = kind(first) == kind(other) and reading.same(*shapes)
    return is_alike and merge_linears.are_comparable(first.spelling, other.spelling)


def _with_offers(
    group: Sequence[Layer], outputs: Sequence[Node], activation: str = "none", gated: bool = False
) -> Match:
    first, match = group[0], _match(group, outputs, activation, gated)
    is_bare = activation == "none" and not gated
    if not all(each.spelling.keeps_rows for each in group):
        return match
    if not (first.x.is_coded or first.scheme == "fp8_w8a8"):
        return offering(match, is_bare)

    def joins(taken: Collection[Node]) -> Iterator[Match | LeftAlone]:
        found = quantiser.read(group, match, taken)
        if isinstance(found, FoundQuantiser):
            layers = [_reading(each, found.x) for each in group]
            larger = _quantising(_match(layers, outputs, activation, gated), found)
            yield LeftAlone(found.node, quantiser.SHARES_A_LAUNCH)  # unless an offer has it
            for offer in (*offering(larger, is_bare).joins(taken), larger):
                if isinstance(offer, LeftAlone):
                    yield offer
                elif offer.inputs[0] not in found.too_late:
                    yield replace(offer, joined=(*offer.joined, found.node))
        elif found:
            yield found
        for offer in offering(match, is_bare=False).joins(taken):  # with the quantiser left apart
            if isinstance(offer, LeftAlone) or offer.inputs[0] is match.inputs[0]:
                yield offer

    return replace(match, joins=joins)


def _reading(layer: Layer, x: Node) -> Layer:
    """The layer on another tensor with the same rows, and with its result in that one's axes."""
    axes = tuple(range(value(x).dim()))
    spelling = replace(layer.spelling, x=x, x_axes=axes, result_axes=axes)
    return replace(layer, spelling=spelling, x=Input(x), reshapes=())


def _quantising(match: Match, found: FoundQuantiser) -> Match:
    shapes, quantizer = [nodes.shape(y) for y in match.outputs], found.quantizer

    def describe(*values: Tensor) -> Linear8bit:
        problem = match.describe(*values)
        assert isinstance(problem, Linear8bit)
        return replace(problem, quantizer=quantizer)

    def finish(results: tuple[Tensor, ...], *values: Tensor) -> tuple[Tensor, ...]:
        return tuple(y.reshape(shape) for y, shape in zip(results, shapes, strict=True))

    return replace(match, describe=describe, finish=finish)


def _match(group: Sequence[Layer], outputs: Sequence[Node], activation: str, gated: bool) -> Match:
    first, inputs = group[0], Inputs()
    read_x, reshape_x = inputs.read(first.x.source), _repeating(first.x.reshapes, inputs)
    scale_x = (first.x.scales or _UNSCALED).reader(inputs) if first.x.is_coded else None
    weights = [_weight_reader(each, inputs) for each in group]
    biases = [each.bias and inputs.read(each.bias) for each in group]
    reshapes = [_repeating(each.reshapes, inputs) for each in group]
    spellings, dtype = [each.spelling for each in group], value(first.end).dtype
    quantizes_x = first.scheme == "fp8_w8a8"

    def describe(*values: Tensor) -> Linear8bit:
        rows = spellings[0].rows(reshape_x(read_x(values), values))
        return Linear8bit(
            scale_x(rows, values) if scale_x else rows,
            tuple(read(values)[0] for read in weights),  # type: ignore[arg-type]
            tuple(read(values).flatten() if read else None for read in biases),
            dtype,
            activation,
            gated,
            quantizes_x,
        )

    def finish(results: tuple[Tensor, ...], *values: Tensor) -> tuple[Tensor, ...]:
        x = reshape_x(read_x(values), values)
        return tuple(
            reshape(spelling.restore(result, x, read(values)[1]), values)
            for result, spelling, read, reshape in zip(results, spellings, weights, reshapes)
        )

    return Match(
        tuple(inputs.nodes),
        tuple(outputs),
        describe,
        finish,
        anchors=tuple(each.node for each in spellings),
        required=first.scheme is not None,
        fp8_needed=first.fp8_needed,
        int8_rows=first.int8_rows,
    )


def _repeating(reshapes: Sequence[Node], inputs: Inputs) -> Callable[[Tensor, Values], Tensor]:
    steps = [inputs.repeater(step) for step in reshapes]

    def reshaped(tensor: Tensor, values: Values) -> Tensor:
        for step in steps:
            tensor = step(tensor, values)
        return tensor

    return reshaped


def _weight_reader(
    layer: Layer, inputs: Inputs
) -> Callable[[Values], tuple[Tensor | Weight8bit, Tensor]]:
    """The function gives the `[N, K]` weight, and a tensor of the shape that the graph's has."""
    weight, spelling = layer.weight, layer.spelling
    read = weight.reader(inputs) if isinstance(weight, Dequantised) else inputs.read(weight)
    is_bare = isinstance(weight, Node) and not layer.scheme
    scale = (layer.scales or _UNSCALED).reader(inputs) if layer.scales or is_bare else None

    def matrix(values: Values) -> tuple[Tensor | Weight8bit, Tensor]:
        given = read(values)
        stored = given.codes if isinstance(given, Weight8bit) else given
        if scale:
            return scale(spelling.matrix(stored), values), stored
        if isinstance(given, Weight8bit):
            return given if spelling.weight_axes == (0, 1) else given.transposed(), stored
        return spelling.matrix(given), stored

    return matrix


def _in_product(node: Node) -> int:
    left = node.args[2 if node.target is OUT_DTYPE else 0]
    return math.prod(nodes.shape(node)) * nodes.shape(left)[-1]


_PRODUCTS = aten._scaled_mm, getattr(aten, "_scaled_mm_v2", None), aten._int_mm, OUT_DTYPE

PASS = Pass(
    "linear_8bit",
    nodes.Late(products.anchors),
    recognise,
    dict.fromkeys(filter(None, _PRODUCTS), _in_product),
)
