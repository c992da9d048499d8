"""The write of one new token to a static cache."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.fx import Node

from rocmfx import _torch
from rocmfx.passes import nodes, reading
from rocmfx.passes.base import LeftAlone
from rocmfx.passes.nodes import aten, is_call, operand, value
from rocmfx.passes.reading import is_one, same

_INDEXED = aten.index_copy_.default, aten.index_put_.default
_KEEPERS = aten.lift_fresh_copy.default, aten._to_copy.default, *reading.ALIASES, *nodes.CASTS


@dataclass(frozen=True)
class FoundWrite:
    node: Node
    """The op in place, whose result is the cache."""
    new: Node
    """One row of the cache, in its shape but for axes of size 1."""
    position: Node | None
    """None in a full sliding window, whose rows move back by one."""
    reader: Node
    """The node that reads `new`."""

    @property
    def cache(self) -> Node:
        return operand(self.node)


def read(node: Node, axis: int) -> FoundWrite | LeftAlone | None:
    """The write whose result `node` is, if any, to a cache with its tokens along `axis`."""
    if is_call(node, aten.copy_.default):
        return _slid(node, axis)
    if not is_call(node, *_INDEXED):
        return None
    found = _indexed(node, axis)
    return LeftAlone(node, found) if isinstance(found, str) else FoundWrite(node, *found, node)


def through_views(node: Node, before: Node) -> Iterator[LeftAlone]:
    """The last indexed write to the memory of `node`, where `node` is not its result."""
    while _torch.is_view(node):
        node = operand(node)
    writes, pending = [node] if is_call(node, *_INDEXED) else [], [node]
    for view in pending:
        users = [x for x in view.users if x < before and x.all_input_nodes[0] is view]
        pending += filter(_torch.is_view, users)
        writes += (x for x in users if is_call(x, *_INDEXED))
    if writes:
        yield LeftAlone(
            max(writes), "the cache is written through one view, and read through another"
        )


def _indexed(node: Node, axis: int) -> tuple[Node, Node] | str:
    """The new row and its position, or why the node writes something else."""
    given, cache = nodes.arguments(node), value(node)
    if node.target is aten.index_copy_.default:
        indices, new = {given["dim"] % cache.dim(): given["index"]}, given["source"]
    else:
        indices = {i: x for i, x in enumerate(given["indices"]) if x is not None}
        new = given["values"]
    if given.get("accumulate"):
        return "it adds to the cache, and does not replace a row"
    if axis not in indices:
        return "the cache is indexed along another axis than that of its tokens"
    position, row = value(indices[axis]), [*cache.shape[:axis], *cache.shape[axis + 1 :]]
    is_single = len(indices) == 1 and is_one(position.numel())
    if position.dtype not in (torch.int32, torch.int64) or not is_single:
        return "it writes to the cache at other than one position"
    if position.device != cache.device:
        return "its position is on another device than the cache"
    sizes = ([n for n in shape if not is_one(n)] for shape in (value(new).shape, row))
    if value(new).dtype != cache.dtype or not same(*sizes):
        return "what it writes to the cache is broadcast or cast on the way"
    return new, indices[axis]


def _slid(node: Node, axis: int) -> FoundWrite | LeftAlone:
    """`cache.copy_(x)`, where x is the cache rolled back by one, with a new last row."""
    filled, miss = node.args[1], LeftAlone(node, "it rewrites the cache, other than by sliding it")
    if not is_call(filled, *_INDEXED) or not is_call(rolled := operand(filled), aten.roll.default):
        return miss
    given, cache = nodes.arguments(rolled), value(node)
    shifts, axes = (nodes.constant(given[name], name) for name in ("shifts", "dims"))
    is_back = shifts == (-1,) and [x % cache.dim() for x in axes] == [axis]
    if operand(rolled) is not operand(node) or not is_back:
        return miss
    if isinstance(found := _indexed(filled, axis), str):
        return LeftAlone(node, found)
    new, position = found
    last = _literal(position)
    if last is None or not (last == -1 or same([last + 1], [cache.shape[axis]])):
        return miss
    for step, reader in ((rolled, filled), (filled, node)):
        if others := [x for x in reading.readers(step) if x is not reader]:
            return LeftAlone(node, f"the slid window is also {reading.use_by(others[0])}")
    return FoundWrite(node, new, None, filled)


def _literal(node: Node) -> int | None:
    """The one integer of a tensor that is written out in the model."""
    while is_call(node, *_KEEPERS):
        if value(node).dtype != value(operand(node)).dtype:
            return None
        node = operand(node)
    if node.op != "get_attr":
        return None
    with _torch.unset_fake_temporarily():
        literal = getattr(node.graph.owning_module, str(node.target))
        return None if literal.is_meta else int(literal)
