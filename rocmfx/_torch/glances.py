"""What each call of a graph reads from its packed weights, as cheaply as torch allows."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from rocmfx._torch import writes

_read_only_pointer = getattr(Tensor, "const_data_ptr", None)  # older versions of torch lack it


def glance(tensors: Sequence[Tensor]) -> tuple[torch.device, tuple[object, ...], bool, list[int]]:
    """The first one's device, their addresses, whether all are unwritten, and their versions."""
    # A default device or a subclass would otherwise run Python for each of these reads.
    with torch._C.DisableTorchFunction():
        if _read_only_pointer:
            addresses = tuple(map(_read_only_pointer, tensors))
        else:
            addresses = writes.addresses(tensors)
        is_unwritten = all(map(writes.is_unwritten, tensors))
        counted = tensors
        if tensors[0].is_inference():  # `versions` would find that out by a costly exception
            counted = list(itertools.filterfalse(Tensor.is_inference, tensors))
        return tensors[0].device, addresses, is_unwritten, writes.versions(counted)
