"""Linear on FP8 or INT8 weights, with an input in 16 bits or in 8."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rocmfx.problems import Fills, Problem, values
from rocmfx.problems.corners import cut, kept
from rocmfx.problems.parts import Joined
from rocmfx.problems.quant_8bit import WHOLE, Quantizer

FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)
FORMATS = (*FP8, torch.int8)

# Quantising by our own rule as one node, which passes can find. It gives codes in `dtype`, of which
# the largest in each row is `limit`, and fp32 scales `[..., 1]`.
_LIBRARY = torch.library.Library("rocmfx", "FRAGMENT")
_LIBRARY.define("quantize_rows(Tensor x, ScalarType dtype, float limit) -> (Tensor, Tensor)")
QUANTIZE_ROWS = torch.ops.rocmfx.quantize_rows.default


@dataclass(frozen=True, eq=False)
class Weight8bit(Problem):
    """Matrices whose element `[n, k]` is `codes[n, k] * scales[n // block[0], k // block[1]]`."""

    codes: Tensor
    """`[..., N, K]`, in one of `FORMATS`."""
    scales: Tensor
    """Floats, with an axis for each of the codes'. A last block may be cut short."""
    block: tuple[int, int]
    """`(1, WHOLE)` is a scale for each row, and `(WHOLE, WHOLE)` one for the matrix."""

    def transposed(self) -> "Weight8bit":
        return Weight8bit(self.codes.mT, self.scales.mT, self.block[::-1])

    def corner_rows(self, count: int, last: bool) -> "Weight8bit":
        """The first or last `count` rows of one matrix, or a few more to keep blocks whole."""
        size, rows = self.block[0], len(self.codes)
        if size == WHOLE:
            return replace(self, codes=cut(self.codes, [count], last))
        first = max(rows - count, 0) // size if last else 0
        end = rows if last else count
        scales = self.scales[first : -(-end // size)]
        return replace(self, codes=self.codes[first * size : end], scales=scales)


@dataclass(frozen=True, eq=False)
class Linear8bit(Problem):
    """`activation(x @ weight.T + bias)` for each weight, summed in fp32: one `[M, N]` apiece.

    If `gated`, there are two weights of one shape, and one result: the first with the
    activation, times the second without it.
    """

    x: Tensor | Weight8bit
    """`[M, K]`, in 16 bits or as codes. Their blocks are one row high, or as high as the matrix."""
    weights: tuple[Tensor, ...] | tuple[Weight8bit, ...]
    """Each `[N, K]`, with its own N. They have one format and one size of block.

    A 16-bit one stands for what `QUANTIZE_ROWS` makes of it in e4m3fn.
    """
    biases: tuple[Tensor | None, ...]
    """Each `[N]`."""
    dtype: torch.dtype
    """Of the results."""
    activation: str = "none"
    gated: bool = False
    quantizes_x: bool = False
    """A 16-bit `x` stands for its quantisation too."""
    joined: Joined | None = None
    """An `x` in 8 bits can have only residuals."""
    quantizer: Quantizer | None = None
    """The kernel itself quantises a 16-bit `x` by this, after the norm.

    With `quantizes_x`, it has that rule, which a kernel may give in either e4m3 format.
    """

    @property
    def widths(self) -> list[int]:
        return [stored(weight).shape[0] for weight in self.weights]

    @property
    def rows(self) -> int:
        return stored(self.x).shape[0]

    @property
    def depth(self) -> int:
        return stored(self.x).shape[1]

    def samples(self) -> Fills:
        coded = (x for x in (self.x, *self.weights) if isinstance(x, Weight8bit))
        return [(each.scales, values.small_scales) for each in coded]

    def corner(self, parts: int, last: bool) -> "Linear8bit":
        def corner_of(matrix: Tensor | Weight8bit, count: int) -> Tensor | Weight8bit:
            if isinstance(matrix, Tensor):
                return cut(matrix, [count], last)
            return matrix.corner_rows(count, last)

        sizes = self.rows, max(self.widths)
        is_tall = sizes[0] > sum(self.widths)
        rows, width = kept(sizes, parts) if is_tall else reversed(kept(sizes[::-1], parts))
        weights = tuple(corner_of(weight, width) for weight in self.weights)
        widths = [len(stored(weight)) for weight in weights]  # whole blocks can make one wider
        biases = tuple(cut(bias, [n], last) for bias, n in zip(self.biases, widths))
        x = corner_of(self.x, rows)
        joined = self.joined and self.joined.corner_of(len(stored(x)), widths, last)
        return replace(self, x=x, weights=weights, biases=biases, joined=joined)  # type: ignore[arg-type]


def stored(matrix: Tensor | Weight8bit) -> Tensor:
    """The tensor that has the matrix's shape."""
    return matrix if isinstance(matrix, Tensor) else matrix.codes
