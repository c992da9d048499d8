"""Problems: frozen descriptions of mathematics, the one thing that passes and kernels share.

A problem is a frozen dataclass of tensors (alone, optional or in tuples) and plain constants.
The same class holds fake tensors while a graph is compiled, and real ones when a kernel is
checked or timed.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

P = TypeVar("P", bound="Problem")

HALVES = (torch.float16, torch.bfloat16)


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    def map(self: P, change: Callable[[Tensor], Any]) -> P:
        """The same problem with `change` applied to each of its tensors."""

        def visit(value: Any) -> Any:
            if isinstance(value, Tensor):
                return change(value)
            if isinstance(value, Problem):
                return value.map(change)
            return tuple(map(visit, value)) if type(value) is tuple else value

        fields = dataclasses.fields(self)
        return dataclasses.replace(self, **{f.name: visit(getattr(self, f.name)) for f in fields})

    def tensors(self) -> list[Tensor]:
        found: list[Tensor] = []

        def note(tensor: Tensor) -> Tensor:
            found.append(tensor)
            return tensor

        self.map(note)
        return found

    def lengths(self) -> list[Any]:
        """Those of its sizes that are the likeliest to differ between calls."""
        return []

    def masks(self) -> list[Tensor]:
        """Those of its tensors whose values decide how much work a kernel has."""
        return []


def summary(problem: Problem) -> str:
    return " ".join(f"{dtype_name(x.dtype)}{list(x.shape)}" for x in problem.tensors())


def dtype_name(dtype: torch.dtype) -> str:
    short = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}
    return short.get(dtype) or str(dtype).removeprefix("torch.")
