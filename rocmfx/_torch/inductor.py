"""Handing graphs to Inductor."""

import contextlib
import functools
import hashlib
import os
import sys
import types
import typing
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import _guards, _inductor
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, GraphModule

import rocmfx
from rocmfx._torch import all_nodes, is_ours, saving

aten = torch.ops.aten

Settings = Mapping[str, Any]

list_options = _inductor.list_options


def settings_for(mode: str | None, overrides: Settings | None) -> dict[str, Any]:
    return {**_inductor.list_mode_options(mode or "default"), **(overrides or {})}


def types_of(option: str) -> tuple[type, ...]:
    """Those that one of Inductor's options takes. None are given if it takes anything."""

    def members(hint: Any) -> list[Any]:
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        if origin is typing.Literal:
            return list(map(type, arguments))
        if origin in (typing.Union, types.UnionType):
            return [member for each in arguments for member in members(each)]
        return [origin or hint]

    found = members(config.get_type(option))
    is_known = all(isinstance(x, type) and x is not Any for x in found)
    return tuple(found) if is_known and found != [type(None)] else ()


def freezes(settings: Settings) -> bool:
    return bool(settings.get("freezing", config.freezing))


def is_caching_off() -> bool:
    is_on = config.fx_graph_cache and torch._functorch.config.enable_autograd_cache
    return bool(config.force_disable_caches or not is_on)


def cache_identity() -> tuple[str, str]:
    """It changes whenever Inductor's cache is emptied, moved or given another tag."""
    from torch._inductor.runtime.runtime_utils import cache_dir

    mark = Path(cache_dir(), "rocmfx-identity")
    with contextlib.suppress(FileExistsError), mark.open("x") as file:
        file.write(uuid.uuid4().hex)
    return mark.read_text(), torch.compiler.config.cache_key_tag


def described(settings: Settings) -> list[tuple[str, str]]:
    """Inductor's options as passes see them, but for those that are code."""
    in_force = {**config.save_config_portable(), **settings}
    in_force["layouts on ROCm"] = chooses_channels_last(with_rocm_layouts(settings))
    kinds = (type(None), bool, int, float, str)
    return sorted((name, repr(x)) for name, x in in_force.items() if isinstance(x, kinds))


def uses_cuda_graphs(settings: Settings) -> bool:
    return bool(settings.get("triton.cudagraphs", config.triton.cudagraphs))


def chooses_channels_last(settings: Settings) -> bool:
    """Whether Inductor runs graphs with dense convolutions channels last. On ROCm it does not."""
    return bool(settings.get("layout_optimization", config.layout_optimization))


def with_rocm_layouts(settings: Settings) -> Settings:
    """`settings`, with ROCm's default for `chooses_channels_last` unless the user has chosen."""
    is_chosen = "TORCHINDUCTOR_LAYOUT_OPTIMIZATION" in os.environ
    is_chosen |= not config._is_default("layout_optimization")
    return settings if is_chosen else {"layout_optimization": False, **settings}


_LOWERINGS: dict[Any, Callable[..., Any]] = {}


def treat_as_identity(op: Any) -> None:
    """Have Inductor drop an op that changes only the strides of its first argument."""
    _LOWERINGS[op] = lambda x, *rest: x


def treat_as_storing(op: Any) -> None:
    """Have Inductor give an op's argument contiguous memory, unless it has that already."""
    _LOWERINGS[op] = lambda x: _inductor.ir.ExternKernel.require_contiguous(x)


def treat_as_copies(op: Any) -> None:
    """Have Inductor compute all of an op's list of tensors in one `foreach` kernel, on a GPU."""

    def lowered(tensors: list[Any]) -> Any:
        lowering = _inductor.lowering
        copies = lowering.make_foreach_pointwise(lowering.clone)(tensors)
        # Inductor would fuse a write into one of the kernel's branches, while another still reads.
        lowering.V.graph.no_fuse_buffer_names.update(copy.realize() for copy in copies)
        return copies

    _LOWERINGS[op] = lowered


def _register_lowerings() -> None:
    from torch._inductor.lowering import register_lowering  # slow to import, so not sooner

    while _LOWERINGS:
        op, lowering = _LOWERINGS.popitem()
        register_lowering(op, type_promotion_kind=None)(lowering)


