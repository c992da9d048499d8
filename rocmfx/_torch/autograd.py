"""What a traced graph knows of gradients, and the calls whose gradients a retrace would lose."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing as without_saving_hooks
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.autograd.function import BackwardCFunction
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rocmfx._torch import (
    _LIKE_SELF,
    FakeTensorMode,
    Uncapturable,
    all_nodes,
    name_literals,
    storages,
)

__all__ = ["without_saving_hooks"]

NEEDS_GRADIENT, IS_RECORDED = "rocmfx_needs_gradient", "rocmfx_is_recorded"
"""Keys in `Node.meta` of a graph that trains. The second says that gradients are on there."""

_TRACED_FAITHFULLY = ("torch", "_operator", "operator", "math", "builtins", "einops")
_RUN_AUTOGRAD = ("grad", "backward", "retain_grad", "register_hook")


def trains(dynamos: GraphModule) -> bool:
    """Whether a backward pass can go through this graph of Dynamo's."""
    calls = (node for node in all_nodes(dynamos) if node.op.startswith("call"))
    results = tree_leaves([node.meta.get("example_value") for node in calls])
    return any(isinstance(x, Tensor) and x.grad_fn is not None for x in results)


def mark(module: GraphModule, is_recording: bool) -> None:
    """Give each node of a new trace its two keys. `is_recording` holds at its start."""
    for node in module.graph.nodes:
        if node.target is torch._C._set_grad_enabled:
            is_recording = bool(node.args[0])
        node.meta[IS_RECORDED] = is_recording
        node.meta[NEEDS_GRADIENT] = getattr(node.meta.get("tensor_meta"), "requires_grad", False)
        if node.target is operator.getitem and node.meta[NEEDS_GRADIENT]:
            node.all_input_nodes[0].meta[NEEDS_GRADIENT] = True


def is_recorded(node: Node) -> bool:
    return node.meta.get(IS_RECORDED, False)


def has_own_backward(target: Any, operands: Any) -> bool:
    """Whether Dynamo's call may do something to gradients that its ops do not show."""
    if isinstance(target, str):
        return target == "requires_grad_"
    if isinstance(target, HigherOrderOperator):
        is_recorded = torch.is_grad_enabled() and any_needs_gradient(operands)
        holds_graphs = any(isinstance(x, GraphModule) for x in tree_leaves(operands))
        return target.name() == "autograd_function_apply" or (is_recorded and holds_graphs)
    library = (getattr(target, "__module__", None) or "torch").partition(".")[0]
    return library not in _TRACED_FAITHFULLY and any_needs_gradient(operands)


def any_needs_gradient(values: Any) -> bool:
    return any(isinstance(x, Tensor) and x.requires_grad for x in tree_leaves(values))


def steering(name: str) -> Uncapturable:
    return Uncapturable(f"it steers autograd with {name}: do that outside the compiled function")


def faithfully(name: str, target: Any, call: Callable[[], Any], operands: Any) -> Any:
    """`call()`, which is being traced. Raises `Uncapturable` if its ops have other gradients."""
    problem = steering(name)
    if name in _RUN_AUTOGRAD:
        raise problem
    start, results = torch.autograd._get_sequence_nr(), call()
    if isinstance(target, OpOverload | OpOverloadPacket | HigherOrderOperator):
        return results
    if any_needs_gradient(results) and not any_needs_gradient(operands):
        raise problem
    pending: list[Any] = [x.grad_fn for x in tree_leaves(results) if isinstance(x, Tensor)]
    seen = set()
    while pending:
        if (step := pending.pop()) and step not in seen and step._sequence_nr() >= start:
            if isinstance(step, BackwardCFunction):
                raise problem
            seen.add(step)
            pending += [earlier for earlier, _ in step.next_functions]
    return results


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """Use autograd for ourselves, unseen by the caller's hooks, and in this thread alone."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        without_saving_hooks(),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield


def read_going_back(
    forward: Callable[..., Sequence[Tensor]], inputs: Sequence[Any], others: Sequence[Any]
) -> tuple[Sequence[Tensor], set[Any]]:
    """The results of `forward(*inputs, *others)`, and the storages that its backward reads."""
    with recording():
        results = forward(*inputs, *others)
        ends, leaves = (list(filter(any_needs_gradient, each)) for each in (results, inputs))
        upstream = list(map(torch.empty_like, ends))
        with _Reads() as reads:
            torch.autograd.grad(ends, leaves, upstream, allow_unused=True)
    return results, reads.seen


class _Reads(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: set[Any] = set()

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None):  # type: ignore[no-untyped-def, override]
        if op.namespace != "prim" and not (op.is_view or op.overloadpacket in _LIKE_SELF):
            self.seen |= storages((args, kwargs))
        return op(*args, **(kwargs or {}))


def flattened(function: Callable[..., Any], examples: Sequence[Any]) -> GraphModule:
    """The ops that a function comes down to, those of any backward pass inside it included."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    fakes = tree_map_only(Tensor, mode.from_tensor, list(examples))
    with mode:
        module = make_fx(lambda *xs: function(*xs))(*fakes)
    module.graph.eliminate_dead_code()
    name_literals(module)
    module.recompile()
    return module
