"""Between the two products of experts: the activation, the gate and their clamps."""

import operator
from collections.abc import Callable
from typing import NamedTuple

from torch.fx import Node

from rocmfx.passes import nodes
from rocmfx.passes.base import NearMiss
from rocmfx.passes.experts import rows
from rocmfx.passes.nodes import aten, is_call, name_of, operand, value
from rocmfx.passes.reading import SCALINGS, multiplier, number_in, same
from rocmfx.problems.experts import UNBOUNDED, Bounds, Gating

Skip = Callable[[Node], Node]
"""Goes back past the nodes that change nothing."""

_SPLITS = aten.chunk.default, aten.split.Tensor, aten.split_with_sizes.default


class Columns(NamedTuple):
    """Some of the last axis of a node."""

    node: Node
    taken: range
    width: int
    """Of the axis that they were taken from."""


def read(hidden: Node, skip: Skip) -> tuple[Gating, Columns, Columns | None]:
    """What the second product's input is made of: the gating, the gate, and up if there is one."""
    hidden = skip(hidden)
    if found := _activated(hidden, skip):
        return found[0], _columns(found[1], skip), None
    if sides := _sides(hidden, skip):
        for gate, up in (sides, sides[::-1]):
            if found := _activated(gate, skip):
                up, offset = _unshifted(up, skip)
                up, bounds = _unclamped(up, skip)
                gating = found[0]._replace(up_bounds=bounds, up_offset=offset)
                return gating, _columns(found[1], skip), _columns(up, skip)
        raise NearMiss("its gate has no activation that a kernel applies")
    raise NearMiss(f"its hidden rows pass through {name_of(hidden)}, which no kernel applies")


def _sides(node: Node, skip: Skip) -> tuple[Node, Node] | None:
    """The factors of a product of two tensors that have one shape."""
    if not is_call(node, *rows.PRODUCTS) or not rows.is_tensor(node.args[1]):
        return None
    left, right = operand(node), operand(node, 1)
    return (skip(left), skip(right)) if same(value(left).shape, value(right).shape) else None


def _activated(node: Node, skip: Skip) -> tuple[Gating, Node] | None:
    node, after = _unclamped(node, skip)
    slope = 1.0
    if name := nodes.activation(node):
        inner = skip(operand(node))
    elif _is_square(node) and nodes.activation(skip(operand(node))) == "relu":
        name, inner = "relu_squared", skip(operand(skip(operand(node))))
    elif spelt_out := _silu(node, skip):
        name, (inner, slope) = "silu", spelt_out
    else:
        return None
    inner, before = _unclamped(inner, skip)
    return Gating(name, slope, before, after), inner


def _is_square(node: Node) -> bool:
    is_power = is_call(node, aten.pow.Tensor_Scalar) and number_in(node.args[1]) == 2
    return is_power or is_call(node, aten.square.default)


def _silu(node: Node, skip: Skip) -> tuple[Node, float] | None:
    """The x and the slope of `x * sigmoid(slope * x)`."""
    sides = _sides(node, skip)
    for x, sigmoid in (sides, sides[::-1]) if sides else ():
        if not is_call(sigmoid, aten.sigmoid.default):
            continue
        if (inner := skip(operand(sigmoid))) is x:
            return x, 1.0
        is_scaled = is_call(inner, *SCALINGS) and skip(operand(inner)) is x
        if is_scaled and (slope := multiplier(inner, operand(inner))):
            return x, slope
    return None


def _unclamped(node: Node, skip: Skip) -> tuple[Node, Bounds]:
    if is_call(node, *rows.CLAMPS):
        return skip(operand(node)), rows.bounds(node)
    return node, UNBOUNDED


def _unshifted(node: Node, skip: Skip) -> tuple[Node, float]:
    is_sum = is_call(node, *rows.ADDS) and nodes.arguments(node)["alpha"] == 1
    if is_sum and (offset := number_in(node.args[1])) is not None:
        return skip(operand(node)), offset
    return node, 0.0


def _columns(node: Node, skip: Skip) -> Columns:
    width = nodes.constant(value(node).shape[-1], "a width")
    is_piece = is_call(node, operator.getitem) and is_call(node.args[0], *_SPLITS)
    cut = operand(node) if is_piece else node
    if not (is_piece or is_call(node, aten.slice.Tensor)):
        return Columns(node, range(width), width)
    given, whole = nodes.arguments(cut), value(operand(cut))
    if nodes.constant(given["dim"], "dim") % whole.dim() != whole.dim() - 1:
        raise NearMiss("its gate and up are cut along another axis than the last")
    if is_piece:
        earlier = value(cut)[: nodes.constant(node.args[1], "a piece")]
        start = nodes.constant(sum(piece.shape[-1] for piece in earlier), "a width")
        taken = range(start, start + width)
    else:
        limits = (nodes.constant(given[name], name) for name in ("start", "end", "step"))
        taken = range(nodes.constant(whole.shape[-1], "a width"))[slice(*limits)]
    return Columns(skip(operand(cut)), taken, whole.shape[-1])
