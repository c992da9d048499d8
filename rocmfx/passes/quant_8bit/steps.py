"""Single nodes of a quantiser, as steps of its rule."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from rocmfx.passes import nodes, reading
from rocmfx.passes.nodes import aten, is_call, operand, value
from rocmfx.problems.produced import DTYPES
from rocmfx.problems.quant_8bit import Step, Steps, division, rounding

_REARRANGING = (
    *(*reading.RESHAPES, aten.squeeze.default, aten.squeeze.dims),
    *(*nodes.COPIES, aten.alias.default, aten.detach.default),
)
_CLAMPS = (aten.clamp.default, aten.clip.default, aten.clamp_min.default, aten.clamp_max.default)
_BOUNDS: dict[Any, Any] = {aten.maximum.default: "at_least", aten.minimum.default: "at_most"}
_FILLED: dict[Any, float] = {aten.zeros_like.default: 0.0, aten.ones_like.default: 1.0}
EXPANSIONS = (aten.expand.default, aten.expand_as.default)
_SUMS = (aten.add.Tensor, aten.add.Scalar)
_PRODUCTS = (aten.mul.Tensor, aten.mul.Scalar)
_QUOTIENTS = (aten.div.Tensor, aten.div.Scalar)


class Link(NamedTuple):
    """What a node does to each element of its one operand that is not a constant."""

    source: Node
    steps: Steps


def link_of(node: Node) -> Link | None:
    """None unless the node is a step on floats that keeps the elements in their order."""
    if not is_float(node) or node.op != "call_function" or not node.args:
        return None
    source, dtype = node.args[0], value(node).dtype
    if node.target in _BOUNDS and constant(source) is not None:
        source = node.args[1]
    if not is_float(source):
        return None
    assert isinstance(source, Node)
    if is_rearranging(node):
        return Link(source, ())
    if nodes.is_cast(node):
        return Link(source, () if value(source).dtype == dtype else rounding(dtype))
    if not reading.same(value(source).shape, value(node).shape):
        return None
    if (bounds := _bounds(node, source)) is not None:
        return Link(source, bounds)
    step = _arithmetic(node)
    return None if step is None else Link(source, (step, *rounding(dtype)))


def _bounds(node: Node, source: Node) -> Steps | None:
    given: dict[Any, Any]
    if is_call(node, *_CLAMPS):
        named = nodes.arguments(node)
        given = {"at_least": named.get("min"), "at_most": named.get("max")}
    elif is_call(node, *_BOUNDS):
        given = {_BOUNDS[node.target]: node.args[1 if source is node.args[0] else 0]}
    else:
        return None
    found = []
    for name, bound in given.items():
        if bound is not None:
            if (number := constant(bound)) is None:
                return None
            found.append(Step(name, reading.rounded(number, value(node).dtype)))
    return tuple(found)


def _arithmetic(node: Node) -> Step | None:
    if is_call(node, aten.reciprocal.default):
        return Step("reciprocal")
    if not is_call(node, *_SUMS, *_PRODUCTS, *_QUOTIENTS) or is_tensor(node.args[1]):
        return None  # how a tensor of no axes is rounded depends on where it lies
    number, device = float(nodes.constant(node.args[1], "a number")), value(node).device
    if node.target in _QUOTIENTS:
        return division(number, device) if number else None
    if node.target in _PRODUCTS:
        return Step("times", number)
    # A CPU rounds the term to the tensor's dtype first, and a GPU does not.
    number = reading.rounded(number, value(node).dtype) if device.type == "cpu" else number
    return Step("plus", number) if nodes.arguments(node)["alpha"] == 1 else None


def constant(argument: Any) -> float | None:
    """The value of a number, or of a tensor that the graph fills with one."""
    if is_call(argument, *_FILLED):
        return _FILLED[argument.target]
    if is_call(argument, aten.full_like.default):
        number = constant(argument.args[1])
    elif (nodes.is_cast(argument) or is_rearranging(argument)) and value(argument).dim():
        number = constant(operand(argument))
    else:
        return reading.number_in(argument)
    return None if number is None else reading.rounded(number, value(argument).dtype)


def is_rearranging(node: object) -> bool:
    """A view or copy with the same elements in the same order."""
    if is_call(node, aten.slice.Tensor, *EXPANSIONS):
        return reading.same(value(node).shape, value(operand(node)).shape)
    return is_call(node, *_REARRANGING)


def is_tensor(argument: Any) -> bool:
    return isinstance(argument, Node) and isinstance(argument.meta.get("val"), Tensor)


def is_float(argument: Any) -> bool:
    return is_tensor(argument) and value(argument).dtype in DTYPES


def unchanged_from(node: Node) -> list[Node]:
    """The node, then each before it that holds the same values in the same order."""
    chain = [node]
    while nodes.is_cast(node) or is_rearranging(node):
        if not is_float(source := operand(node)):
            break
        if value(node).dtype not in (torch.float32, value(source).dtype):
            break
        chain.append(node := source)
    return chain
