"""Quantising to FP8 or INT8 by any library's rule, with what produces the input."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from rocmfx.problems import Problem
from rocmfx.problems.corners import cut, kept
from rocmfx.problems.produced import Produced

WHOLE = 0
"""As a block's size, the whole axis."""

BLOCKS = (32, 64, 128, 256)
"""The stretches of a row, besides all of it, that may share a scale."""

LEAST_PEAK = 1e-12
"""In our own rule, so that a row of zeros has a scale to be divided by."""


class Step(NamedTuple):
    """One correctly rounded operation in fp32. All keep NaN."""

    name: Literal["at_least", "at_most", "plus", "times", "over", "reciprocal", "fp16", "bf16"]
    """The last two round to that dtype."""
    number: float = 0.0


Steps = tuple[Step, ...]


class Rule(NamedTuple):
    """A quantiser's arithmetic, step for step, from the largest magnitude in a block:

        scale = to_scale(peak)
        code = to_code(value / to_divisor(peak)), or with a product for the quotient

    A code is then rounded to the nearest of its format, ties to even.
    """

    to_scale: Steps
    to_divisor: Steps
    to_code: Steps
    multiplies: bool = False


@dataclass(frozen=True, eq=False)
class Quant8bit(Produced):
    """Contiguous codes in the shape of `x`, and a scale for each of its blocks, in one row.

    Here a norm's `factor` may be any tensor that broadcasts to `x`.
    """

    dtype: torch.dtype
    """Of the value that is quantised."""
    format: torch.dtype
    rule: Rule
    block: int = WHOLE
    scale_dtype: torch.dtype = torch.float32
    centred: bool = False
    """The norm takes each row's mean away first, as LayerNorm does."""
    shift: Tensor | None = None
    """Broadcasts to `x`. It is added last, once the product is rounded to `product_dtype`."""
    product_dtype: torch.dtype = torch.float32
    splits_fusion: bool = False
    """An operand comes from elementwise work, which Inductor would do in the same kernel."""

    def corner(self, parts: int, last: bool) -> "Quant8bit":
        rank = self.x.dim()
        counts = kept(self.x.shape[: min(rank - 1, 1)], parts)
        return self.map(lambda x: cut(x, counts, last) if x.dim() == rank else x)


@dataclass(frozen=True, eq=False)
class Quantizer(Problem):
    """A part: the quantiser of a product's own input. Its fields are as in `Quant8bit`."""

    dtype: torch.dtype
    format: torch.dtype
    rule: Rule
    block: int = WHOLE
    inner_dtype: torch.dtype = torch.float32
    """With `product_dtype`, where the graph rounds inside the norm before it, if there is one."""
    product_dtype: torch.dtype = torch.float32

    def parts(self) -> set[str]:
        return {"quantiser"}


def rounding(dtype: torch.dtype) -> Steps:
    halves = {torch.float16: (Step("fp16"),), torch.bfloat16: (Step("bf16"),)}
    return halves.get(dtype, ())


def division(number: float, device: torch.device) -> Step:
    """`tensor / number`, which PyTorch makes a product with the reciprocal on a GPU."""
    return Step("over", number) if device.type == "cpu" else Step("times", 1 / number)


def our_rule(limit: float, device: torch.device) -> Rule:
    """That of `QUANTIZE_ROWS`."""
    scale = Step("at_least", LEAST_PEAK), division(limit, device)
    return Rule(scale, scale, (Step("at_least", -limit), Step("at_most", limit)))
