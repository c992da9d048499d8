"""Advancing counters, such as the length of each layer's cache, in one launch and not one each."""

import collections
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from rocmfx import _torch
from rocmfx.graph.capture import Captured

aten = torch.ops.aten

_FOR_MANY: dict[Any, Any] = {
    aten.add_.Tensor: aten._foreach_add_.Scalar,
    aten.sub_.Tensor: aten._foreach_sub_.Scalar,
}


def advance_together(captured: Captured) -> None:
    """Merge equal steps of counters that nothing reads afterwards, at the end of the graph.

    A counter is an input that holds one integer, so the order of its steps makes no difference.
    """
    graph, groups = captured.module.graph, collections.defaultdict[Any, dict[Node, Node]](dict)
    repeats = collections.Counter[Any]()
    for counter, step in _last_steps(captured):
        value = counter.meta["val"]
        kind = step.target, step.args[1], value.dtype, value.device
        repeats[kind, counter] += 1
        groups[kind, repeats[kind, counter]][counter] = step
    for ((op, amount, *_), _), steps in reversed(groups.items()):
        if len(steps) < 2:
            continue
        with graph.inserting_before(graph.output_node()):
            merged = graph.call_function(_FOR_MANY[op], ([*steps], amount))
        for counter, step in steps.items():
            step.replace_all_uses_with(step.all_input_nodes[0])
            graph.erase_node(step)
            for storage in _torch.storages(counter.meta["val"]):
                captured.writers[storage].append(merged)


def _last_steps(captured: Captured) -> Iterator[tuple[Node, Node]]:
    """Each step by a constant after which its counter has no other use, from the last one back."""
    unread = _counters(captured)
    for node in reversed(captured.module.graph.nodes) if unread else ():
        is_step = node.target in _FOR_MANY and type(node.args[1]) is int and not node.kwargs
        for storage in _torch.storages([x.meta.get("val") for x in node.all_input_nodes]):
            if is_step and _is_counter(node) and (counter := unread.get(storage)):
                yield counter, node
            else:
                unread.pop(storage, None)


def _counters(captured: Captured) -> dict[Any, Node]:
    """By their storage. Inputs that share one are left out."""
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