def compile_graph(
    module: GraphModule, inputs: Sequence[Any], settings: Settings
) -> Callable[..., Any]:
    """Compile the graph that Dynamo is waiting for. Inductor may change `module`."""
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    _register_lowerings()
    calls_us = any(map(is_ours, all_nodes(module)))
    # Cache keys hold an op's name and arguments, but not the strides that its fake returns.
    tag = torch.compiler.config.cache_key_tag + (f"rocmfx-{source_digest()}" if calls_us else "")

    def tagged(compile_with: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with torch.compiler.config.patch(cache_key_tag=tag):
            return compile_with(*args, **kwargs)

    inner = functools.partial(tagged, compile_fx_inner)  # a backward graph is compiled much later
    compiled = tagged(compile_fx, module, inputs, inner, config_patches=dict(settings))
    return saving.as_inductors(compiled)


def compile_aside(
    module: GraphModule, inputs: Sequence[Any], settings: Settings
) -> Callable[..., Any]:
    """Compile some other graph, for real inputs, while Dynamo waits."""
    with outside_the_compile(), saving.turned_off():
        return compile_graph(module, inputs, {**settings, "triton.cudagraphs": False})


@contextlib.contextmanager
def outside_the_compile() -> Iterator[None]:
    with _guards.tracing(None), torch.no_grad(), torch._C._DisableAutocast():
        yield


def reset() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


@functools.cache
def source_digest() -> str:
    """Changes with every version of rocmfx, and with every edit to a checkout."""
    digest = hashlib.sha256(rocmfx.__version__.encode())
    for path in sorted(Path(rocmfx.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def with_last_pass(settings: Settings, change: Callable[[Graph], None]) -> Settings:
    """`settings`, with a pass on the forward and the backward, unless the user has one there."""
    option = "post_grad_custom_post_pass"
    is_taken = settings.get(option, getattr(config, option))
    return settings if is_taken else {**settings, option: _OurPass(change)}


class _OurPass(CustomGraphPass):
    def __init__(self, change: Callable[[Graph], None]) -> None:
        self.change = change

    def __call__(self, graph: Graph) -> None:
        # Inductor also shows it subgraphs, some of which become parts of one kernel.
        if "user_visible_output_idxs" in graph.output_node().meta:
            self.change(graph)

    def uuid(self) -> Any:
        return f"{self.change.__module__}.{self.change.__name__} {source_digest()}"


def without_attention_fusion(settings: Settings) -> dict[str, Any]:
    """Keep Inductor from turning hand-written attention into SDPA.

    Its patterns take any softmax axis and any permutation for the usual ones, and it has no
    switch for them alone. They all contain `exp.default`, so that op goes by another name while
    they run.
    """
    before, after = "joint_custom_pre_pass", "joint_custom_post_pass"
    theirs = {name: settings.get(name, getattr(config, name)) for name in (before, after)}
    return {
        **settings,
        before: _Rename(aten.exp.default, aten.exp, first=theirs[before]),
        after: _Rename(aten.exp, aten.exp.default, then=theirs[after]),
    }


class _Rename(CustomGraphPass):
    """Changes one op into another, with the user's own passes before and after."""

    def __init__(self, old: Any, new: Any, first: Any = None, then: Any = None) -> None:
        self.old, self.new = old, new
        self.first, self.then = (
            list(given) if isinstance(given, list | tuple) else [given] if given else []
            for given in (first, then)
        )

    def __call__(self, graph: Graph) -> None:
        for users_pass in self.first:
            users_pass(graph)
        for node in graph.find_nodes(op="call_function", target=self.old):
            with graph.inserting_before(node):
                renamed = graph.call_function(self.new, node.args, node.kwargs)
            node.replace_all_uses_with(renamed, propagate_meta=True)
            graph.erase_node(node)
        for users_pass in self.then:
            users_pass(graph)

    def uuid(self) -> Any:
        others = [getattr(each, "uuid", lambda: None)() for each in self.first + self.then]
        return None if None in others else f"rocmfx: {self.old} to {self.new} {others}"
