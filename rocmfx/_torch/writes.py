"""Telling whether a tensor has been written to."""

import itertools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

# A storage's copy-on-write flag is cleared by any write, even those through `.data` that leave
# the version counter alone.
is_unwritten = torch._C._is_cow_tensor


def addresses(tensors: Sequence[Tensor]) -> tuple[object, ...]:
    """Each tensor's storage, then its place in that. `data_ptr()` would count as a write."""
    return (*map(torch._C._data_address, tensors), *map(Tensor.storage_offset, tensors))


# Setting the flag makes a clone, and a write while that lives would move the tensor in memory.
# torch's Python functions let other threads run. The TorchScript interpreter does not.
_CLONE_AND_DROP = torch._C.parse_ir("""
    graph(%tensor : Tensor):
        %clone : Tensor = aten::_lazy_clone(%tensor)
        %rank : int = aten::dim(%clone)
        return (%rank)
""")


def watch(tensor: Tensor) -> bool:
    """Set the flag that `is_unwritten` reads. False if this memory cannot carry it."""
    try:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            torch._C._jit_interpret_graph(_CLONE_AND_DROP, (tensor.detach(),))
    except RuntimeError:
        return False
    return True


def unwatch(tensors: Sequence[Tensor]) -> None:
    """Clear the flag of those that have it, as a write does. Any kind of tensor may be given."""
    with torch._C.DisableTorchFunction():
        for tensor in tensors:
            if _has_memory(tensor) and is_unwritten(tensor):
                tensor.data_ptr()


def _has_memory(tensor: Tensor) -> bool:
    """False for sparse tensors, and for subclasses that only wrap others."""
    is_wrapper = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    return torch._C._has_storage(tensor) and not is_wrapper


def holders(storage: torch.UntypedStorage) -> int:
    """How many tensors share this storage."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def can_watch(tensor: Tensor) -> bool:
    """Whether `watch` would work. It leaves the flag clear."""
    if works := watch(tensor):
        unwatch([tensor])
    return works


_version = operator.attrgetter("_version")


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """Their version counters, which inference tensors lack."""
    try:
        return list(map(_version, tensors))
    except RuntimeError:
        return list(map(_version, itertools.filterfalse(Tensor.is_inference, tensors)))
