"""From Dynamo's graph to pre-dispatch ATen, where Linear, SDPA and convolution are still whole.

A plain retrace silently loses autograd hooks, global state, autocast, literals' values and
Dynamo's marks on weights. Each is either kept here or is a reason to leave the graph alone.

DTensor, vmap and 8-bit weights act below that level, so their ops are traced lower down, where
they have become plain ones.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental import proxy_tensor
from torch.fx.traceback import preserve_node_meta
from torch.utils._pytree import tree_leaves

from rocmfx._torch import (
    Uncapturable,
    all_nodes,
    autograd,
    checkpoints,
    coded,
    coded_gradients,
    functions,
    is_plain,
    name_literals,
    shards,
    subclasses,
    surely,
)

aten = torch.ops.aten

# Higher-order ops that only mark a region, with the position of their first operand.
_INLINED = {"tag_activation_checkpoint": 1, "invoke_subgraph": 2}
_KEPT = {"cond", "flex_attention", "triton_kernel_wrapper_mutation", "autograd_function_apply"}
_SURVIVE_TRACING = {
    *("_enter_autocast", "_exit_autocast", "_enter_inference_mode", "_exit_inference_mode"),
    *("_set_grad_enabled", "_log_api_usage_once", "_assert_async", "_check", "_assert", "setitem"),
    *("_vmap_increment_nesting", "_vmap_decrement_nesting", "lazy_load_decompositions"),
    "_check_is_size",
    *_KEPT,
}
# What passes look for and DTensor would take apart. None of these is given sizes.
_WORTH_KEEPING_WHOLE = {
    *("linear", "matmul", "einsum", "conv1d", "conv2d", "scaled_dot_product_attention"),
    *("softmax", "to", "float", "type_as"),
}
_STATIC = "_dynamo_static_input_type"


def retrace(
    captured: GraphModule, inputs: Sequence[Any], trains: bool
) -> tuple[GraphModule, FakeTensorMode, shards.Boundary]:
    """A new graph, the mode that its fake values belong to, and the way in and out of it."""
    _check(captured, trains)
    mode, contexts = fake_mode(), TracingContext.get().tensor_to_context

    def fake(tensor: Tensor) -> Tensor:
        if not (isinstance(tensor, FakeTensor) and tensor.fake_mode is mode):
            context = contexts.get(tensor)  # carries the sizes that Dynamo made symbolic
            source = context and context.tensor_source
            tensor = mode.from_tensor(tensor, symbolic_context=context, source=source)
        # AOTAutograd is given the same fakes, and a write could make one need gradients.
        may_change = trains and is_plain(tensor) and not tensor.requires_grad
        return tensor.detach() if may_change else tensor

    fakes = [shards.stand_in(x, fake) for x in inputs]
    parts = coded.parts_of(captured, inputs)
    with mode, enable_python_dispatcher(), preserve_node_meta(), autograd.without_saving_hooks():
        module, notes, boundary = _traced(captured, fakes, inputs, parts, trains)
    if notes.records_gradients and notes.lowers_gradients:
        raise Uncapturable(  # below the dispatcher, `detach` and `no_grad` leave no trace
            "it uses vmap or DTensor on tensors that need gradients: "
            "for inference, run under torch.no_grad() or torch.inference_mode()"
        )
    if trains:
        autograd.mark(module, torch.is_grad_enabled())
        functions.share_graphs(module)
    _pair_up_products(module)
    coded.raise_casts(notes.lowered)
    _drop_idle_views(module, notes.lowered)
    _drop_unread_parts(module, boundary)
    name_literals(module)
    inherit(module, captured, inputs, boundary.kept)
    return module, mode, boundary


def fake_mode() -> FakeTensorMode:
    """That of the graph being compiled."""
    mode = TracingContext.get().fake_mode
    assert mode is not None
    return mode


def inherit(
    module: GraphModule,
    captured: GraphModule,
    inputs: Sequence[Any],
    kept: Sequence[tuple[int, str]],
) -> None:
    """Give Dynamo's marks to a graph whose first inputs are these of a `Boundary`'s."""
    module.meta.update(captured.meta)
    module._param_name_to_source = getattr(captured, "_param_name_to_source", {})  # type: ignore[assignment]
    olds, news = (each.graph.find_nodes(op="placeholder") for each in (captured, module))
    for (position, part), new in zip(kept, news[: len(kept)], strict=True):
        old, given = olds[position], inputs[position]
        new.meta["is_parameter"] = isinstance(given, torch.nn.Parameter)
        # Without these marks, CUDA graphs would copy every weight on every call.
        new._dynamo_source = shards.source_of(old, given, part)
        new.meta["tensor_dict"] = old.meta.get("tensor_dict", {})


def _traced(
    captured: GraphModule,
    fakes: Sequence[Any],
    inputs: Sequence[Any],
    parts: dict[int, list[str]],
    trains: bool,
) -> tuple[GraphModule, "_Notes", shards.Boundary]:
    """It starts again for each subclass that turns out to need its calls kept whole."""
    values = {node: node.meta.get("example_value") for node in captured.graph.nodes}
    nested = [x for x in tree_leaves([*values.values()]) if isinstance(x, Tensor) and x.is_nested]
    # The tracer does not see a subclass being made, which is harmless only if it is just taken
    # apart again. Nor can we count a nested tensor's sizes.
    used = [x for node, x in values.items() if any(y.target is not getattr for y in node.users)]
    made = subclasses.types_in(used) - subclasses.types_in(fakes)
    kept_whole = subclasses.types_in(nested) | made

    def run(*_: Any) -> Any:  # the tracer knows its arguments again inside `fakes`
        return boundary.flatten(_Retracer(captured, notes).run(*fakes))

    while True:
        parts = {i: names for i, names in parts.items() if type(fakes[i]) not in kept_whole}
        notes = _Notes(kept_whole, {type(fakes[i]) for i in parts}, trains)
        boundary = shards.Boundary(inputs, parts)
        try:
            with torch.set_grad_enabled(torch.is_grad_enabled()):  # the graph may change it
                module = proxy_tensor.make_fx(run, pre_dispatch=True)(*boundary.inputs(fakes))
            return module, notes, boundary
        except subclasses.Untraceable as found:
            kept_whole = kept_whole | found.types


def is_a_piece() -> bool:
    """Whether Dynamo has cut this graph from a larger one, for DDP's buckets of gradients.

    Its inputs are then fake, and so are those of its first call.
    """
    return TracingContext.get().ddp_optimizer_ctx is not None


def is_static(placeholder: Node) -> bool:
    """Whether this input is a parameter or a buffer, and so expected to stay where it is."""
    return bool(placeholder.meta.get("tensor_dict", {}).get(_STATIC))


def is_parameter(placeholder: Node) -> bool:
    return bool(placeholder.meta.get("is_parameter"))


def is_gathered(placeholder: Node) -> bool:
    """Whether this input belongs to FSDP, which frees it after a call and gathers it again."""
    source = getattr(placeholder, "_dynamo_source", None)
    kind: Any = source and source.guard_source  # a method in torch 2.9
    return source is not None and (kind() if callable(kind) else kind).is_fsdp_module()


def mark_static(placeholder: Node) -> None:
    placeholder._dynamo_source = None  # type: ignore[attr-defined]
    placeholder.meta["tensor_dict"] = {_STATIC: "unguarded"}


def _check(captured: GraphModule, trains: bool) -> None:
    calls = [node for node in all_nodes(captured) if node.op.startswith("call")]
    results = [tree_leaves(node.meta.get("example_value")) for node in calls]
    for node, values in zip(calls, results):
        name = _name(node.target)
        if name == "register_hook":
            raise autograd.steering(name)
        if isinstance(node.target, HigherOrderOperator) and name not in {*_INLINED, *_KEPT}:
            raise Uncapturable(f"it holds the higher-order op {name}: compile the code around it")
        if trains and name == "_enter_inference_mode":
            raise Uncapturable("it both trains and enters inference mode: use torch.no_grad()")
        only_acts = not node.users and all(value is None for value in values)
        is_op = isinstance(node.target, OpOverload | OpOverloadPacket)
        if only_acts and not is_op and name not in _SURVIVE_TRACING:
            raise Uncapturable(
                f"it changes global state with {name}: do that outside the compiled function"
            )


def _name(target: Any) -> str:
    return getattr(target, "__name__", str(target))


def _pair_up_products(module: GraphModule) -> None:
    """The tracer may rebuild a size as one `mul` of three factors, of which FX runs only two."""
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=operator.mul):
        while len(node.args) > 2:
            with graph.inserting_before(node):
                pair = graph.call_function(operator.mul, node.args[:2])
            factors = (x.meta["val"] if isinstance(x, Node) else x for x in pair.args)
            pair.meta["val"] = operator.mul(*factors)
            node.args = (pair, *node.args[2:])


def _drop_unread_parts(module: GraphModule, boundary: shards.Boundary) -> None:
    """Each input costs time on every call, and a symmetric weight's zero points are never read."""
    inputs = dict(zip(module.graph.find_nodes(op="placeholder"), boundary.kept, strict=True))
    for node in [node for node, (_, part) in inputs.items() if part and not node.users]:
        module.graph.erase_node(node)
        del inputs[node]
    boundary.keep([*inputs.values()])


