"""Residual adds: those after a product, and the one before a norm."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.fx import Node

from rocmfx.passes import linear_spelling, nodes, reading
from rocmfx.passes.base import LeftAlone
from rocmfx.passes.fusions import norms
from rocmfx.passes.fusions.norms import FoundNorm
from rocmfx.passes.nodes import aten, is_call, operand, value

_MOST_ADDS = 2  # attention and an MLP side by side both add to the stream


class Add(NamedTuple):
    node: Node
    other: Node


@dataclass(frozen=True)
class FoundBranch:
    """`node = residual + norm(x)`."""

    node: Node
    x: Node
    residual: Node
    norm: FoundNorm | None


def terms(node: Node, spare: Node | None = None) -> tuple[Node, Node] | None:
    """The operands of a plain sum of two tensors of its own shape. It may overwrite `spare`."""
    is_in_place = is_call(node, aten.add_.Tensor) and node.args[0] is spare
    if not (is_call(node, aten.add.Tensor) or is_in_place) or nodes.arguments(node)["alpha"] != 1:
        return None
    found = [x for x in node.args if isinstance(x, Node) and isinstance(value(x), Tensor)]
    if len(set(found)) != 2 or not all(
        reading.same(value(x).shape, value(node).shape) for x in found
    ):
        return None
    return found[0], found[1]


def onward(node: Node) -> tuple[Node, Node | None]:
    """The last view of these rows that has one reader, and that reader."""
    while (user := nodes.sole_user(node)) and norms.same_rows(user) and operand(user) is node:
        node = user
    return node, user


def source(node: Node) -> Node:
    """What these rows are a view of."""
    while norms.same_rows(node):
        node = operand(node)
    return node


def after(product: Node, taken: Collection[Node]) -> Iterator[Add]:
    """The sums, one after another, that nothing reads the product before."""
    for _ in range(_MOST_ADDS):
        last, user = onward(product)
        if not (user and user not in taken and (pair := _alike(user, last))):
            return
        yield Add(product := user, pair[pair[0] is last])


def before(total: Node, taken: Collection[Node]) -> FoundBranch | LeftAlone | None:
    """The sum that a norm reads, unless it is for the epilogue of the product before it."""
    if total in taken or not (pair := _alike(total)):
        return None
    residual, x = sorted(pair)  # the branch is computed from the stream, so it comes later
    norm = norms.read(source(x))
    if not isinstance(norm, FoundNorm):
        return None if _ends_a_product(x) else FoundBranch(total, x, residual, None)
    steps = norm.steps_to(x)
    if reader := norms.other_reader(steps, {*steps, total}):
        return LeftAlone(norm.node, f"the norm is also {reading.use_by(reader)}")
    return None if residual in steps else FoundBranch(total, norm.x, residual, norm)


def _alike(node: Node, spare: Node | None = None) -> tuple[Node, Node] | None:
    pair = terms(node, spare)
    return pair if pair and all(value(x).dtype == value(node).dtype for x in pair) else None


def _ends_a_product(node: Node, adds: int = _MOST_ADDS) -> bool:
    """Whether it is a Linear layer's result, or a sum with one, as an adapter makes."""
    while nodes.is_cast(node) or norms.same_rows(node):
        node = operand(node)
    if linear_spelling.read_linear(node):
        return True
    return adds > 0 and any(_ends_a_product(x, adds - 1) for x in terms(node) or ())
