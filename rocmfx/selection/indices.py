"""The indices that some nodes use: how large they may be, and whether given values keep to that.

On a GPU an index out of range is an assertion that ruins the process, so it is looked for first.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from rocmfx import _torch
from rocmfx.graph import regions
from rocmfx.graph.capture import Captured
from rocmfx.passes import nodes
from rocmfx.passes.experts.products import grouped_ops
from rocmfx.passes.nodes import aten


def is_index(value: Any) -> bool:
    """Whether this tensor's values could be indices, offsets or counts."""
    return isinstance(value, Tensor) and value.dtype in (torch.int16, torch.int32, torch.int64)


def _used_by(node: Node) -> Iterator[tuple[Node, range]]:
    """Each index tensor of the node, with the values that it may hold."""
    if not _torch.is_aten(node):
        return
    given = nodes.arguments(node)
    if node.target is aten.embedding.default:
        yield given["indices"], range(nodes.shape(given["weight"])[0])
    elif node.target is aten.one_hot.default and given["num_classes"] != -1:
        yield given["self"], range(nodes.shape(node)[-1])
    elif isinstance(listed := given.get("indices"), list | tuple):  # x[a, :, b]
        sizes = nodes.shape(given["self"])
        for index in listed if any(isinstance(x, Node) for x in listed) else ():
            if index is not None and is_index(nodes.value(index)):
                yield index, range(-sizes[0], sizes[0])
            is_mask = index is not None and not is_index(nodes.value(index))
            sizes = sizes[nodes.value(index).dim() if is_mask else 1 :]
    elif isinstance(index := given.get("index", listed), Node) and is_index(nodes.value(index)):
        sizes, axis = nodes.shape(given["self"]) or [1], given.get("dim")  # gather, scatter, take
        yield index, range(torch.Size(sizes).numel() if axis is None else sizes[axis])


def _ends_of(node: Node) -> Node | None:
    """The offsets of a grouped product whose groups are of rows."""
    is_grouped = nodes.is_call(node, *grouped_ops()) and nodes.value(node).dim() == 2
    return nodes.arguments(node)["offs"] if is_grouped else None


def _is_partition(ends: Tensor, rows: int) -> bool:
    """Whether each row is in one group. A grouped product leaves garbage in any other."""
    return bool(ends[0] >= 0 and ends[-1] == rows and (ends.diff() >= 0).all())


def bounds(steps: Sequence[Node]) -> dict[Node, int]:
    """For each integer that `steps` turn into an index, the size of the smallest axis indexed."""
    found, inside = dict[Node, int](), set(steps)
    for step in steps:
        for index, allowed in _used_by(step):
            for source in regions.ancestors(
                [index],
                lambda x: is_index(x.meta.get("val")),
                lambda x: _torch.operands_read(x) if x in inside else [],
            ):
                found[source] = min(allowed.stop, found.get(source, allowed.stop))
    return found


class OutOfRange(Exception):
    pass


def run_checked(
    steps: Sequence[Node], given: Mapping[Node, Any], wanted: Sequence[Node], captured: Captured
) -> list[Any]:
    """The values of `wanted`, from running `steps` in order on `given`, which they may write to.

    Only what `wanted` and the steps' indices depend on is run. Every index is checked, and one that
    is out of range raises `OutOfRange` before it is used.
    """
    inside, values = set(steps), dict(given)
    used = (index for step in steps for index, _ in _used_by(step))
    needed = regions.ancestors(
        [*wanted, *used, *filter(None, map(_ends_of, steps))],
        lambda node: node in inside or node in given,
        lambda node: [
            *(node.all_input_nodes if node in inside else ()),
            *captured.writers_of(node),
        ],
    )

    def value(node: Node) -> Any:
        return values[node] if node in values else _torch.hint(nodes.value(node))

    for step in steps:
        for index, allowed in _used_by(step):
            if values[index].numel() and not all(
                int(x) in allowed for x in values[index].aminmax()
            ):
                raise OutOfRange
        if (ends := _ends_of(step)) and not _is_partition(values[ends], nodes.shape(step)[0]):
            raise OutOfRange
        if step in needed and step.op == "get_attr":
            values[step] = getattr(captured.module, str(step.target))
        elif step in needed:
            args, kwargs = map_arg((step.args, step.kwargs), value)
            values[step] = step.target(*args, **kwargs)  # type: ignore[operator]
    return [values[node] for node in wanted]
