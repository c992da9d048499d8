"""The nodes that make 8-bit codes and their scales, which each layer spells out for itself."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from rocmfx import _torch
from rocmfx.passes.nodes import aten, is_call, is_cast, operand, value
from rocmfx.problems.linear_8bit import FORMATS, QUANTIZE_ROWS

_PEAKS = (aten.amax.default, aten.amin.default, aten.max.dim, aten.min.dim, aten.max.default)
_CONSTANTS = (
    *(aten.zeros_like.default, aten.ones_like.default, aten.full_like.default),
    *(aten.full.default, aten.scalar_tensor.default, aten.lift_fresh_copy.default),
)
_OUT_OF_PLACE: dict[Any, Any] = {
    aten.abs_.default: aten.abs.default,
    aten.clamp_.default: aten.clamp.default,
    aten.clamp_min_.default: aten.clamp_min.default,
    aten.clamp_max_.default: aten.clamp_max.default,
    aten.clip_.default: aten.clip.default,
    aten.div_.Tensor: aten.div.Tensor,
    aten.mul_.Tensor: aten.mul.Tensor,
    aten.round_.default: aten.round.default,
}


def steps(graph: Graph) -> set[Node]:
    """What leads to codes element by element or through a peak, and what follows from a peak."""
    found: set[Node] = set()
    pending = [node for node in graph.nodes if _makes_codes(node)]
    while pending:
        if (node := pending.pop()) not in found and _is_step(node):
            found.add(node)
            pending += node.all_input_nodes
    scales = {node for node in found if is_call(node, *_PEAKS, QUANTIZE_ROWS)}
    for node in graph.nodes if scales else ():
        operands = _torch.operands_read(node)
        if operands and scales.issuperset(operands) and _is_step(node):
            scales.add(node)
    return found | scales


def write_elsewhere(node: Node, fake_mode: _torch.FakeTensorMode) -> None:
    """Make a step that works in place on a temporary give a new tensor, if nothing can tell."""
    if not is_call(node, *_OUT_OF_PLACE):
        return
    temporary, op = operand(node), _OUT_OF_PLACE[node.target]
    if temporary.op != "call_function" or len(temporary.users) > 1 or not _is_step(temporary):
        return
    sources = [x.meta.get("val") for x in temporary.all_input_nodes]
    is_alias = _torch.storages(value(temporary)) & _torch.storages(sources)
    if is_alias and not is_call(temporary, *_OUT_OF_PLACE.values()):  # one that this has changed
        return
    with _torch.faking(fake_mode):
        args, kwargs = _torch.tree_map_only(Node, value, (node.args, dict(node.kwargs)))
        old, new = value(node), op(*args, **kwargs)
    same_strides = (_torch.surely(a == b) for a, b in zip(old.stride(), new.stride()))
    if new.dtype == old.dtype and all(same_strides):
        node.target = op


def _makes_codes(node: Node) -> bool:
    if is_cast(node) and isinstance(result := node.meta.get("val"), Tensor):
        return result.dtype in FORMATS and value(operand(node)).is_floating_point()
    return is_call(node, QUANTIZE_ROWS)


def _is_step(node: Node) -> bool:
    if is_call(node, *_OUT_OF_PLACE) or node.op == "get_attr":
        return True
    is_size = isinstance(node.meta.get("val"), torch.SymInt)
    is_named = is_call(node, *_PEAKS, *_CONSTANTS, QUANTIZE_ROWS, operator.getitem)
    is_simple = is_size or is_named or _torch.is_view(node) or _torch.is_elementwise(node)
    return is_simple and _torch.is_pure(node)
