"""The indices that some nodes use: how large they may be, and whether given values keep to that.

On a GPU an index out of range is an assertion that ruins the process, so it is looked for first.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from rocmfx import _torch
from rocmfx.graph import regions
from rocmfx.passes import nodes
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


def are_in_range(module: GraphModule, steps: Sequence[Node], values: Mapping[Node, Any]) -> bool:
    """Whether `steps`, run in order on these values, would index nothing out of range."""
    inside = set(steps)
    for step in steps:  # an index may itself be looked up, by a step that has passed by then
        for index, allowed in _used_by(step):
            needed = regions.ancestors([index], inside.__contains__, regions.all_operands)
            compute, arguments = regions.extract(module, list(values), needed, [index])
            (tensor,) = compute(*(values[x] for x in arguments))
            if tensor.numel() and not all(int(x) in allowed for x in tensor.aminmax()):
                return False
    return True
