"""A convolution in groups, with what usually follows it."""

from dataclasses import dataclass, replace

from torch import Tensor

from rocmfx.problems import Fills, Problem, values
from rocmfx.problems.corners import cut, kept
from rocmfx.problems.gradients import Gradients

Pair = tuple[int, int]


@dataclass(frozen=True, eq=False)
class GroupedConv(Problem):
    """`activation(batch_norm(conv2d(pad(x), weight, bias)))`. A 1-D one has a height of 1."""

    x: Tensor
    """[batch, channels, height, width], with any strides."""
    weight: Tensor
    """[output channels, input channels of a group, filter height, filter width]."""
    bias: Tensor | None = None
    stride: Pair = (1, 1)
    padding: tuple[Pair, Pair] = ((0, 0), (0, 0))
    """Zeros above and below, then to the left and right."""
    dilation: Pair = (1, 1)
    mean: Tensor | None = None
    """With `variance`, the statistics of an inference BatchNorm; None where there is none."""
    variance: Tensor | None = None
    gamma: Tensor | None = None
    beta: Tensor | None = None
    epsilon: float = 0.0
    activation: str = "none"

    @property
    def group_in(self) -> int:
        return int(self.weight.shape[1])

    @property
    def groups(self) -> int:
        return int(self.x.shape[1]) // self.group_in

    @property
    def group_out(self) -> int:
        return int(self.weight.shape[0]) // self.groups

    @property
    def taps(self) -> Pair:
        return int(self.weight.shape[2]), int(self.weight.shape[3])

    @property
    def output_shape(self) -> tuple[int, ...]:
        axes = zip(self.x.shape[2:], self.padding, self.taps, self.stride, self.dilation)
        sizes = [
            (size + sum(padding) - dilation * (taps - 1) - 1) // stride + 1
            for size, padding, taps, stride, dilation in axes
        ]
        return self.x.shape[0], self.weight.shape[0], *sizes

    def why_no_gradients(self) -> str | None:
        """Why no kernel gives its gradients; None if it is a bare convolution."""
        if self.mean is not None:
            return "a folded BatchNorm has no backward"
        return None if self.activation == "none" else f"a fused {self.activation} has no backward"

    def samples(self) -> Fills:
        return [] if self.variance is None else [(self.variance, values.positive)]

    def corner(self, parts: int, last: bool) -> "GroupedConv":
        batch, groups = kept((len(self.x), self.groups), parts)
        return self.cut_to(batch, groups, last)

    def cut_to(self, batch: int, groups: int, last: bool) -> "GroupedConv":
        by_output = {
            name: cut(getattr(self, name), [groups * self.group_out], last)
            for name in ("weight", "bias", "mean", "variance", "gamma", "beta")
        }
        return replace(self, x=cut(self.x, (batch, groups * self.group_in), last), **by_output)


@dataclass(frozen=True, eq=False)
class GroupedConvGradients(Gradients[GroupedConv]):
    """Those of the input, the weight and the bias. They need only the inputs: `kept` is empty."""

    def corner(self, parts: int, last: bool) -> "GroupedConvGradients":
        """Only groups are cut, since the weight's gradient sums over the batch."""
        p = self.forward
        batch, (groups,) = len(p.x), kept((p.groups,), parts)
        upstream = cut(self.upstream[0], (batch, groups * p.group_out), last)
        return replace(self, forward=p.cut_to(batch, groups, last), upstream=(upstream,))
