"""Reading tensors that hold a row, or a number, for each slot.

A reshape keeps the elements in order, so these readers look through any, and ask only how many
elements there are before an axis and after it.
"""

import math
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from rocmfx import _torch
from rocmfx._torch import autograd
from rocmfx.passes import nodes
from rocmfx.passes.nodes import aten, is_call, operand, value
from rocmfx.passes.reading import ALIASES, RESHAPES, is_one, number_in, same

INTEGERS = torch.int32, torch.int64
ADDS = aten.add.Tensor, aten.add_.Tensor
PRODUCTS = aten.mul.Tensor, aten.mul_.Tensor
ZEROS = aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default
CLAMPS = (
    *(aten.clamp.default, aten.clamp_.default, aten.clip.default, aten.clip_.default),
    *(aten.clamp_min.default, aten.clamp_max.default),
    *(aten.clamp_min_.default, aten.clamp_max_.default),
)
_FILLS = aten.masked_fill.Scalar, aten.masked_fill_.Scalar
_WHERES = aten.where.self, aten.where.ScalarOther, aten.where.ScalarSelf
_IN_ORDER = *nodes.COPIES, *RESHAPES, *ALIASES, aten.squeeze.default, aten.squeeze.dims
_RESIZES = aten.select.int, aten.slice.Tensor, aten.expand.default


def is_tensor(argument: Any) -> bool:
    return isinstance(argument, Node) and isinstance(argument.meta.get("val"), Tensor)


def trains(node: Node) -> bool:
    """Whether gradients flow through it."""
    return node.meta.get(autograd.NEEDS_GRADIENT, False)


def count(node: Node) -> int:
    return value(node).numel()


def equal(left: int, right: int) -> bool:
    return same([left], [right])


def as_exact_as(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    """The dtypes that values may pass through on their way between products in this one."""
    return dtype, torch.float32, torch.float64


def keeps(node: Node, dtypes: Collection[torch.dtype]) -> bool:
    """Whether the node gives its operand's elements in order, at most cast to one of `dtypes`."""
    if nodes.is_cast(node):
        before, after = value(operand(node)), value(node)
        is_alike = before.is_floating_point() == after.is_floating_point()
        return after.dtype in dtypes and (is_alike or before.dtype in dtypes)
    if is_call(node, *_RESIZES):  # with no guard, as a slice may be whole in this call alone
        return _torch.surely(count(node) == count(operand(node)))
    return is_call(node, *_IN_ORDER)


def source(node: Node, dtypes: Collection[torch.dtype]) -> Node:
    """The furthest node back that has these elements."""
    while keeps(node, dtypes):
        node = operand(node)
    return node


def integers(node: Node) -> Node:
    """`source` for indices. It stops at a narrower type, which would index otherwise."""
    while keeps(node, INTEGERS) and value(operand(node)).dtype in INTEGERS:
        node = operand(node)
    return node


def item(node: Node, index: int, *targets: object) -> Node | None:
    """The call of one of `targets` whose result number `index` this is."""
    is_item = is_call(node, operator.getitem) and node.args[1] == index
    return operand(node) if is_item and is_call(node.args[0], *targets) else None


def looked_up(node: Node) -> tuple[Node, Node] | None:
    """The table and the integers of `table[integers]`."""
    if is_call(node, aten.index_select.default):
        table, axis, index = operand(node), nodes.constant(node.args[1], "dim"), operand(node, 2)
        return (table, index) if axis in (0, -value(table).dim()) else None
    if is_call(node, aten.index.Tensor):
        index, *others = nodes.arguments(node)["indices"]
        if index is not None and not others and value(index).dtype in INTEGERS:
            return operand(node), index
    return None


def bounds(clamp: Node) -> tuple[float, float]:
    given = nodes.arguments(clamp)
    low, high = (nodes.constant(given.get(name), name) for name in ("min", "max"))
    return -math.inf if low is None else float(low), math.inf if high is None else float(high)


def zeroed(node: Node) -> tuple[Node, Node, bool] | None:
    """For a choice between a tensor and 0: the tensor, the mask, and whether the mask picks 0."""
    choices: list[tuple[Any, Any, Any, bool]] = []
    if is_call(node, *_FILLS):
        choices = [(node.args[0], node.args[2], node.args[1], True)]
    elif is_call(node, *_WHERES):
        mask, first, second = node.args
        choices = [(first, second, mask, False), (second, first, mask, True)]
    for kept, fill, mask, picks_zero in choices:
        if is_tensor(kept) and equal(count(kept), count(node)) and number_in(fill) == 0:
            return kept, mask, picks_zero
    return None


def is_per_slot(factor: Node, result: Node, slots: int) -> bool:
    """Whether `factor` has a number for each of the rows of `result`, as it broadcasts to them."""
    whole = [*value(result).shape]
    own = [1] * (len(whole) - value(factor).dim()) + [*value(factor).shape]
    while own and is_one(own[-1]):
        own.pop()
    return equal(count(factor), slots) and same(own, whole[: len(own)])


def grown(node: Node) -> tuple[int, int] | None:
    """For a node that repeats runs of its operand's elements: how often, and each run's length."""
    is_interleaved = is_call(node, aten.repeat_interleave.self_int) and len(node.args) > 2
    if not (is_interleaved or is_call(node, aten.expand.default, aten.repeat.default)):
        return None
    after: Sequence[int] = value(node).shape
    before = [1] * (len(after) - value(operand(node)).dim()) + [*value(operand(node)).shape]
    changed = [axis for axis, pair in enumerate(zip(before, after)) if not equal(*pair)]
    if len(changed) != 1 or (is_interleaved and node.args[2] is None):
        return None
    (axis,) = changed
    return after[axis] // before[axis], math.prod(before[axis + is_interleaved :])


def is_top_k(ids: Node, experts: int, k: int | None = None) -> bool:
    """Whether these are surely indices from `topk` over at most this many, as it gave them.

    With `k`, each run of that many has to be one token's.
    """
    root = integers(ids)
    if not (call := item(root, 1, aten.topk.default)) or _is_written(root):
        return False
    axis = nodes.constant(nodes.arguments(call)["dim"], "dim")
    is_last = axis in (-1, value(root).dim() - 1)
    if k is not None and not (is_last and equal(value(root).shape[-1], k)):
        return False
    return _torch.surely(value(operand(call)).shape[axis] <= experts)


def _is_written(node: Node) -> bool:
    """Whether anything writes to it, or to a view or copy of it."""
    return any(
        node in _torch.operands_written(user)
        or (_passes_on(user) and user.args[0] is node and _is_written(user))
        for user in node.users
    )


def _passes_on(node: Node) -> bool:
    return _torch.is_view(node) or is_call(node, operator.getitem, *nodes.CASTS, *nodes.COPIES)
