"""From Dynamo's graph to pre-dispatch ATen, where Linear, SDPA and convolution are still whole.

A plain retrace silently loses autograd hooks, global state, autocast, literals' values and
Dynamo's marks on weights. Each is either kept here or is a reason to leave the graph alone.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext, detect_fake_mode
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import preserve_node_meta
from torch.utils._pytree import tree_leaves

from rocmfx._torch import Uncapturable, name_literals

# Higher-order ops that only mark a region, with the position of their first operand.
_INLINED = {"tag_activation_checkpoint": 1, "invoke_subgraph": 2}
_KEPT = {"cond", "flex_attention", "triton_kernel_wrapper_mutation"}
_SURVIVE_TRACING = {
    *("_enter_autocast", "_exit_autocast", "_enter_inference_mode", "_exit_inference_mode"),
    *("_set_grad_enabled", "_log_api_usage_once", "_assert_async", "_check", "_assert", "setitem"),
    *_KEPT,
}
_STATIC = "_dynamo_static_input_type"

NEEDS_GRADIENTS = (
    "it needs gradients, and only inference is rewritten: "
    "for inference, run under torch.no_grad() or torch.inference_mode()"
)


def retrace(captured: GraphModule, inputs: Sequence[Any]) -> tuple[GraphModule, FakeTensorMode]:
    """A new graph with the same inputs, and the mode that its fake values belong to."""
    _check(captured)
    mode, contexts = detect_fake_mode(inputs), TracingContext.get().tensor_to_context

    assert mode is not None

    def fake(tensor: Tensor) -> Tensor:
        context = contexts.get(tensor)  # carries the sizes that Dynamo made symbolic
        source = context and context.tensor_source
        return mode.from_tensor(tensor, symbolic_context=context, source=source)

    fakes = [fake(x) if isinstance(x, Tensor) else x for x in inputs]
    restoring = torch.set_grad_enabled(torch.is_grad_enabled())  # the graph may leave it changed
    with restoring, mode, enable_python_dispatcher(), preserve_node_meta():
        module = make_fx(lambda *xs: _Replay(captured).run(*xs), pre_dispatch=True)(*fakes)
    name_literals(module)
    module.meta.update(captured.meta)
    module._param_name_to_source = captured._param_name_to_source
    placeholders = (each.graph.find_nodes(op="placeholder") for each in (captured, module))
    for old, new, given in zip(*placeholders, inputs, strict=True):
        new.meta["is_parameter"] = isinstance(given, torch.nn.Parameter)
        # Without these marks, CUDA graphs would copy every weight on every call.
        new._dynamo_source = old._dynamo_source
        new.meta["tensor_dict"] = old.meta.get("tensor_dict", {})
    return module, mode


def is_static(placeholder: Node) -> bool:
    """Whether this input is a parameter or a buffer, and so expected to stay where it is."""
    return bool(placeholder.meta.get("tensor_dict", {}).get(_STATIC))


def is_parameter(placeholder: Node) -> bool:
    return bool(placeholder.meta.get("is_parameter"))


def mark_static(placeholder: Node) -> None:
    placeholder._dynamo_source = None  # type: ignore[attr-defined]
    placeholder.meta["tensor_dict"] = {_STATIC: "unguarded"}


def _check(captured: GraphModule) -> None:
    graphs = [each.graph for each in captured.modules() if isinstance(each, GraphModule)]
    calls = [node for graph in graphs for node in graph.nodes if node.op.startswith("call")]
    results = [tree_leaves(node.meta.get("example_value")) for node in calls]
    if any(isinstance(x, Tensor) and x.grad_fn is not None for each in results for x in each):
        raise Uncapturable(NEEDS_GRADIENTS)
    for node, values in zip(calls, results):
        name = getattr(node.target, "__name__", str(node.target))
        if isinstance(node.target, HigherOrderOperator) and name not in {*_INLINED, *_KEPT}:
            raise Uncapturable(f"it holds the higher-order op {name}: compile the code around it")
        only_acts = not node.users and all(value is None for value in values)
        is_op = isinstance(node.target, OpOverload | OpOverloadPacket)
        if only_acts and not is_op and name not in _SURVIVE_TRACING:
            raise Uncapturable(
                f"it changes global state with {name}: do that outside the compiled function"
            )


class _Replay(Interpreter):
    def run(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as self.open_regions:
            return super().run(*args, **kwargs)

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target is torch.amp._enter_autocast:  # traced as it is, it would leave autocast off
            region = self.open_regions.enter_context(contextlib.ExitStack())
            region.enter_context(torch.autocast(*args))
            return region
        if target is torch.amp._exit_autocast:
            return args[0].close()
        if target is torch._C._autograd._get_data_attr:  # the tracer cannot see through `.data`
            return args[0].detach()
        if isinstance(target, HigherOrderOperator) and (first := _INLINED.get(target.name())):
            return _Replay(args[0]).run(*args[first:])
        return super().call_function(target, args, kwargs)
