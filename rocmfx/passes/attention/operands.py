"""Q, K and V: looking through the scalings, copies and repeats that a kernel does not need."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Node

from rocmfx import _torch
from rocmfx._torch import autograd
from rocmfx.passes import nodes, reading
from rocmfx.passes.nodes import aten, is_call, operand, value
from rocmfx.passes.reading import Inputs, Values, is_one, same
from rocmfx.problems import HALVES

_DEEPEST = 16


@dataclass(frozen=True)
class Operand:
    """A node's tensor, seen as a stack of matrices.

    Each leading axis of the product is a run of the node's axes, which is empty where the
    product broadcasts. In K and V the last may be shorter than the product's: then each of their
    heads serves several in a row.
    """

    node: Node
    lead: tuple[tuple[int, ...], ...]
    rows: tuple[int, ...]
    columns: int
    scale: float = 1.0

    @staticmethod
    def of_matrices(node: Node, n_lead: int) -> "Operand":
        rank = value(node).dim()
        lead = tuple((axis,) if axis >= 0 else () for axis in range(rank - 2 - n_lead, rank - 2))
        return Operand(node, lead, (rank - 2,), rank - 1)

    @property
    def order(self) -> list[int]:
        return [*(axis for run in self.lead for axis in run), *self.rows, self.columns]

    def lead_sizes(self, tensor: Tensor) -> list[int]:
        return [math.prod(tensor.shape[axis] for axis in run) for run in self.lead]

    def below(self, axes_of: Callable[[int], tuple[int, ...]]) -> "Operand | None":
        """The same matrices in the node's own operand, given what each axis was there."""
        lead = tuple(tuple(old for axis in run for old in axes_of(axis)) for run in self.lead)
        rows, columns = tuple(old for x in self.rows for old in axes_of(x)), axes_of(self.columns)
        if not rows or len(columns) != 1:
            return None
        return Operand(operand(self.node), lead, rows, columns[0], self.scale)


@dataclass(frozen=True)
class Leeway:
    """What may be looked through, besides copies and views."""

    scalings: bool = False
    repeats: bool = False
    casts_from: torch.dtype | None = None


def source(start: Operand, leeway: Leeway) -> Operand:
    """The furthest tensor back that holds the same matrices, in the best form for a kernel."""

    def merit(each: Operand) -> tuple[bool, ...]:
        tensor = value(each.node)
        return tensor.dtype in HALVES, is_one(tensor.stride(each.columns))

    return max(reversed([x for x in upstream(start, leeway) if len(x.rows) == 1]), key=merit)


def reader(inputs: Inputs, node: Node) -> Callable[[Values], Tensor]:
    """Reads the node's tensor, as a copy if it has a stride of 0 and needs a gradient.

    Folding would drop that axis, and its first entry would get the gradients of all.
    """
    read, tensor = inputs.read(node), value(node)
    axes = zip(tensor.shape, tensor.stride())
    repeats = any(_torch.surely(step == 0) and not is_one(size) for size, step in axes)
    if repeats and node.meta.get(autograd.NEEDS_GRADIENT):
        return lambda values: read(values).contiguous()
    return read


def broadcast_reader(inputs: Inputs, node: Node) -> Callable[[Values], Tensor]:
    """`reader`, for a tensor that is broadcast anyway, so that no `expand` of it need be copied."""
    while is_call(node, aten.expand.default) and node.meta.get(autograd.NEEDS_GRADIENT):
        node = operand(node)
    return reader(inputs, node)


def pages(start: Operand, leeway: Leeway) -> tuple[Operand, Node] | None:
    """For matrices gathered by `cache[table]`: the cache as [pages, Hk, size, D], and the table."""
    *_, last = upstream(start, leeway)
    if not is_call(last.node, aten.index.Tensor):
        return None
    given = nodes.arguments(last.node)
    table, *others = given["indices"]
    if others or table is None or value(table).dtype not in (torch.int32, torch.int64):
        return None
    if value(table).dim() != 2 or value(table).device != value(last.node).device:
        return None
    if len(last.order) != 5 or len(last.rows) != 2 or (last.order[0], last.rows[0]) != (0, 1):
        return None
    _, head, _, row, column = (axis - 1 for axis in last.order)
    return Operand(given["self"], ((0,), (head,)), (row,), column, last.scale), table


def upstream(current: Operand | None, leeway: Leeway) -> Iterator[Operand]:
    """The operand, and then each tensor further back that holds the same matrices."""
    for _ in range(_DEEPEST):
        if current is None:
            return
        yield current
        current = _step_back(current, leeway)


def _step_back(current: Operand, leeway: Leeway) -> Operand | None:
    node = current.node
    if node.op != "call_function" or not node.args or not isinstance(node.args[0], Node):
        return None
    before, after = operand(node), value(node)
    if not isinstance(value(before), Tensor):
        return None
    if order := reading.permutation(node):
        return current.below(lambda axis: (order[axis],))
    if is_call(node, *reading.RESHAPES) and value(before).dim() != after.dim():
        return _unreshaped(current, value(before).shape, after.shape)
    if _only_moves(node) and same(value(before).shape, after.shape):
        return replace(current, node=before)
    if nodes.is_cast(node) and value(before).dtype in (leeway.casts_from, after.dtype):
        return replace(current, node=before) if after.is_floating_point() else None
    if leeway.repeats and _repeats_heads(current):
        return replace(current, node=before)
    if leeway.scalings and is_call(node, *reading.SCALINGS):
        number = reading.multiplier(node, before) if value(before).dtype == after.dtype else None
        return replace(current, node=before, scale=current.scale * number) if number else None
    return None


def _only_moves(node: Node) -> bool:
    """Whether the node changes no element's index, provided that it keeps the shape."""
    if is_call(node, aten.detach.default):  # in training it has to stay, and stop the gradient
        return not autograd.is_recorded(node)
    views = (aten.slice.Tensor, aten.expand.default, aten.alias.default)
    return is_call(node, *nodes.COPIES, *reading.RESHAPES, *views)


def _unreshaped(current: Operand, before: torch.Size, after: torch.Size) -> Operand | None:
    """Through a reshape that merges two axes, or inserts one of size 1."""
    for at in (*current.order[:-1][::-1], current.columns):
        if same(before[:at], after[:at]):
            if same(before[at + 2 :], after[at + 1 :]) and len(before) == len(after) + 1:
                return current.below(lambda x, at=at: (x, x + 1) if x == at else (x + (x > at),))  # type: ignore[misc]
            if is_one(after[at]) and same(before[at:], after[at + 1 :]):
                return current.below(lambda x, at=at: () if x == at else (x - (x > at),))  # type: ignore[misc]
    return None


def _repeats_heads(current: Operand) -> bool:
    """Whether the node only repeats each entry along the last leading axis."""
    node = current.node
    if not current.lead or not current.lead[-1]:
        return False
    if not is_call(node, aten.expand.default, aten.repeat.default, aten.repeat_interleave.self_int):
        return False
    axis, before, after = current.lead[-1][-1], [*value(operand(node)).shape], [*value(node).shape]
    # `repeat` tiles, which is the same as interleaving only for a single entry.
    if len(before) != len(after) or (
        node.target == aten.repeat.default and not is_one(before[axis])
    ):
        return False
    return same(before[:axis] + before[axis + 1 :], after[:axis] + after[axis + 1 :])
