"""The router of a mixture of experts: from a token's scores to its experts and their shares."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from rocmfx.problems import Fills, Problem, values
from rocmfx.problems.corners import cut, kept
from rocmfx.problems.values import Fill

Softmax = Literal["first", "done", "last"]
"""Over all the scores before they are ranked, in them already, or over the k that are chosen."""


@dataclass(frozen=True, eq=False)
class Router(Problem):
    """The ids of each token's k highest scores, in int64, and their shares: both `[T, k]`.

    NaN is the highest, and of equal scores the lowest ids are chosen, as by a GPU's `topk`. Shares
    are in falling order. The order among the ids of equal scores is not part of the problem.
    """

    scores: Tensor
    """`[T, E]`."""
    k: int
    softmax: Softmax
    ranked: torch.dtype
    """What a softmax that comes first is rounded to, which decides its ties."""
    dtype: torch.dtype
    """Of the shares."""
    epsilon: float | None = None
    """Unless it is None, shares are divided by their sum plus this."""
    scale: float = 1.0
    """It multiplies them at the end."""

    def lengths(self) -> list[Any]:
        return [self.scores.shape[0]]

    def samples(self) -> Fills:
        return [(self.scores, values.positive)] if self.softmax == "done" else []

    def hard_cases(self) -> dict[str, Fills]:
        fills = {"tied scores": _among(0.25, 0.5)}
        if self.softmax == "first":
            fills["scores that tie once the softmax is rounded"] = _close(self.k)
            fills["a softmax that underflows"] = _far_below(self.k)
        if self.softmax == "last":
            fills["zeros of both signs"] = _zeros(self.k)
        return {name: [(self.scores, fill)] for name, fill in fills.items()}

    def corner(self, parts: int, last: bool) -> "Router":
        return replace(self, scores=cut(self.scores, kept([len(self.scores)], parts), last))


def _among(*numbers: float) -> Fill:
    def fill(tensor: Tensor, generator: torch.Generator) -> None:
        picks = torch.empty_like(tensor, dtype=torch.int64)
        tensor.copy_(tensor.new_tensor(numbers)[picks.random_(len(numbers), generator=generator)])

    return fill


def _close(k: int) -> Fill:
    """Rising with the id, so slowly that the last bit of each probability decides."""

    def fill(tensor: Tensor, generator: torch.Generator) -> None:
        steps = torch.empty_like(tensor, dtype=torch.float32).uniform_(generator=generator)
        tensor.copy_((steps.cumsum(-1) - steps.sum(-1, keepdim=True)) * 2**-23 / k)

    return fill


def _far_below(k: int) -> Fill:
    """All but the first are denormal after the softmax, and the last k barely more than zero."""

    def fill(tensor: Tensor, generator: torch.Generator) -> None:
        tensor.uniform_(-120, -102, generator=generator)
        tensor[..., -k:].uniform_(-103, -95, generator=generator)
        tensor[..., :1] = 0

    return fill


def _zeros(k: int) -> Fill:
    def fill(tensor: Tensor, generator: torch.Generator) -> None:
        tensor.zero_()[..., :k] = -0.0

    return fill
