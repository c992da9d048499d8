"""Linear on weights of 4-bit codes."""

from dataclasses import dataclass, replace

from torch import Tensor

from rocmfx.problems import Fills, Problem, values
from rocmfx.problems.corners import cut, kept
from rocmfx.problems.parts import Joined

ABSMAX_GROUP = 256
"""How many double-quantised maxima share a scale of their own."""

MOST_MERGED_ROWS = 16
"""Up to this many rows, W4A16 products share a launch with their siblings and their activation."""

OUR_SCALE_MODE = "even"
"""The mode in which the `quantize` option quantises weights and inputs."""


@dataclass(frozen=True, eq=False)
class Mxfp4Weight(Problem):
    codes: Tensor
    """uint8 `[N, K / 2]`, contiguous."""
    scales: Tensor
    """uint8 `[N, K / 32]`, contiguous; or flat, if swizzled."""
    swizzled: bool = False
    """The scales are in NVIDIA's padded tiles of 128 x 4, as torchao stores them."""

    def plain_scales(self) -> Tensor:
        if not self.swizzled:
            return self.scales
        rows, columns = self.codes.shape[0], self.codes.shape[1] // 16
        down, across = (rows + 127) // 128, (columns + 3) // 4
        tiles = self.scales.view(down, across, 32, 4, 4).permute(0, 3, 2, 1, 4)
        return tiles.reshape(down * 128, across * 4)[:rows, :columns]


@dataclass(frozen=True, eq=False)
class CodeBookWeight(Problem):
    """bitsandbytes' formats: `weight.flatten()[i] = code_book[code_i] * absmax[i // block]`."""

    codes: Tensor
    """uint8 `[N, K / 2]`, contiguous. Unlike MXFP4, the even element is a byte's high half."""
    code_book: tuple[float, ...]
    block: int
    """A multiple of 32 that divides K."""
    absmax: Tensor
    """Flat: fp32, or bytes that stand for `absmax_book[byte] * absmax_scales[b // 256] + offset`"""
    absmax_book: Tensor | None = None
    absmax_scales: Tensor | None = None
    absmax_offset: Tensor | None = None


@dataclass(frozen=True, eq=False)
class DenseWeight(Problem):
    """A 16-bit weight `[N, K]` that stands for its MXFP4 quantisation in `OUR_SCALE_MODE`."""

    values: Tensor


Weight4bit = Mxfp4Weight | CodeBookWeight | DenseWeight


@dataclass(frozen=True, eq=False)
class Linear4bit(Problem):
    """`activation(x @ weight.T + bias)` for each weight, summed in fp32: one `[M, N]` apiece.

    The results are in x's dtype. If `gated`, there are two weights of one shape, and one result:
    the first with the activation, times the second without it.
    """

    x: Tensor
    """`[M, K]`."""
    weights: tuple[Weight4bit, ...]
    """Each with its own N. They have one `format_of`."""
    biases: tuple[Tensor | None, ...]
    """Each `[N]`."""
    input_scale_mode: str | None = None
    """For W4A4, the mode in which `x` is first quantised to MXFP4. None for W4A16."""
    like_torchao: bool = False
    activation: str = "none"
    gated: bool = False
    joined: Joined | None = None

    @property
    def widths(self) -> list[int]:
        return [
            (x.values if isinstance(x, DenseWeight) else x.codes).shape[0] for x in self.weights
        ]

    @property
    def sizes(self) -> tuple[int, int, int]:
        """M, the N of all the weights together, and K."""
        return self.x.shape[0], sum(self.widths[1:], self.widths[0]), self.x.shape[1]

    @property
    def is_plain(self) -> bool:
        """Whether it is one product and its bias, and no more."""
        return len(self.weights) == 1 and self.activation == "none" and not self.parts()

    def samples(self) -> Fills:
        return [(x.scales, values.scale_bytes) for x in self.weights if isinstance(x, Mxfp4Weight)]

    def corner(self, parts: int, last: bool) -> "Linear4bit":
        (m, total, _), n, weights = self.sizes, max(self.widths), self.weights
        if m > total or isinstance(weights[0], CodeBookWeight):  # whose maxima cannot be cut by row
            (m,) = kept([m], parts)
        else:
            n, m = kept((n, m), parts)
            weights = tuple(_corner_rows(weight, n, last) for weight in weights)
        return replace(
            self,
            x=cut(self.x, [m], last),
            weights=weights,
            biases=tuple(cut(bias, [n], last) for bias in self.biases),
            joined=self.joined and self.joined.corner_of(m, [n] * len(weights), last),
        )


def format_of(weight: Weight4bit) -> object:
    """Equal for weights that one kernel can decode alike."""
    return vars(weight.map(lambda tensor: tensor.dtype))


def _corner_rows(weight: Weight4bit, count: int, last: bool) -> Weight4bit:
    if isinstance(weight, Mxfp4Weight):
        weight = Mxfp4Weight(weight.codes, weight.plain_scales())
    return weight.map(lambda tensor: cut(tensor, [count], last))
