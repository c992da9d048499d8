"""Calls of a `torch.autograd.Function`. Each is one node, with a graph for each direction."""

import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch._functorch.autograd_function import autograd_function_apply as APPLY
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from rocmfx._torch import FakeTensorMode, autograd, hint, inductor

__all__ = ["APPLY"]

_traces = weakref.WeakKeyDictionary[GraphModule, dict[Hashable, GraphModule]]()


def share_graphs(module: GraphModule) -> None:
    """Give calls that do the same one pair of graphs, so that equal layers are measured once."""
    first: dict[Hashable, Any] = {}
    for call in module.graph.find_nodes(op="call_function", target=APPLY):
        for held, graph in zip(call.all_input_nodes, graphs_of(call)):
            if all(x.op not in ("get_attr", "call_module") for x in graph.graph.nodes):
                held.target = first.setdefault(_structure(graph), held.target)


def graphs_of(call: Node) -> list[GraphModule]:
    """Dynamo's graphs of the forward and of the backward."""
    return [getattr(call.graph.owning_module, str(x.target)) for x in call.all_input_nodes[:2]]


def tensors_of(call: Node) -> list[Node]:
    return [x for x in call.all_input_nodes if isinstance(x.meta.get("val"), Tensor)]


def both_ways(call: Node, output: Node) -> GraphModule:
    """The ops behind one of the call's results, at the sizes of the call being compiled.

    They take the result's gradient and then `tensors_of(call)`. They give the result, and then
    the gradient of each of those tensors that needs one.
    """
    (forward, backward), operands = graphs_of(call), tensors_of(call)
    needed = [x.meta.get(autograd.NEEDS_GRADIENT, False) for x in operands]
    values = [x.meta["val"] for x in (output, *operands)]
    index: Any = 0 if output is call else output.args[1]
    kinds = [([*map(hint, x.shape)], x.dtype, x.device) for x in values]

    def run(upstream: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        leaves = {x: y.detach().requires_grad_(z) for x, y, z in zip(operands, tensors, needed)}
        given = map_arg(call.args[2:], lambda x: leaves[x] if x in leaves else hint(x.meta["val"]))
        with autograd.recording():
            result = tree_leaves(APPLY(forward, backward, *given, **call.kwargs))[index]
            sources = [x for x in leaves.values() if x.requires_grad]
            return result, *torch.autograd.grad(result, sources, upstream, materialize_grads=True)

    places = map_arg(call.args[2:], lambda x: operands.index(x) if x in operands else x)
    key, known = (
        (id(backward), repr((index, kinds, needed, places, call.kwargs))),
        _traces.setdefault(forward, {}),
    )
    if key not in known:
        with FakeTensorMode():
            fakes = [torch.empty(shape, dtype=dtype, device=on) for shape, dtype, on in kinds]
        with inductor.outside_the_compile():
            known[key] = autograd.flattened(run, fakes)
    return known[key]


def _structure(module: GraphModule) -> Hashable:
    """Equal for graphs that differ only in their names."""
    places = {node: f"%{place}" for place, node in enumerate(module.graph.nodes)}
    return tuple(
        (
            node.op if node.op == "placeholder" else node.target,
            repr((map_arg((node.args, node.kwargs), places.__getitem__), node.meta.get("custom"))),
        )
        for node in places
    )
