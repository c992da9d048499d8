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


def watch(tensor: Tensor) -> bool:
    """Set the flag that `is_unwritten` reads. False if this memory cannot carry it."""
    try:
        torch._lazy_clone(tensor.detach())  # the clone is dropped, so nothing is ever copied
    except RuntimeError:
        return False
    return True


def can_watch(tensor: Tensor) -> bool:
    """Whether `watch` would work. It leaves the flag clear."""
    if works := watch(tensor):
        tensor.data_ptr()
    return works


_version = operator.attrgetter("_version")


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """Their version counters, which inference tensors lack."""
    try:
        return list(map(_version, tensors))
    except RuntimeError:
        return list(map(_version, itertools.filterfalse(Tensor.is_inference, tensors)))
