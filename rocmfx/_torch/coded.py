"""Weights that wrap 8-bit codes in a subclass, as torchao's do, as the plain tensors inside them.

The traced graph takes the codes and scales, and spells out what the subclass does with them. So
passes see the library's own arithmetic, and no call has to take the subclass apart in Python.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.out_dtype import out_dtype
from torch._ops import HigherOrderOperator
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

from rocmfx._torch import is_plain

aten = torch.ops.aten

OUT_DTYPE = out_dtype
"""`OUT_DTYPE(op, dtype, *operands)`: how torchao sums INT8 products on a GPU."""

_CODES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.int8)


def parts_of(graph: GraphModule, inputs: Sequence[Any]) -> dict[int, list[str]]:
    """The positions of the inputs to take apart, each with the names of its parts."""
    found = {i: x.__tensor_flatten__()[0] for i, x in enumerate(inputs) if _wraps_codes(x)}
    if not found:
        return {}
    # What leaves the graph, or enters a branch, would have to be put together again.
    exits = (
        node
        for node in graph.graph.nodes
        if node.op == "output" or isinstance(node.target, HigherOrderOperator)
    )
    values = (x.meta.get("example_value") for node in exits for x in node.all_input_nodes)
    needed_whole = set(map(type, tree_leaves([*values])))
    return {i: names for i, names in found.items() if type(inputs[i]) not in needed_whole}


def _wraps_codes(value: Any) -> bool:
    if not is_traceable_wrapper_subclass(value) or value.dtype in _CODES:
        return False
    parts = [getattr(value, name) for name in value.__tensor_flatten__()[0]]
    if not all(isinstance(x, Tensor) and is_plain(x) for x in parts):
        return False
    is_microscaled = any(x.dtype == torch.float8_e8m0fnu for x in parts)
    return not is_microscaled and any(x.dtype in _CODES and x.shape == value.shape for x in parts)


def raise_casts(lowered: set[Node]) -> None:
    """Spell each change of dtype as it is spelt above the dispatcher, where passes look for it."""
    for node in lowered:
        if node.target is aten._to_copy.default and node.all_input_nodes:  # not of a number
            (source,) = node.all_input_nodes
            old, new = source.meta["val"], node.meta["val"]
            is_plain_cast = old.device == new.device and not node.kwargs.get("memory_format")
            if is_plain_cast and old.dtype != new.dtype:
                node.target, node.args, node.kwargs = aten.to.dtype, (source, new.dtype), {}