def _drop_idle_views(module: GraphModule, lowered: set[Node]) -> None:
    """Wrapping and unwrapping leave views that change nothing, and hide a layer's next op."""
    graph = module.graph
    if not lowered or any(
        torch.Tag.inplace_view in getattr(x.target, "tags", ()) for x in graph.nodes
    ):
        return
    for node in [node for node in graph.nodes if node in lowered]:
        if node.target not in (aten.view.default, aten.alias.default, aten.detach.default):
            continue
        (base,) = node.all_input_nodes[:1]
        old, new = ((*x.meta["val"].shape, *x.meta["val"].stride()) for x in (base, node))
        is_idle = len(old) == len(new) and all(surely(a == b) for a, b in zip(old, new))
        if is_idle and graph.output_node() not in node.users:
            node.replace_all_uses_with(base)
            graph.erase_node(node)


@dataclass
class _Notes:
    kept_whole: set[type]
    """The subclasses whose calls are not traced into."""
    taken_apart: set[type]
    """Those of which the graph takes the parts."""
    trains: bool
    lowered: set[Node] = field(default_factory=set)
    """The nodes that were traced below the dispatcher."""
    records_gradients: bool = False
    """Whether any tensor was computed with gradients on."""
    lowers_gradients: bool = False
    """Whether a tensor that needs them went below the dispatcher."""


