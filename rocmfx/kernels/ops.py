"""Opaque ops: how a launcher or a library call gets into a graph."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, TypeVar, cast

import torch

from rocmfx import _triton, strided
from rocmfx.runtime import advancing
from rocmfx.runtime.launch_cache import with_launch_cache

F = TypeVar("F", bound=Callable[..., Any])

# Library.define costs a third of custom_op's time per call. It gives no autograd formula, and
# needs none: where gradients flow, `trained.py` calls these ops from both directions of its own.
LIBRARY = torch.library.Library("rocmfx", "FRAGMENT")

HOMES = dict.fromkeys(("relayout", "stored"), strided.__name__) | {"advance": advancing.__name__}
"""For an op's name, a module that defines it when imported. Others need the whole registry."""


def opaque(name: str, fake: Callable[..., Any], writes: Collection[str] = ()) -> Callable[[F], F]:
    """Register a function as the op `rocmfx::name`, which Inductor calls without looking inside.

    The schema comes from the annotations. The function gets its tensors with the strides that
    were traced. It must not return views of them, or leave a change in any but those that `writes`
    names. `fake` takes the same arguments, and allocates outputs with the same shapes, dtypes and
    strides as the real ones.
    """

    def register(function: F) -> F:
        schema = torch.library.infer_schema(function, mutates_args=writes)
        LIBRARY.define(name + schema, tags=[torch.Tag.needs_exact_strides])
        LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"rocmfx::{name}", fake, lib=LIBRARY)
        HOMES[name] = function.__module__  # whose package imports all that is beside it
        op = getattr(torch.ops.rocmfx, name).default

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            # Cross-compiling runs the real launcher on meta tensors, which the op gives to `fake`.
            return (function if _triton.is_cross_compiling() else op)(*args, **kwargs)

        return cast(F, call)

    return register


def launcher(name: str, fake: Callable[..., Any], writes: Collection[str] = ()) -> Callable[[F], F]:
    """`opaque`, for a function that reaches the GPU through torch and `_triton.launch` alone.

    Its first argument is a tensor or a list of them, and none has a default. Its calls are recorded
    and repeated.
    """

    def register(function: F) -> F:
        op = opaque(name, fake, writes)(with_launch_cache(function))
        parameters = tuple(inspect.signature(function).parameters)

        @functools.wraps(function)
        def call(*args: Any, **named: Any) -> Any:
            if named:  # the launch cache takes arguments only by position
                args += tuple(map(named.pop, parameters[len(args) :]))
                assert not named, f"{name} has no parameter {list(named)}"
            # One launcher that calls another is recorded whole.
            return (function if _triton.is_recording() else op)(*args)

        return cast(F, call)

    return register
