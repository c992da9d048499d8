"""Linear on a weight of 4-bit codes."""

from dataclasses import dataclass, replace

from torch import Tensor

from rocmfx.problems import Fills, Problem, values
from rocmfx.problems.corners import cut, kept

ABSMAX_GROUP = 256
"""How many double-quantised maxima share a scale of their own."""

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


@dataclass(frozen=True, eq=False)
class Linear4bit(Problem):
    """`x @ weight.T + bias`, accumulated in fp32. The one result is `[M, N]` in x's dtype."""

    x: Tensor
    """`[M, K]`."""
    weight: Mxfp4Weight | CodeBookWeight | DenseWeight
    bias: Tensor | None = None
    input_scale_mode: str | None = None
    """For W4A4, the mode in which `x` is first quantised to MXFP4. None for W4A16."""
    like_torchao: bool = False

    @property
    def sizes(self) -> tuple[int, int, int]:
        """M, N and K."""
        rows = self.weight.values if isinstance(self.weight, DenseWeight) else self.weight.codes
        return self.x.shape[0], rows.shape[0], self.x.shape[1]

    @property
    def widths(self) -> list[int]:
        """With `biases`, as the problems of several weights have them."""
        return [self.sizes[1]]

    @property
    def biases(self) -> tuple[Tensor | None]:
        return (self.bias,)

    def samples(self) -> Fills:
        weight = self.weight
        return [(weight.scales, values.scale_bytes)] if isinstance(weight, Mxfp4Weight) else []

    def corner(self, parts: int, last: bool) -> "Linear4bit":
        (m, n, _), weight = self.sizes, self.weight
        if m > n or isinstance(weight, CodeBookWeight):  # whose maxima cannot be cut by row
            return replace(self, x=cut(self.x, kept([m], parts), last))
        n, m = kept((n, m), parts)
        if isinstance(weight, Mxfp4Weight):
            weight = Mxfp4Weight(weight.codes, weight.plain_scales())
        weight = weight.map(lambda tensor: cut(tensor, [n], last))
        x, bias = cut(self.x, [m], last), cut(self.bias, [n], last)
        return replace(self, x=x, weight=weight, bias=bias)