class _Retracer(Interpreter):
    def __init__(self, module: GraphModule, notes: _Notes) -> None:
        super().__init__(module)
        self.notes, self.vmaps = notes, list[contextlib.ExitStack]()

    def run(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as self.open_regions:
            return super().run(*args, **kwargs)

    def _open(self, context: contextlib.AbstractContextManager[Any]) -> contextlib.ExitStack:
        region = self.open_regions.enter_context(contextlib.ExitStack())
        region.enter_context(context)
        return region

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target is torch.amp._enter_autocast:  # traced as it is, it would leave autocast off
            return self._open(torch.autocast(*args))
        if target is torch.amp._exit_autocast:
            return args[0].close()
        if target is torch._C._autograd._get_data_attr:  # the tracer cannot see through `.data`
            target = Tensor.detach
        if isinstance(target, HigherOrderOperator) and (first := _INLINED.get(target.name())):
            inline = functools.partial(_Retracer(args[0], self.notes).run, *args[first:])
            if self.notes.trains and target is checkpoints.CHECKPOINT:
                return checkpoints.marked(args[0], kwargs, inline)
            return inline()
        if _name(target) == "_vmap_increment_nesting":
            self.vmaps.append(region := self._open(self._lowering()))
            level = target(*args, **kwargs)
            region.callback(torch._C._functorch._vmap_decrement_nesting)
            return level
        if _name(target) == "_vmap_decrement_nesting":
            return self.vmaps.pop().close()
        return self._call(_name(target), target, args, kwargs)

    def call_method(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._call(target, lambda x, *a, **k: getattr(x, target)(*a, **k), args, kwargs)

    def run_node(self, node: Node) -> Any:
        results = tree_leaves(node.meta.get("example_value"))
        self.node, self.makes_dtensor = node, any(map(shards.is_sharded, results))
        if node.op.startswith("call") and any(isinstance(x, Tensor) for x in results):
            self.notes.records_gradients |= torch.is_grad_enabled()
        return super().run_node(node)

    def _call(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self.notes.trains:
            return self._trace(name, function, args, kwargs)
        if autograd.has_own_backward(self.node.target, (args, kwargs)):
            return subclasses.kept_whole(self.node, "", function, args, kwargs)
        call = functools.partial(self._trace, name, function, args, kwargs)
        return autograd.faithfully(name, self.node.target, call, (args, kwargs))

    def _trace(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        types = subclasses.types_in((args, kwargs, self.node.meta.get("example_value")))
        if types & self.notes.taken_apart:
            if not types <= self.notes.taken_apart:  # the other would need it whole
                raise subclasses.Untraceable(types & self.notes.taken_apart)
            return subclasses.traced(types, lambda: self._on_parts(types, function, args, kwargs))
        if kind := min(types & self.notes.kept_whole, key=str, default=None):
            return subclasses.kept_whole(self.node, kind.__name__, function, args, kwargs)
        if types:
            return subclasses.traced(types, lambda: function(*args, **kwargs))
        is_sharded = self.makes_dtensor or any(map(shards.is_sharded, tree_leaves((args, kwargs))))
        if is_sharded or not proxy_tensor.get_proxy_mode().pre_dispatch:  # type: ignore[union-attr]
            self.notes.lowers_gradients |= autograd.any_needs_gradient((args, kwargs))
        if not is_sharded:
            return function(*args, **kwargs)
        whole = shards.on_shards(function, args, kwargs) if name in _WORTH_KEEPING_WHOLE else None
        return self._lowered(function, args, kwargs) if whole is None else whole

    def _on_parts(
        self, types: set[type], function: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        call = functools.partial(function, *args, **kwargs)
        with self._lowering():
            if torch.is_grad_enabled() and autograd.any_needs_gradient((args, kwargs)):
                return coded_gradients.checked(types, call, (args, kwargs))
            return call()

    def _lowered(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.notes.lowers_gradients |= autograd.any_needs_gradient((args, kwargs))
        with self._lowering():
            return function(*args, **kwargs)

    @contextlib.contextmanager
    def _lowering(self) -> Iterator[None]:
        """Trace into the same graph, but below the dispatcher, as AOTAutograd does."""
        above = proxy_tensor.get_proxy_mode()
        assert above is not None
        if not above.pre_dispatch:
            yield
            return
        graph = above.tracer.graph
        # Autocast's casts are traced too, so it must not act a second time.
        devices = [x for x in ("cpu", "cuda") if torch.is_autocast_enabled(x)]
        offs = [graph.call_function(torch.amp._enter_autocast, (x, None, False)) for x in devices]
        node = next(iter(reversed(graph.nodes)))
        with (
            proxy_tensor.disable_proxy_modes_tracing(),
            proxy_tensor._temp_remove_pre_dispatch_torch_function_mode(),
            proxy_tensor.ProxyTorchDispatchMode(above.tracer, above.tracing_mode),
        ):
            yield
        while (node := node.next).op != "root":
            self.notes.lowered.add(node)
        for off in reversed(offs):
            graph.call_function(torch.amp._exit_autocast, (off,))
