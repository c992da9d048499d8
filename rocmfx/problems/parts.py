"""Parts: small steps next to a problem, which its kernel may do so that they cost no launch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from rocmfx.problems import Problem
from rocmfx.problems.corners import cut


@dataclass(frozen=True, eq=False)
class Norm(Problem):
    """`x * rsqrt(mean(x ** 2) + eps) * (weight + weight_offset) + bias`, along the last axis.

    It is computed in fp32, and rounded once at the most, to the dtype of `x`.
    """

    eps: float
    weight: Tensor | None = None
    """With `bias`, `[K]` in any float dtype."""
    bias: Tensor | None = None
    centred: bool = False
    """A LayerNorm: `x` first loses its mean."""
    weight_offset: float = 0.0


@dataclass(frozen=True, eq=False)
class Branch(Problem):
    """`residual + norm(x)`, rounded to the dtype of `x`: where a branch rejoins the stream."""

    residual: Tensor
    """In the shape and dtype of `x`."""
    norm: Norm | None = None


@dataclass(frozen=True, eq=False)
class Adapter(Problem):
    """`scale * x @ down.T @ up.T`, as an unmerged LoRA adds to a product."""

    down: Tensor
    """`[R, K]`, in any float dtype."""
    up: Tensor
    """`[N, R]`."""
    scale: float


@dataclass(frozen=True, eq=False)
class Joined(Problem):
    """What surrounds a product of `[M, K]` and some weights `[N, K]`, in the order of its fields.

        x = branch(x), which is also the last result
        x = norm(x)
        y = product(x) + bias + adapter(x), for each weight
        y = the activation or the gate
        y = y + each of residuals

    A product that quantises its input does so after the norm. Adapters read it before that.
    """

    branch: Branch | None = None
    norm: Norm | None = None
    adapters: tuple[Adapter | None, ...] = ()
    """None at all, or an entry for each weight."""
    residuals: tuple[Tensor, ...] = ()
    """Each `[M, N]` in the result's dtype, where the product has one result."""

    def parts(self) -> set[str]:
        return {name for name, part in vars(self).items() if part}

    def norm_bytes(self) -> int:
        """What the norms' weights and biases hold for each element of K."""
        norms = filter(None, (self.norm, self.branch and self.branch.norm))
        return sum(x.itemsize for norm in norms for x in norm.tensors())

    def corner_of(self, rows: int, widths: Sequence[int], last: bool) -> "Joined":
        """For that many of the product's rows, and of each weight's outputs."""
        branch, pairs = self.branch, zip(self.adapters, widths)
        return replace(
            self,
            branch=branch and replace(branch, residual=cut(branch.residual, [rows], last)),
            adapters=tuple(x and replace(x, up=cut(x.up, [width], last)) for x, width in pairs),
            residuals=tuple(cut(x, [rows, widths[0]], last) for x in self.residuals),
        )
