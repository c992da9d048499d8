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

from rocmfx import strided
from rocmfx.problems.values import Fill

P = TypeVar("P", bound="Problem")

HALVES = (torch.float16, torch.bfloat16)


Fills = list[tuple[Tensor, Fill]]
"""Some of a problem's tensors, each with a way to give it random values."""


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """Subclasses add fields. The methods after `tensors` guide measuring, and are optional."""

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

    def parts(self) -> set[str]:
        """The names of the neighbouring steps that it includes. See `Kernel.parts`."""
        nested = (x for x in vars(self).values() if isinstance(x, Problem))
        return {name for problem in nested for name in problem.parts()}

    def written(self) -> list[Tensor]:
        """Those of its tensors that a kernel changes in place, and gives as its last results.

        The reference leaves them alone, and gives changed copies.
        """
        return []

    def disposable(self: P) -> P:
        """The same problem, with copies of the tensors that a kernel would change."""
        written = set(map(id, self.written()))
        return self.map(lambda x: strided.copy_of(x) if id(x) in written else x)

    def lengths(self) -> list[Any]:
        """Those of its sizes that are the likeliest to differ between calls."""
        return []

    def masks(self) -> list[Tensor]:
        """Those of its tensors whose values decide how much work a kernel has."""
        return []

    def samples(self) -> Fills:
        """Valid values for those of its tensors for which not just any will do."""
        return []

    def hard_cases(self) -> dict[str, Fills]:
        """Values that a later call may bring, on which a winner is checked and timed again.

        Each is named as a refusal would name it, such as "a mask that saves no work".
        """
        return {}

    def corner(self: P, parts: int, last: bool) -> P:
        """A problem about `parts` times smaller, for checking a kernel in little memory.

        Each of its results is the first or the `last` stretch, along every axis, of this one's.
        """
        return self


def with_constants(problem: P, change: Callable[[Any], Any]) -> P:
    """The same problem with `change` applied to all in it that is not a tensor."""

    def visit(value: Any) -> Any:
        if isinstance(value, Problem):
            return with_constants(value, change)
        if type(value) is tuple:
            return tuple(map(visit, value))
        return value if isinstance(value, Tensor) else change(value)

    return dataclasses.replace(problem, **{name: visit(x) for name, x in vars(problem).items()})


def summary(problem: Problem) -> str:
    return " ".join(f"{dtype_name(x.dtype)}{list(x.shape)}" for x in problem.tensors())


def dtype_name(dtype: torch.dtype) -> str:
    short = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}
    return short.get(dtype) or str(dtype).removeprefix("torch.")
