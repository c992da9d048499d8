"""Cutting a problem down to its first or last corner. See `Problem.corner`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


def kept(sizes: Sequence[int], parts: int) -> list[int]:
    """How much to keep of each axis, for a `parts`-th in all. Earlier axes shrink first."""
    counts = []
    for size in sizes:
        counts.append(count := max(size // parts, min(size, 1)))
        parts = max(-(-parts * count // max(size, 1)), 1)
    return counts


def cut(tensor: Tensor | None, counts: Sequence[int], last: bool) -> Any:
    """The first or last `counts` of its leading axes. Shorter axes, which broadcast, stay whole."""
    if tensor is None:
        return None
    for axis, (size, count) in enumerate(zip(tensor.shape, counts)):
        if count < size:
            tensor = tensor.narrow(axis, size - count if last else 0, count)
    return tensor
