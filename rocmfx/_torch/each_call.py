"""What runs on each call of a compiled graph, as cheaply as torch allows."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.eval_frame import innermost_fn

from rocmfx._torch import writes

_read_only_pointer = getattr(Tensor, "const_data_ptr", None)  # older versions of torch lack it


def bare(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Inductor's function without the wrapper that turns Dynamo off.

    Dynamo puts one around whatever a backend returns, and drops Inductor's only if it is outermost.
    """
    return innermost_fn(compiled)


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
