"""Counters, such as the length of each layer's cache, at a cost that does not grow with layers.

A counter is an input that holds one integer. No two are taken to hold the same. Each layer of a
static cache makes its positions as `arange(tokens) + length`, and then steps its length in place:
two launches, where our kernels read the positions. Here all steps become one launch at the end of
the graph. Until then a length stays as it is, and so is itself the position of a single token.
"""

import collections
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from rocmfx import _torch
from rocmfx.graph.capture import Captured
from rocmfx.runtime.advancing import ADVANCE

aten = torch.ops.aten

_SIGNS: dict[Any, int] = {aten.add_.Tensor: 1, aten.sub_.Tensor: -1}
_LARGEST_STEP = 2**20  # so that a sum of steps fits any counter's dtype


def merge(captured: Captured) -> None:
    """Share the launches of the graph's counters. It runs once every pass has."""
    if captured.trains:  # a backward pass may read a counter, or run a part of the graph again
        return
    for steps in _last_steps(captured):
        if len(steps) > 1:
            advance = _advance_together(captured, steps)
            for counter in [x for x in steps if captured.writers_of(x) == [advance]]:
                _view_as_position(captured, counter)


def _last_steps(captured: Captured) -> Iterable[dict[Node, list[Node]]]:
    """For each dtype and device, each counter's steps after which it has no other use."""
    unread = _counters(captured)
    found = collections.defaultdict[Any, dict[Node, list[Node]]](dict)
    for node in reversed(captured.module.graph.nodes) if len(unread) > 1 else ():
        for storage in _torch.storages([x.meta.get("val") for x in node.all_input_nodes]):
            if (counter := unread.get(storage)) and _is_step(node, counter):
                found[_kind(counter)].setdefault(counter, []).append(node)
            else:
                unread.pop(storage, None)
    return found.values()


def _counters(captured: Captured) -> dict[Any, Node]:
    """Those that the graph writes to, by their storage. Inputs that share one are left out."""
    owners = collections.defaultdict[Any, list[Node]](list)
    for node in captured.inputs:
        for storage in _torch.storages(node.meta.get("val")) & captured.writers.keys():
            owners[storage].append(node)
    return {storage: x for storage, (x, *others) in owners.items() if not others and _is_counter(x)}


def _is_counter(node: Node) -> bool:
    """Whether it is one integer, and all of its storage."""
    value = node.meta["val"]
    if not (_torch.is_plain(value) and value.dtype in (torch.int32, torch.int64)):
        return False
    sizes = value.numel() * value.itemsize, value.untyped_storage().nbytes()
    return all(_torch.surely(size == value.itemsize) for size in sizes)


def _is_step(node: Node, counter: Node) -> bool:
    """Whether a node on this counter's storage moves all of it by a constant."""
    if node.target not in _SIGNS or node.kwargs or type(amount := node.args[1]) is not int:
        return False
    return abs(amount) <= _LARGEST_STEP and _is_counter(node) and _kind(node) == _kind(counter)


def _kind(node: Node) -> tuple[torch.dtype, torch.device]:
    return node.meta["val"].dtype, node.meta["val"].device


def _advance_together(captured: Captured, steps: dict[Node, list[Node]]) -> Node:
    graph, counters = captured.module.graph, sorted(steps)
    amounts = [sum(_SIGNS[x.target] * _amount(x) for x in steps[counter]) for counter in counters]
    with graph.inserting_before(graph.output_node()):
        advance = graph.call_function(ADVANCE, (counters, amounts))
    for counter in counters:
        for step in steps[counter]:  # from the last one back, so that none has a user
            graph.erase_node(step)
        for storage in _torch.storages(counter.meta["val"]):
            captured.writers[storage].append(advance)
    return advance


def _amount(step: Node) -> int:
    assert isinstance(step.args[1], int)
    return step.args[1]


def _view_as_position(captured: Captured, counter: Node) -> None:
    """For a counter that holds still until the graph ends."""
    graph = captured.module.graph
    for position, offsets in list(_stored_positions(captured, counter)):
        if not _torch.surely(position.meta["val"].numel() == 1):
            continue
        shape = [1] * position.meta["val"].dim()
        with graph.inserting_before(position), _torch.faking(captured.fake_mode):
            view = graph.call_function(aten.view.default, (counter, shape))
            view.meta = position.meta | {"val": counter.meta["val"].view(shape)}
        position.replace_all_uses_with(view)
        graph.erase_node(position)
        if not offsets.users:
            graph.erase_node(offsets)


def _stored_positions(captured: Captured, counter: Node) -> Iterator[tuple[Node, Node]]:
    """Each `arange(tokens) + counter` that Inductor would store for our kernels, with its range."""
    for length, node in _uses(counter):
        if node.target is not aten.add.Tensor or node.kwargs or len(node.all_input_nodes) != 2:
            continue
        (offsets,) = (x for x in node.all_input_nodes if x is not length)
        if offsets.target is not aten.arange.default or _kind(offsets) != _kind(counter):
            continue
        if captured.writers_of(node) or captured.writers_of(offsets):
            continue
        readers = list(_readers(node))  # another's op, or the caller, might keep what it is given
        if any(map(_torch.is_ours, readers)) and all(
            _torch.is_ours(x) or _torch.is_aten(x) for x in readers
        ):
            yield node, offsets


def _uses(counter: Node) -> Iterator[tuple[Node, Node]]:
    """Its users, also through views that change nothing, each after the operand that it takes."""
    for user in counter.users:
        yield counter, user
        value = user.meta.get("val")
        if _torch.is_view(user) and _torch.storages(value) == _torch.storages(counter.meta["val"]):
            is_same = isinstance(value, Tensor) and value.shape == counter.meta["val"].shape
            yield from _uses(user) if is_same and _kind(user) == _kind(counter) else ()


def _readers(node: Node) -> Iterator[Node]:
    """The nodes that use this one's memory, but for those that only pass it on."""
    memory = _torch.storages(node.meta["val"])
    for user in node.users:
        if memory & _torch.storages(user.meta.get("val")) and user.op != "output":
            yield from _readers(user)
        else:
            yield user
