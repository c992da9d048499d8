"""Small casts and copies of a graph's inputs and results, many to a launch.

Autocast casts each weight before its product, and each gradient after it. Inductor cannot fuse
those into a library's kernel or ours, so each is a launch, which takes the host longer than the
GPU. Here they join one of Inductor's `foreach` kernels. No arithmetic is moved.
"""

import collections
import functools
import operator
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.fx import Graph, Node

from rocmfx import _torch, strided
from rocmfx._torch import inductor

aten, prims = torch.ops.aten, torch.ops.prims

_COPIES = prims.convert_element_type.default, prims.rev.default, aten.clone.default
_LIBRARY_CALLS = (
    *(aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default),
    *(aten.convolution.default, aten.convolution_backward.default),
)
_DTYPES = torch.float16, torch.bfloat16, torch.float32
_LARGEST = 2**22  # elements, from which the GPU takes about as long as the launch
_MOST_TOGETHER, _MOST_BYTES = 64, 2**25  # these bytes are held for longer than they would be

_LIBRARY = torch.library.Library("rocmfx", "FRAGMENT")
_LIBRARY.define("together(Tensor[] tensors) -> Tensor[]")
_LIBRARY.impl("together", lambda xs: [x.clone() for x in xs], "CompositeExplicitAutograd")
TOGETHER = torch.ops.rocmfx.together.default
"""Copies, which Inductor computes in one launch."""
inductor.treat_as_copies(TOGETHER)


def merge(graph: Graph) -> None:
    """In a forward or backward graph, as Inductor has it after its own passes.

    Copies of its inputs are made sooner, and copies that only its caller reads are made later.
    """
    if not _is_functional(graph):
        return
    output = graph.output_node()
    copies = {x: _steps(x) for x in graph.nodes if _is_small_copy(x)}
    early = [x for x, steps in copies.items() if steps[0].op == "placeholder" and _is_stored(x)]
    late = [x for x, steps in copies.items() if [*x.users] == [output] and _can_wait(steps[0], x)]
    for group in _groups(early):
        _copy_together([copies[x] for x in group], before=group[0])
    for group in _groups(late):
        _copy_together([copies[x] for x in group], before=output)
    for step in sorted({x for steps in copies.values() for x in steps[1:]}, reverse=True):
        if not step.users:
            graph.erase_node(step)


def _is_functional(graph: Graph) -> bool:
    """Whether its calls can go in any order, but for the writes to its inputs at its end."""
    calls = (x for x in graph.nodes if x.op == "call_function" and x.target != aten.copy_.default)
    return not any(x.is_impure(impure_random=False) for x in calls)


def _is_small_copy(node: Node) -> bool:
    value = node.meta.get("val")
    if node.target not in _COPIES or not isinstance(value, Tensor) or not node.users:
        return False
    is_static = not any(map(_torch.is_symbolic, value.shape))
    return is_static and value.dtype in _DTYPES and 0 < value.numel() <= _LARGEST


def _is_view(node: Node) -> bool:
    if node.target is strided.RELAYOUT:
        return True
    is_plain = _torch.is_view(node) and len(node.all_input_nodes) == 1
    return is_plain and isinstance(node.meta.get("val"), Tensor)


def _is_opaque(node: Node) -> bool:
    """Whether Inductor fuses nothing into this call, or into the one whose result it picks."""
    if node.target is operator.getitem:
        return _is_opaque(node.all_input_nodes[0])
    is_kernel = _torch.is_ours(node) and node.target not in (strided.RELAYOUT, strided.STORED)
    return is_kernel or node.target in _LIBRARY_CALLS


def _steps(node: Node) -> list[Node]:
    """The node whose values this one has, and then each view and copy up to this one."""
    is_step = node.target in _COPIES or _is_view(node)
    return [*_steps(node.all_input_nodes[0]), node] if is_step else [node]


def _is_stored(node: Node) -> bool:
    """Whether Inductor has to give it memory, and cannot just compute it where it is read."""
    return any(
        _is_stored(user) if _is_view(user) else user.op == "output" or _is_opaque(user)
        for user in node.users
    )


def _can_wait(source: Node, copy: Node) -> bool:
    """Whether it takes a launch of its own, and holding its source instead takes no more memory."""
    value = source.meta.get("val")
    if not (_is_opaque(source) and isinstance(value, Tensor)):
        return False
    return _torch.surely(value.untyped_storage().nbytes() <= _torch.nbytes(copy.meta["val"]))


def _groups(copies: Iterable[Node]) -> list[list[Node]]:
    """Runs of them on one device, in the graph's order."""
    runs = collections.defaultdict[torch.device, list[list[Node]]](lambda: [[]])
    for copy in copies:
        groups = runs[copy.meta["val"].device]
        nbytes = sum(_torch.nbytes(x.meta["val"]) for x in (*groups[-1], copy))
        if len(groups[-1]) == _MOST_TOGETHER or nbytes > _MOST_BYTES:
            groups.append([])
        groups[-1].append(copy)
    return [group for groups in runs.values() for group in groups if len(group) > 1]


def _copy_together(chains: list[list[Node]], before: Node) -> None:
    """Compute the end of each chain of steps anew from its source, and use that instead."""
    graph = before.graph

    def repeat(operand: Node, step: Node) -> Node:
        return graph.node_copy(step, lambda _: operand)

    with graph.inserting_before(before):
        ends = [functools.reduce(repeat, steps) for steps in chains]
        together = graph.call_function(TOGETHER, (ends,))
        together.meta["val"] = [x.meta["val"] for x in ends]
        for index, steps in enumerate(chains):
            result = graph.call_function(operator.getitem, (together, index))
            steps[-1].replace_all_uses_with(result, propagate_meta=True)
