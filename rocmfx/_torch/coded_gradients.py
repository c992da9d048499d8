"""Gradients through a call on 8-bit weights that is traced below the dispatcher. See `coded.py`.

`detach` and `no_grad` leave no trace down there. But if the result comes from one operand by a
single chain of linear ops, and needs a gradient, no link was cut: the ops' gradient is the call's.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rocmfx._torch import autograd, operands_read, operands_written, subclasses

aten = torch.ops.aten

_LINEAR = {
    *(aten.mm, aten.addmm, aten.bmm, aten.mul, aten.add, aten.add_, aten._to_copy, aten.clone),
    *(aten.view, aten._unsafe_view, aten.expand, aten.t, aten.transpose),
}


def checked(types: set[type], call: Callable[[], Any], operands: Any) -> Any:
    """`call()`, which is being traced. Raises `Untraceable` unless its ops keep its gradient."""
    trained = [x for x in tree_leaves(operands) if autograd.any_needs_gradient(x)]
    if len(trained) > 1 or subclasses.types_in(trained):
        raise subclasses.Untraceable(types)
    tracer = get_proxy_mode().tracer  # type: ignore[union-attr]
    node, steps = next(iter(reversed(tracer.graph.nodes))), []
    with _WithoutOwnBackward(types):
        result = call()
    while (node := node.next).op != "root":
        steps.append(node)
    if not (isinstance(result, Tensor) and result.requires_grad):
        raise subclasses.Untraceable(types)
    first, last = (get_proxy_slot(x, tracer).proxy.node for x in (*trained, result))
    if (chain := _chain(first, last, steps)) is None:
        raise subclasses.Untraceable(types)
    for link in chain:  # the tracer saw each before autograd did
        link.meta["tensor_meta"] = link.meta["tensor_meta"]._replace(requires_grad=True)
    return result


def _chain(first: Node, last: Node, steps: Collection[Node]) -> list[Node] | None:
    reached, chain = {first}, list[Node]()
    for step in steps:
        if isinstance(step.meta.get("val"), Tensor) and reached.intersection(operands_read(step)):
            reached.add(step)
    while last is not first:
        sources = [x for x in tree_leaves((last.args, last.kwargs)) if isinstance(x, Node)]
        sources = [x for x in sources if x in reached]
        if len(sources) != 1 or getattr(last.target, "overloadpacket", None) not in _LINEAR:
            return None
        chain.append(last)
        (last,) = sources
    return None if any(operands_written(x) for x in steps if x not in chain) else chain


class _WithoutOwnBackward(TorchDispatchMode):
    """Stops at an op that autograd records with the subclass, which would then do its backward."""

    def __init__(self, types: set[type]) -> None:
        super().__init__()
        self.types = types

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None):  # type: ignore[no-untyped-def, override]
        if subclasses.types_in((args, kwargs)) and autograd.any_needs_gradient((args, kwargs)):
            raise subclasses.Untraceable(self.types)
        return op(*args, **(kwargs or {}))
