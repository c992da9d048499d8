"""One op that gives each call to the kernel that was measured fastest near its size."""

import bisect
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rocmfx import strided
from rocmfx.kernels.base import Kernel, Tensors, Tile
from rocmfx.kernels.entries import ENTRIES
from rocmfx.kernels.ops import launcher
from rocmfx.problems import Problem
from rocmfx.targets import Target


@dataclass(frozen=True)
class Table:
    """A call's extent is the number of elements in those of its tensors that `varying` lists."""

    kernels: tuple[Kernel[Any], ...]
    """One for each bucket, from the smallest. None of them needs packs."""
    bounds: tuple[int, ...]
    """The extents at which each bucket gives way to the next."""
    spares: tuple[Kernel[Any], ...]
    """For a shape that its bucket's kernel cannot take, such as one with very few queries."""
    varying: tuple[int, ...]


@dataclass(frozen=True)
class _Entry:
    table: Table
    template: Problem
    """With tensors that hold nothing."""
    target: Target
    orders: list[list[int]]
    """Of each result's axes in memory."""


_NOTHING = torch.empty(0, device="cpu")


def can_take(problem: Problem) -> bool:
    """False if a constant is symbolic: only tensors come with each call."""

    def is_fixed(value: object) -> bool:
        if isinstance(value, Problem | tuple):
            return all(map(is_fixed, value if isinstance(value, tuple) else vars(value).values()))
        return not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)

    return is_fixed(problem)


class BySize(Kernel[Any]):
    """Reports know it as `main`, the kernel for the sizes of the call being compiled."""

    def __init__(self, table: Table, main: Kernel[Any]) -> None:
        self.table, self.main = table, main
        self.name = main.name  # type: ignore[misc]

    def refusal(self, problem: Problem, target: Target) -> str | None:
        return self.main.why_illegal(problem, target)

    def apply(self, problem: Problem, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        results = self.main.apply(problem, (), target, ())  # only for their shapes and strides
        orders = list(map(strided.axis_order, results))
        entry = _Entry(self.table, problem.map(lambda _: _NOTHING), target, orders)
        names = [kernel.name for kernel in (*self.table.kernels, *self.table.spares)]
        facts = names, self.table.bounds, self.table.varying, entry.template, target, orders
        key = hashlib.sha256(repr(facts).encode()).hexdigest()[:24]
        ENTRIES[key] = entry
        sizes = [size for result in results for size in result.shape]
        dtypes = " ".join(str(result.dtype).removeprefix("torch.") for result in results)
        return tuple(_by_size(problem.tensors(), sizes, dtypes, key))


def _allocate(
    tensors: Sequence[Tensor], sizes: Sequence[int], dtypes: str, key: str
) -> list[Tensor]:
    remaining, results = iter(sizes), []
    for order, dtype in zip(ENTRIES[key].orders, dtypes.split()):
        shape = [next(remaining) for _ in order]
        strides = strided.dense_strides(shape, order)
        results.append(tensors[0].new_empty_strided(shape, strides, dtype=getattr(torch, dtype)))
    return results


@launcher("by_size", _allocate)
def _by_size(
    tensors: Sequence[Tensor], sizes: Sequence[int], dtypes: str, key: str
) -> list[Tensor]:
    entry, given = ENTRIES[key], iter(tensors)
    table, problem = entry.table, entry.template.map(lambda _: next(given))
    bucket = bisect.bisect(table.bounds, sum(tensors[i].numel() for i in table.varying))
    kernels = table.kernels[bucket], *table.spares
    kernel = next((each for each in kernels if not each.why_illegal(problem, entry.target)), None)
    if kernel is None:
        from rocmfx.kernels.registry import operation_of  # which imports every kernel

        results = operation_of(problem).reference(problem)
    else:
        results = kernel.apply(problem, (), entry.target, ())
    return [strided.laid_out(result, order) for result, order in zip(results, entry.orders)]
