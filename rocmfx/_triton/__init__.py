"""Everything that leans on Triton's private API, tested on each supported version.

Kernels start with `launch`, which runs them on a GPU, interprets them on CPU tensors, or only
compiles them inside `cross_compiling`.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from rocmfx._torch import holding
from rocmfx.targets import Target

try:
    import triton
except ImportError as error:
    raise ImportError(
        "rocmfx needs Triton. GPU builds of torch bring their own; "
        "beside a CPU build, run: pip install triton"
    ) from error

VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])
OLDEST, OLDEST_GLUON = (3, 5), (3, 6)
"""The first versions that can build our Triton kernels, and our Gluon kernels."""


def why_older_than(version: tuple[int, int], purpose: str) -> str | None:
    """Why the installed Triton will not do for `purpose`, such as "this kernel"; else None."""
    if version <= VERSION:
        return None
    needed, found = "{}.{}".format(*version), triton.__version__
    return f"{purpose} needs Triton {needed}, and this is {found}: update Triton, or torch with it"


_cross_compiling: contextvars.ContextVar[tuple[Target, list[Any]] | None] = contextvars.ContextVar(
    "cross_compiling", default=None
)
_recording: contextvars.ContextVar[list["Launch"] | None] = contextvars.ContextVar(
    "recording", default=None
)


class Launch(NamedTuple):
    """`run(*grid, stream, *fixed, *arguments)` repeats it. Addresses can stand for tensors."""

    run: Callable[..., None]
    grid: tuple[int, ...]
    fixed: tuple[Any, ...]
    arguments: tuple[Any, ...]


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """`kernel[grid](*args, **options)`, where the first argument is a tensor.

    An empty grid launches nothing.
    """
    if 0 in grid:
        return
    if kernel.fn not in _prepared:
        _prepare(kernel)
    options.setdefault("enable_fp_fusion", True)  # Triton 3.9 warns that its own default will go
    if job := _cross_compiling.get():
        from rocmfx._triton.cross_compile import compile_for

        job[1].append(compile_for(job[0], kernel, args, options))
    elif not args[0].is_cuda:
        from rocmfx._triton.interpreter.program import interpret

        interpret(kernel, grid, args, options)
    elif args[0].get_device() == torch.cuda.current_device():
        compiled = kernel.run(*args, grid=grid, warmup=False, **options)
        if (launches := _recording.get()) is not None:
            launches.append(_bare(kernel, compiled, grid, args, options))
    else:
        with torch.cuda.device(args[0].device):
            kernel.run(*args, grid=grid, warmup=False, **options)


def _bare(
    kernel: Any,
    compiled: Any,
    grid: tuple[int, ...],
    args: tuple[Any, ...],
    options: dict[str, Any],
) -> Launch:
    """Like Inductor's launches, it leaves out Triton's launch hooks."""
    named = {name: value for name, value in options.items() if name in kernel.arg_names}
    bound = kernel.signature.bind(*args, **named)
    bound.apply_defaults()
    fixed = compiled.function, compiled.packed_metadata, None, None, None
    return Launch(compiled.run, (*grid, 1, 1)[:3], fixed, tuple(bound.arguments.values()))


@contextlib.contextmanager
def recording() -> Iterator[list[Launch]]:
    """Yields the launches that are made on the current GPU."""
    launches: list[Launch] = []
    with holding(_recording, launches):
        yield launches


def is_recording() -> bool:
    return _recording.get() is not None


_prepared: set[object] = set()


def _prepare(kernel: Any) -> None:
    """Have a kernel's barriers mended, and let `int` in its signature mean any integer.

    Triton would force that to 32 bits, and no longer make a stride of 1 a constant, without which
    nothing is loaded in vectors.
    """
    if reason := why_older_than(OLDEST, "launching a kernel"):
        raise RuntimeError(f"rocmfx: {reason}")
    for parameter in kernel.params:
        if parameter._param.annotation is int:
            parameter.annotation_type = ""
    kernel._do_compile = functools.partial(_mended, kernel._do_compile)
    _prepared.add(kernel.fn)


def _mended(compile_: Callable[..., Any], *args: Any, **named: Any) -> Any:
    from rocmfx._triton import barriers

    if (compiled := compile_(*args, **named)) is not None:  # a user's hook can cancel it
        barriers.mend(compiled.result() if hasattr(compiled, "result") else compiled)
    return compiled


@contextlib.contextmanager
def cross_compiling(target: Target) -> Iterator[list[Any]]:
    """Make each `launch` compile for `target` and run nothing. Yields the compiled kernels.

    Meta tensors will do. LLVM aborts the process on an instruction that the target lacks.
    """
    compiled: list[Any] = []
    with holding(_cross_compiling, (target, compiled)):
        yield compiled


def is_cross_compiling() -> bool:
    return _cross_compiling.get() is not None
