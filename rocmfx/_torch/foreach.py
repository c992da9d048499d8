"""Making `_foreach_` and fused-optimiser ops clear the copy-on-write flag of what they write.

Their GPU kernels write through const pointers, which leaves the flag set, and the fused
optimisers leave the version counter alone too. So each gets a step in the dispatcher that takes
the writable address of its outputs first. That is done only once a GPU weight has been packed.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey

from rocmfx._torch import writes

_KEY = "BackendSelect"  # every call passes it, and only factory functions use it
_BELOW = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)


@functools.cache
def expose_writes() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for name in torch._C._dispatch_get_all_op_names():
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if name.startswith(("aten::_foreach_", "aten::_fused_")) and packet.endswith("_"):
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if not torch._C._dispatch_has_kernel_for_dispatch_key(name, _KEY):
                library.impl(op, functools.partial(_write, op), _KEY, with_keyset=True)
    return library


def _write(op: Any, keys: Any, written: Any, /, *args: Any, **kwargs: Any) -> Any:
    for tensor in written if isinstance(written, list) else ():
        if type(tensor) in (Tensor, torch.nn.Parameter) and writes.is_unwritten(tensor):
            tensor.data_ptr()
    return op.redispatch(keys & _BELOW, written, *args, **kwargs)
