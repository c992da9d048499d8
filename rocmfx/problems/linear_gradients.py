"""The gradients of Linear layers whose weights are frozen, as under LoRA and QLoRA."""

from dataclasses import dataclass, replace
from typing import Any, TypeVar

from torch import Tensor

from rocmfx.problems.corners import cut, kept
from rocmfx.problems.gradients import Gradients
from rocmfx.problems.linear import Linear
from rocmfx.problems.linear_4bit import Linear4bit
from rocmfx.problems.linear_8bit import Linear8bit

BEING_TRAINED = "its weight is being trained: the vendor's products are best for that"
ROUNDS_ITS_INPUT = "it needs gradients, and none pass through a quantised input"

L = TypeVar("L", Linear, Linear4bit, Linear8bit)


@dataclass(frozen=True, eq=False)
class FrozenGradients(Gradients[L]):
    """Kernels give those of `x` and of the biases, for a product with no activation or gate."""

    def corner(self, parts: int, last: bool) -> Any:
        x = self.forward.x
        if any(self.needs.biases) or not isinstance(x, Tensor):  # a bias's sums over all rows
            return self
        rows = kept(x.shape[:1], parts)
        return replace(
            self,
            forward=replace(self.forward, x=cut(x, rows, last)),
            upstream=tuple(cut(each, rows, last) for each in self.upstream),
        )


class LinearGradients(FrozenGradients[Linear]):
    """Nothing is kept."""


class Linear4bitGradients(FrozenGradients[Linear4bit]):
    """`kept` holds the codes and scales of a `DenseWeight`, and is empty for the others."""


class Linear8bitGradients(FrozenGradients[Linear8bit]):
    """`kept` holds the codes and scales of each 16-bit weight in turn, and nothing for codes."""
