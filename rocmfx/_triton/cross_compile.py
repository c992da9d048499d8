"""Compiling a launch for a GPU that need not be present."""

from typing import Any

import triton
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.cache import triton_key
from triton.runtime.jit import create_function_from_signature

from rocmfx._triton import barriers
from rocmfx.targets import Target


def compile_for(target: Target, kernel: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """The kernel that this launch would run on `target`, specialised as a real launch is."""
    if target.vendor == "amd":
        gpu = GPUTarget("hip", target.name, target.lanes)
    else:
        gpu = GPUTarget("cuda", target.capability, target.lanes)
    backend = make_backend(gpu)
    # A real launch adds these two, and they are part of the key in Triton's disk cache.
    options = options | {"debug": kernel.debug or knobs.runtime.debug}
    if hasattr(knobs.compilation, "instrumentation_mode"):  # from Triton 3.6
        options["instrumentation_mode"] = knobs.compilation.instrumentation_mode
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    parsed, *description = kernel._pack_args(backend, options, *bind(*args, **options))
    source = (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, *description)
    compiled = triton.compile(source, target=gpu, options=parsed.__dict__)
    barriers.mend(compiled)
    return compiled


def warm_up() -> None:
    """Hash Triton's own files now, so that each process forked from this one need not."""
    triton_key()
