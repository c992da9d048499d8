"""4-bit layers, whoever quantised them, as matches: alone, or merged as 16-bit ones are."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.fx import Node

from rocmfx import _torch
from rocmfx._torch import autograd
from rocmfx.passes import merge_linears, nodes, reading
from rocmfx.passes.base import Match
from rocmfx.passes.fusions import products
from rocmfx.passes.linear_spelling import gating
from rocmfx.passes.nodes import value
from rocmfx.passes.reading import Inputs
from rocmfx.problems.linear_4bit import MOST_MERGED_ROWS, Linear4bit, Weight4bit


@dataclass(frozen=True)
class Layer:
    node: Node
    """Its result."""
    x: Node
    weight: tuple[Node, ...]
    bias: Node | None
    read_weight: Callable[..., Weight4bit]
    """Takes the values of `weight`."""
    rows: Callable[[Tensor], Tensor]
    """`[M, K]`, from the value of `x`."""
    restore: Callable[[Tensor, Tensor, Tensor], Tensor]
    """`restore(product, x, weight[0])`: from `[M, N]` to the node's own shape."""
    kind: Hashable
    """Equal for layers that can share a launch. None unless only the last axis of x changes."""
    input_scale_mode: str | None = None
    like_torchao: bool = False
    required: bool = False

    @property
    def can_grow(self) -> bool:
        """Whether it is W4A16 in inference, with the rows of x as those of its result."""
        trains = self.node.meta.get(autograd.NEEDS_GRADIENT, False)
        return self.kind is not None and not (self.input_scale_mode or trains)


def matches(first: Layer, later: Iterable[Layer]) -> Iterator[Match]:
    """Largest first. The `later` layers, of the same input, are read only if they could merge."""
    if first.can_grow and _torch.surely(math.prod(value(first.x).shape[:-1]) <= MOST_MERGED_ROWS):
        others = (each for each in later if each.can_grow and _can_join(first, each))
        group = [first, *itertools.islice(others, merge_linears.MOST_SIBLINGS - 1)]
        for gate, up in (group, group[::-1]) if len(group) == 2 else ():
            if found := gating(_end(gate), _end(up)):
                yield _match([gate, up], [found[0]], found[1], gated=True)
        if len(group) > 1:
            yield _match(group, [each.node for each in group])
        if (user := nodes.sole_user(_end(first))) and (activation := nodes.activation(user)):
            yield _match([first], [user], activation)
    yield _match([first], [first.node])


def readers_after(first: Layer) -> list[Node]:
    """The later nodes that read this layer's input."""
    pending, found = [_source(first.x)], set[Node]()
    while pending:
        users = [user for user in pending.pop().users if user not in found]
        found.update(users)
        pending += filter(_changes_nothing, users)
    return sorted(node for node in found if first.node < node)


def _changes_nothing(node: Node | None) -> bool:
    """A cast to the dtype that it has, as bitsandbytes makes on both sides of its product."""
    return nodes.is_cast(node) and value(node).dtype == value(nodes.operand(node)).dtype


def _source(node: Node) -> Node:
    while _changes_nothing(node):
        node = nodes.operand(node)
    return node


def _end(layer: Layer) -> Node:
    node = layer.node
    while (user := nodes.sole_user(node)) and _changes_nothing(user) and user.args[0] is node:
        node = user
    return node


def _can_join(first: Layer, other: Layer) -> bool:
    if first.kind != other.kind or _source(first.x) is not _source(other.x):
        return False
    return reading.same(*(value(each.node).shape[:-1] for each in (first, other)))


def _match(
    group: Sequence[Layer], outputs: Sequence[Node], activation: str = "none", gated: bool = False
) -> Match:
    first, inputs = group[0], Inputs([group[0].x])
    weights = [list(map(inputs.read, each.weight)) for each in group]
    biases = [each.bias and inputs.read(each.bias) for each in group]

    def describe(*values: Tensor) -> Linear4bit:
        given = ([read(values) for read in readers] for readers in weights)
        return Linear4bit(
            first.rows(values[0]),
            tuple(each.read_weight(*tensors) for each, tensors in zip(group, given)),
            tuple(read(values) if read else None for read in biases),
            first.input_scale_mode,
            first.like_torchao,
            activation,
            gated,
        )

    def finish(results: tuple[Tensor, ...], *values: Tensor) -> tuple[Tensor, ...]:
        shaped = zip(group, results, weights)
        return tuple(each.restore(y, values[0], readers[0](values)) for each, y, readers in shaped)

    anchors = tuple(each.node for each in group) if len(group) > 1 else ()
    match = Match(
        tuple(inputs.nodes), tuple(outputs), describe, finish, anchors, required=first.required
    )
    return products.offering(match, is_bare=activation == "none") if first.can_grow else match
