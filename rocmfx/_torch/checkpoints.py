"""Activation checkpointing: passes see a flat graph, and AOTAutograd sees each region again.

While passes run, a region is whatever lies between two markers.
"""

import operator
from collections.abc import Callable
from typing import Any

from torch._higher_order_ops.wrap import tag_activation_checkpoint as CHECKPOINT
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from rocmfx._torch import set_literal

_POLICY, _SETTINGS = "_checkpoint_context_fn", "rocmfx_checkpoint"


def begin_checkpoint() -> None:
    """A marker."""


def end_checkpoint() -> None:
    """A marker."""


def marked(body: GraphModule, settings: dict[str, Any], trace: Callable[[], Any]) -> Any:
    """`trace()`, which puts `body` into the graph being traced, between markers."""
    graph = get_proxy_mode().tracer.graph  # type: ignore[union-attr]
    policy = {key: value for key, value in body.meta.items() if key == _POLICY}
    graph.call_function(begin_checkpoint).meta[_SETTINGS] = settings, policy
    results = trace()
    graph.call_function(end_checkpoint)
    return results


def first_end(graph: Graph, after: Node, before: Node) -> Node | None:
    """The first marker between two nodes at which a region ends."""
    ends = graph.find_nodes(op="call_function", target=end_checkpoint)
    return next((end for end in ends if after < end < before), None)


def restore(module: GraphModule) -> None:
    """Make each marked region a call of its own graph, as Dynamo had it."""
    begins = module.graph.find_nodes(op="call_function", target=begin_checkpoint)
    for index, begin in enumerate(reversed(begins)):  # so inner regions come before outer ones
        inside, node = list[Node](), begin
        while (node := node.next).target is not end_checkpoint:
            inside.append(node)
        _outline(module, f"checkpointed_{index}", begin, inside)
        module.graph.erase_node(begin)
        module.graph.erase_node(node)


def _outline(module: GraphModule, name: str, begin: Node, inside: list[Node]) -> None:
    graph, members, body = module.graph, set(inside), Graph()
    given = dict.fromkeys(x for node in inside for x in node.all_input_nodes if x not in members)
    results = [node for node in inside if node.users.keys() - members]
    copies = {node: body.placeholder(node.name) for node in given}
    for node in inside:
        copies[node] = body.node_copy(node, copies.__getitem__)
    body.output(tuple(copies[node] for node in results))
    settings, policy = begin.meta[_SETTINGS]
    module.add_module(name, region := GraphModule(module, body))
    for literal in list(region._buffers):  # as buffers they would need sources in the user's code
        set_literal(region, literal, region._buffers.pop(literal))
    region.meta.update(policy)
    with graph.inserting_before(begin):
        call = graph.call_function(CHECKPOINT, (graph.get_attr(name), *given), settings)
        for position, node in enumerate(results):
            result = graph.call_function(operator.getitem, (call, position))
            node.replace_all_uses_with(result, lambda user: user not in members)
    for node in reversed(inside):
        graph.erase_node(node)
