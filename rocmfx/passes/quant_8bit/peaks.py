"""The largest magnitude in each block, as `amax(abs(x))` or from the least and the greatest."""

import operator
from typing import NamedTuple

from torch.fx import Node

from rocmfx import _torch
from rocmfx.passes import nodes, reading
from rocmfx.passes.base import NearMiss
from rocmfx.passes.nodes import aten, is_call, operand, value
from rocmfx.passes.quant_8bit.steps import link_of, unchanged_from
from rocmfx.problems.quant_8bit import Step

_GREATEST = (aten.amax.default, aten.max.dim, aten.max.default)
_LEAST = (aten.amin.default, aten.min.dim, aten.min.default)
_MOST_STEPS = 24


class Peak(NamedTuple):
    x: Node
    block: int
    """The length of the axis that is reduced."""


def read(node: Node) -> Peak | None:
    if reduction := _reduction(node, _GREATEST):
        size = unchanged_from(operand(reduction))[-1]
        return Peak(operand(size), _block(reduction)) if is_call(size, aten.abs.default) else None
    if is_call(node, aten.maximum.default) and all(isinstance(x, Node) for x in node.args):
        for below, above in ((operand(node), operand(node, 1)), (operand(node, 1), operand(node))):
            if is_call(below, aten.neg.default, aten.abs.default):
                above = operand(above) if is_call(above, aten.abs.default) else above
                least = _reduction(_before(operand(below), Step("at_most")), _LEAST)
                greatest = _reduction(_before(above, Step("at_least")), _GREATEST)
                if least and greatest and _are_alike(least, greatest):
                    return Peak(operand(greatest), _block(greatest))
    return None


def is_near(node: Node) -> bool:
    """Whether the node follows, element by element, from some maximum."""
    level = {node}
    for _ in range(_MOST_STEPS):
        level = {x for each in level if _is_passed(each) for x in _torch.operands_read(each)}
        if any(is_call(x, *_GREATEST) for x in level):
            return True
    return False


def _is_passed(node: Node) -> bool:
    is_named = is_call(node, operator.getitem, aten.repeat_interleave.self_int, *nodes.RESHAPES)
    return is_named or _torch.is_view(node) or _torch.is_elementwise(node)


def _reduction(node: Node, ops: tuple[object, ...]) -> Node | None:
    if is_call(node, operator.getitem) and node.args[1] == 0:
        node = operand(node)
    return node if is_call(node, *ops) else None


def _before(node: Node, bound: Step) -> Node:
    """What the node bounds by zero, which changes no peak, or else the node itself."""
    link = link_of(node)
    return link.source if link and link.steps == (bound,) else node


def _are_alike(least: Node, greatest: Node) -> bool:
    given = [nodes.arguments(x) for x in (least, greatest)]
    is_reduced_alike = all(given[0].get(name) == given[1].get(name) for name in ("dim", "keepdim"))
    return operand(least) is operand(greatest) and is_reduced_alike


def _block(reduction: Node) -> int:
    shape, axes = value(operand(reduction)).shape, nodes.arguments(reduction).get("dim")
    axes = [axes] if isinstance(axes, int) else axes or range(len(shape))
    reduced = {axis % max(len(shape), 1) for axis in axes}
    long = {axis for axis, size in enumerate(shape) if not reading.is_one(size)}
    if shape and reduced & long == {len(shape) - 1}:
        return shape[-1]
    if long <= reduced:
        raise NearMiss("its one scale needs the whole tensor's peak, which takes a second kernel")
    raise NearMiss("the elements that share a scale are not a stretch of one row")
