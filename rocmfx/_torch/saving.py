"""torch's two ways to save a compiled graph: `aot_compile` and `caching_precompile`.

Each knows how to save what Inductor returns. Here that is saved along with some text of ours, and
a function that puts the two together again.
"""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo import precompile_context
from torch._dynamo.precompile_context import PrecompileContext
from torch.fx import GraphModule

Compiled = Callable[..., Any]
Restore = Callable[[str, Callable[[], Compiled]], Compiled]
"""Takes our text, and a function that loads Inductor's part. It is pickled by its name."""

IS_POSSIBLE = importlib.util.find_spec("torch._dynamo.aot_compile_types") is not None
"""False on torch 2.9, which saves nothing but Inductor's own result."""

if IS_POSSIBLE:
    from torch._dynamo.aot_compile_types import (
        BundledAOTAutogradSerializableCallable as _Inductors,
    )
    from torch._dynamo.aot_compile_types import SerializableCallable

    class _AheadOfTime(SerializableCallable):
        def __init__(self, run: Compiled, inductors: Any, text: str, restore: Restore) -> None:
            self._run, self._parts = run, (inductors, text, restore)

        def __call__(self, *args: Any) -> Any:
            return self._run(*args)

        @classmethod
        def serialize_compile_artifacts(cls, fn: Any) -> Any:
            inductors, text, restore = fn._parts
            return _Inductors.serialize_compile_artifacts(inductors), text, restore

        @classmethod
        def deserialize_compile_artifacts(cls, data: Any) -> Any:
            saved, text, restore = data
            loaded: list[Compiled] = []

            def load() -> Compiled:
                loaded.append(_Inductors.deserialize_compile_artifacts(saved))
                return loaded[0]

            return cls(restore(text, load), loaded[0], text, restore)

    class _Precompiled(precompile_context.BackendCacheArtifact[Compiled]):
        def __setstate__(self, state: dict[str, Any]) -> None:
            vars(self).update(state)
            _, text, _, check = self.content
            check(text)  # torch compiles again after an error here, but not after a later one

        def after_deserialization(self) -> Compiled:
            inductors, text, restore, _ = self.content
            return restore(text, inductors.after_deserialization)


def is_ahead_of_time() -> bool:
    """Whether torch will save what the backend returns."""
    return bool(torch._functorch.config.bundled_autograd_cache)


def is_precompiling() -> bool:
    """Whether torch will save what is recorded for the graph, and later not call the backend."""
    return bool(getattr(torch._dynamo.config, "caching_precompile", False))


def is_wanted() -> bool:
    return is_ahead_of_time() or is_precompiling()


def as_inductors(compiled: Compiled) -> Compiled:
    """torch 2.10 and 2.11 wrap a result for saving only if the backend is Inductor itself."""
    is_needed = is_ahead_of_time() and "torch._dynamo.aot_compile_types" in sys.modules
    return _Inductors(compiled) if is_needed and hasattr(compiled, "serialize") else compiled


@contextlib.contextmanager
def turned_off() -> Iterator[None]:
    """For compiling a graph that is only measured."""
    config = torch._functorch.config
    names = "bundled_autograd_cache", "strict_autograd_cache", "bypass_autograd_cache_key"
    with config.patch({name: False for name in names if hasattr(config, name)}):
        yield


@contextlib.contextmanager
def recording(module: GraphModule, dynamos: GraphModule) -> Iterator[None]:
    """Around compiling `module` in place of Dynamo's graph, so that `saveable` finds the result."""
    if is_ahead_of_time() or not is_precompiling():
        yield
        return
    module._backend_id = f"{dynamos._backend_id}_rocmfx"  # type: ignore[assignment]
    # Nothing is recorded until the backward has been compiled too.
    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        yield


def saveable(
    run: Compiled,
    inductors: Compiled,
    dynamos: GraphModule,
    text: str,
    restore: Restore,
    check: Callable[[str], object],
) -> Compiled:
    """`run`, which calls `inductors`, as what the backend returns for Dynamo's graph.

    `check` raises where `restore` would refuse the text.
    """
    if is_ahead_of_time():
        return _AheadOfTime(run, inductors, text, restore)
    key = str(dynamos._backend_id)
    recorded = PrecompileContext._backend_artifacts_by_key
    if artifact := recorded.pop(f"{key}_rocmfx", None):  # type: ignore[call-overload]
        recorded[key] = _Precompiled(key, (artifact, text, restore, check))  # type: ignore[index]
    return run
