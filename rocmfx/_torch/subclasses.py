"""Calls on tensor subclasses that the retrace cannot see into, such as torchao's INT8 weights.

Each stays one node, just as Dynamo had it. No pass touches it, and Inductor traces it as usual.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node
from torch.fx.experimental import proxy_tensor
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rocmfx._torch import KEPT_WHOLE, MAY_WRITE, shards, storages


class Untraceable(Exception):
    """The retrace has to start again, and keep the calls on these `types` whole."""

    def __init__(self, types: set[type]) -> None:
        self.types = types


def types_in(values: Any) -> set[type]:
    """The subclasses among some fake values, apart from those that `shards.py` sees through."""
    tensors = [x for x in tree_leaves(values) if isinstance(x, Tensor)]
    return {type(x) for x in tensors if not shards.is_distributed(x)} - {FakeTensor, Tensor}


def traced(types: set[type], call: Callable[[], Any]) -> Any:
    """`call()`, on operands of these types. Raises `Untraceable` unless all of it is seen."""
    tracer = _tracer()
    node = next(iter(reversed(tracer.graph.nodes)))
    try:
        result = call()
    except Exception as error:
        raise Untraceable(types) from error
    while (node := node.next).op != "root":  # what the tracer has not followed becomes a constant
        constant = getattr(tracer.root, node.target) if node.op == "get_attr" else None
        if isinstance(constant, Tensor) and type(constant) is not Tensor:
            raise Untraceable(types)
    return result


def kept_whole(node: Node, kind: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`function(*args, **kwargs)`, which goes into the graph as a copy of Dynamo's `node`.

    `kind` names the subclass that it is kept for, if there is one.
    """
    tracer, mode = _tracer(), TracingContext.get().fake_mode
    assert mode is not None and mode.shape_env is not None
    for held in (each for each in tree_leaves(args) if isinstance(each, GraphModule)):
        tracer.root.register_module(tracer.get_fresh_qualname("kept_"), held)
    proxies: Any = map_aggregate((args, kwargs), tracer.unwrap_proxy)
    with (
        proxy_tensor.disable_proxy_modes_tracing(),
        proxy_tensor._temp_remove_pre_dispatch_torch_function_mode(),
        mode.shape_env.suppress_guards(),  # Inductor traces the call again, and adds its own
    ):
        writes = _Writes()  # `cond` and its like allow no write where gradients flow, nor a mode
        is_closed = isinstance(function, HigherOrderOperator) and "autograd" not in function.name()
        with contextlib.nullcontext() if is_closed else writes:
            result = function(*args, **kwargs)
        proxy = tracer.create_proxy(node.op, node.target, *proxies)
        proxy.node.meta[KEPT_WHOLE] = kind
        proxy.node.meta[MAY_WRITE] = bool(writes.seen & storages((args, kwargs)))
        proxy_tensor.track_tensor_tree(result, proxy, constant=None, tracer=tracer)
    return result


def _tracer() -> Any:
    mode = proxy_tensor.get_proxy_mode()
    assert mode is not None
    return mode.tracer


class _Writes(TorchDispatchMode):
    """Notes the storages that ops may write to."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[Any] = set()

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None):  # type: ignore[no-untyped-def, override]
        if op._schema.is_mutable:
            names = [each.name for each in op._schema.arguments]
            given = dict(zip(names, args)) | (kwargs or {})
            written = [
                x.name for x in op._schema.arguments if x.alias_info and x.alias_info.is_write
            ]
            self.seen |= storages([given.get(name) for name in written])
        return op(*args, **(kwargs or {}))
