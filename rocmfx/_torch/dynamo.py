"""Talking to Dynamo: the frame being compiled, its modules, and its caches."""

import collections
import contextlib
import contextvars
import inspect
import re
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch._dynamo import OptimizedModule, convert_frame, exc, pgo, symbolic_convert
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource, LocalSource
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule

from rocmfx._torch import Uncapturable, all_nodes, holding, saving

CONTROL_FLOW = (exc.RestartAnalysis, exc.SkipFrame)
"""Exceptions with which Inductor tells Dynamo to try again. They are not failures."""
_UNREADABLE = "flex_attention", "_enter_autocast"

_roots: contextvars.ContextVar[Sequence[nn.Module]] = contextvars.ContextVar("roots", default=())


@contextlib.contextmanager
def naming_from(roots: Sequence[nn.Module]) -> Iterator[None]:
    """Name modules by their place in `roots`, where the call stack would not show these."""
    with holding(_roots, roots):
        yield


class ModuleNames:
    """Names, as in `named_modules()`, for the nodes of the graph being compiled."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        self._root = ""
        self._by_class: dict[type, list[str]] = collections.defaultdict(list)
        callers = _modules_being_called()
        in_reach = [value for scope in _scopes() for value in scope.values()]
        for root in [*_roots.get(), *callers, *in_reach]:
            if issubclass(type(root), nn.Module) and id(root) not in self._names:
                for name, module in unwrapped(root).named_modules():
                    self._names.setdefault(id(module), re.sub(r"\._orig_mod\b", "", name))
                    self._by_class[type(module)].append(self._names[id(module)])
        if callers:  # after a graph break, the frame may be a submodule's
            self._root = self._names.get(id(callers[-1]), "")

    def __iter__(self) -> Iterator[str]:
        return iter(self._names.values())

    def keep_apart(self, treatment: Callable[[str], object]) -> None:
        """Keep this graph from other modules of a class, if names change their `treatment`."""
        for variable, value in _scopes()[0].items():
            if issubclass(type(value), nn.Module) and len(peers := self._by_class[type(value)]) > 1:
                inner = [name for name, _ in value.named_modules()]
                paths = ([f"{peer}.{name}".strip(".") for name in inner] for peer in peers)
                if len({tuple(map(treatment, each)) for each in paths}) > 1:
                    if saving.is_wanted():  # torch drops a guard on identity as it saves
                        raise Uncapturable(
                            "it is saved, and exclude treats modules that share it differently: "
                            "compile the whole model"
                        )
                    install_guard(LocalSource(variable).make_guard(GuardBuilder.ID_MATCH))

    def of(self, node: Node) -> str:
        stack = node.meta.get("nn_module_stack")
        if not stack:
            return self._root
        identities = (key.partition("@")[0] for key in reversed(stack))
        names = [self._names.get(int(x)) if x.isdigit() else None for x in identities]
        if any(name is not None for name in names):  # a helper module may not be in the model
            return next(filter(None, names), "")
        return re.sub(r"^[LG]\['[^']*'\]\.?", "", next(reversed(stack.values()))[0])


def being_traced() -> Any:
    """Dynamo's record of the frame that it is tracing. None if it is tracing none."""
    return getattr(symbolic_convert.tls, "current_tx", None)


def _scopes() -> tuple[dict[str, Any], dict[str, Any]]:
    """The locals and the globals of the frame being compiled."""
    if traced := being_traced():
        return traced.f_locals, traced.f_globals
    frame = inspect.currentframe()  # `aot_compile` has finished tracing before it calls a backend
    while frame and frame.f_code.co_name != "aot_compile_fullgraph":
        frame = frame.f_back
    if frame is None:
        raise Uncapturable("it does not come from torch.compile")
    model, (args, kwargs) = frame.f_locals["model"], frame.f_locals["example_inputs"]
    given = [getattr(model, "__self__", model), *args, *kwargs.values()]
    return {str(i): x for i, x in enumerate(given)}, getattr(model, "__globals__", {})


def _modules_being_called() -> list[nn.Module]:
    """Outermost first, back to the one that was given to torch.compile."""
    found: list[nn.Module] = []
    frame = inspect.currentframe()
    while frame and not (found and isinstance(found[0], OptimizedModule)):
        if frame.f_code is nn.Module._call_impl.__code__:
            found.insert(0, frame.f_locals["self"])
        frame = frame.f_back
    return found


def replace_backend(old: object, new: Callable[..., Any]) -> bool:
    """In the result of torch.compile that is calling or comparing `old`, put `new` in its place.

    False if there is none, as when a stance forces the backend on every model.
    """
    wrapper, frame = torch._TorchCompileWrapper, inspect.currentframe()
    while frame and frame.f_code not in (wrapper.__call__.__code__, wrapper.__eq__.__code__):
        frame = frame.f_back
    for each in frame.f_locals.values() if frame else ():
        if type(each) is wrapper and each.compiler_fn is old:
            each.compiler_fn = new
    return frame is not None


def guard_on(function: Callable[[], object]) -> None:
    """Keep the graph being compiled for calls in which `function()` gives what it does now."""
    module = being_traced().import_source(function.__module__)
    result = CallFunctionNoArgsSource(AttrSource(module, function.__name__))
    install_guard(result.make_guard(GuardBuilder.EQUALS_MATCH))


def traceable(graph: GraphModule) -> Callable[..., Any]:
    """A graph of Dynamo's as a function that Dynamo can compile again.

    It cannot read all that it writes. Such a graph becomes one call, which AOTAutograd opens.
    """
    _LazyGraphModule.force_recompile(graph)  # else its code is written in the middle of the trace
    names = {getattr(node.target, "__name__", "") for node in all_nodes(graph)}
    if names.isdisjoint(_UNREADABLE):
        return graph.forward

    def whole(*args: Any) -> Any:
        return graph.forward(*args)

    outer = Graph()  # whose code is its own, and so is its count of recompiles
    inputs = [outer.placeholder(x.name) for x in graph.graph.find_nodes(op="placeholder")]
    outer.output(outer.call_function(torch.compiler.allow_in_graph(whole), tuple(inputs)))
    return GraphModule({}, outer).forward


def is_evaluating() -> bool:
    """Whether the frame being compiled belongs to a model in eval mode."""
    in_reach = [*_modules_being_called(), *_scopes()[0].values()]
    modules = [unwrapped(each) for each in in_reach if issubclass(type(each), nn.Module)]
    return bool(modules) and not modules[0].training


def unwrapped(model: Any) -> Any:
    """The module or function that was given to torch.compile, if this is its result."""
    if isinstance(model, OptimizedModule):
        return model._orig_mod
    return getattr(model, "_torchdynamo_orig_callable", model)


@contextlib.contextmanager
def leaving_no_trace() -> Iterator[None]:
    """Compile without spending the recompile budget of any frame, or making its sizes dynamic.

    Each frame that is compiled or first seen here is forgotten afterwards.
    """
    known, sizes_seen = set(convert_frame.input_codes.seen_ids), pgo._CODE_STATE
    pgo._CODE_STATE = None
    compiled: list[types.CodeType] = []
    hook = convert_frame.register_bytecode_hook(lambda old, new: compiled.append(old))
    try:
        with torch._dynamo.config.patch(recompile_limit=256, accumulated_recompile_limit=4096):
            yield
    finally:
        hook.remove()
        pgo._CODE_STATE = sizes_seen
        seen = filter(None, (reference() for reference in convert_frame.input_codes.seen))
        for code in [*compiled, *(code for code in seen if id(code) not in known)]:
            torch._dynamo.reset_code(code)
