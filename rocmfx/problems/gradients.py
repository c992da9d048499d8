"""The backward direction of a problem, which is a problem too."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic

from torch import Tensor

from rocmfx.problems import Fills, P, Problem


@dataclass(frozen=True, eq=False)
class Gradients(Problem, Generic[P]):
    """A gradient for each wanted tensor of `forward`, in order, with its shape and dtype.

    Each operation that trains has a subclass, which says what `kept` holds. So any of its forward
    kernels can be paired with any of its backward ones.
    """

    forward: P
    wanted: tuple[bool, ...]
    """For each of `forward.tensors()`."""
    upstream: tuple[Tensor, ...]
    """The gradient of each of the forward's results, in its dtype. Any strides, even of 0."""
    kept: tuple[Tensor, ...] = ()
    """What the forward kernel has kept for the backward one."""

    @property
    def needs(self) -> Any:
        """`forward`, with whether it is wanted in place of each tensor: `needs.weight`."""
        wanted = iter(self.wanted)
        return self.forward.map(lambda _: next(wanted))

    def wanted_tensors(self) -> list[Tensor]:
        return [x for x, is_wanted in zip(self.forward.tensors(), self.wanted) if is_wanted]

    def masks(self) -> list[Tensor]:
        return self.forward.masks()

    def samples(self) -> Fills:
        return self.forward.samples()


def wanting(forward: Problem, is_wanted: Callable[[Tensor], bool]) -> tuple[bool, ...]:
    return tuple(map(is_wanted, forward.tensors()))
