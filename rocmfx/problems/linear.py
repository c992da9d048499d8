"""One input times one or more weights, with the activation or gate that follows."""

from dataclasses import dataclass, replace

from torch import Tensor

from rocmfx.problems import Problem
from rocmfx.problems.corners import cut, kept
from rocmfx.problems.parts import Joined


@dataclass(frozen=True, eq=False)
class Linear(Problem):
    """`activation(scale * x @ weight.T + bias)` for each weight: one `[M, N]` result apiece.

    If `gated`, there are two weights of one shape, and one result: the first with the
    activation, times the second without it.
    """

    x: Tensor
    """`[M, K]`."""
    weights: tuple[Tensor, ...]
    """Each `[N, K]`, with its own N, in the dtype of `x`."""
    biases: tuple[Tensor | None, ...]
    """Each `[N]`."""
    activation: str = "none"
    gated: bool = False
    scale: float = 1.0
    joined: Joined | None = None

    @property
    def widths(self) -> list[int]:
        return [weight.shape[0] for weight in self.weights]

    def corner(self, parts: int, last: bool) -> "Linear":
        sizes = len(self.x), max(self.widths)
        is_tall = sizes[0] > sum(self.widths)
        rows, width = kept(sizes, parts) if is_tall else reversed(kept(sizes[::-1], parts))
        return replace(
            self,
            x=cut(self.x, [rows], last),
            weights=tuple(cut(weight, [width], last) for weight in self.weights),
            biases=tuple(cut(bias, [width], last) for bias in self.biases),
            joined=self.joined and self.joined.corner_of(rows, [width] * len(self.weights), last),
        )
