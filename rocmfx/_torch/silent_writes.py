"""Making the few ops that pass over the copy-on-write flag clear it.

Each gets a step in the dispatcher, which clears the flag of any tensor that has it and then runs
the op as it was. The steps are added only once a weight is watched, and only where needed.
"""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey

from rocmfx._torch import writes

aten = torch.ops.aten

_BELOW = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)


def expose(device: torch.device, is_inference: bool = False) -> None:
    """For a weight on this device, which may have been made in inference mode."""
    # A program's calls pass ADInplaceOrView, and those of torch's own kernels do not. Calls on an
    # inference tensor pass only BackendSelect.
    _expose_resizing("BackendSelect" if is_inference else "ADInplaceOrView")
    if device.type == "cuda":
        _expose_foreach()


@functools.cache
def _expose_foreach() -> torch.library.Library:
    """On a GPU, `_foreach_` ops and fused optimisers write through const pointers."""
    library, key = torch.library.Library("aten", "IMPL"), "BackendSelect"  # every call passes it
    for name in torch._C._dispatch_get_all_op_names():
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if name.startswith(("aten::_foreach_", "aten::_fused_")) and packet.endswith("_"):
            op = getattr(getattr(aten, packet), overload or "default")
            if not torch._C._dispatch_has_kernel_for_dispatch_key(name, key):
                library.impl(op, functools.partial(_unwatched, op), key, with_keyset=True)
    return library


def _unwatched(op: Any, keys: Any, written: Any, /, *args: Any, **kwargs: Any) -> Any:
    writes.unwatch(written if isinstance(written, list) else [written])
    return op.redispatch(keys & _BELOW, written, *args, **kwargs)


@functools.cache
def _expose_resizing(key: str) -> torch.library.Library:
    """In torch 2.14 and 2.15, a flagged tensor that grows can never be written again."""
    library = torch.library.Library("aten", "IMPL")
    for op in () if _survives_growing() else (aten.resize_.default, aten.resize_as_.default):
        if key == "BackendSelect":
            library.impl(op, functools.partial(_unwatched, op), key, with_keyset=True)
            continue
        step = functools.partial(_resize, torch.library.get_kernel(op, key))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that it takes the place of the kernel which it calls
            library.impl(op, step, key, with_keyset=True, allow_override=True)
    return library


def _resize(kernel: Any, keys: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    writes.unwatch([tensor])
    return kernel.call_boxed(keys, tensor, *args, **kwargs)


@functools.cache  # before any step could hide the fault
def _survives_growing() -> bool:
    writes.watch(tensor := torch.empty(1, device="cpu"))
    try:
        tensor.resize_(2).data_ptr()
    except RuntimeError:
        return False
    return True
