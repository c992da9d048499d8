"""How flash kernels are given tensors: each with its strides."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

View = tuple[Any, ...]
"""A tensor, then its strides. Those of broadcast axes are 0. An absent tensor is `()`."""

Geometry = tuple[tuple[int, ...], tuple[int, ...], int]
"""Shape, strides and bytes an element. It is made on every call, so it is a plain tuple."""


def view(tensor: Tensor) -> View:
    return (tensor, *tensor.stride())


def broadcast_view(tensor: Tensor | None) -> View:
    if tensor is None:
        return ()
    return (tensor, *[step if n > 1 else 0 for n, step in zip(tensor.shape, tensor.stride())])


def on_boundary(given: View) -> View:
    """`given`, copied if it is off a 16-byte boundary. A graph does not know where it starts."""
    if given[0].data_ptr() % 16:
        return view(given[0].clone(memory_format=torch.contiguous_format))
    return given


def geometry(tensor: Tensor) -> Geometry:
    return tensor.shape, tensor.stride(), tensor.element_size()


def is_wide(given: Geometry) -> bool:
    """Whether 32 bits may be too few for a byte offset within the last two axes."""
    shape, strides, element_size = given
    return (shape[2] * strides[2] + shape[3] * strides[3]) * element_size >= 2**31


def alignment(tensors: Iterable[Geometry]) -> int:
    """8 if that divides every stride but the last, and else 1."""
    steps = (step for shape, strides, _ in tensors for n, step in zip(shape[:3], strides) if n > 1)
    return 1 if any(step % 8 for step in steps) else 8


def by_row(terms: Iterable[Geometry]) -> tuple[bool, ...]:
    """Whether each mask or bias differs between queries."""
    return tuple(shape[2] > 1 for shape, _, _ in terms)
