"""A product's input, quantised in its prologue by the rule that the graph's own quantiser has.

Each workgroup repeats that for its tiles of x, so it suits only a few rows. A row's scale takes one
more pass over x before the loop. A block's scale comes from the tile itself. For the same value,
codes and scales are those of `triton.quant_8bit`.
"""

import functools
import json
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels.constants import Constants
from rocmfx.kernels.parts import prologue
from rocmfx.kernels.producing import TRITON_DTYPES, rounded
from rocmfx.kernels.quant_8bit import encoding, rules
from rocmfx.problems.linear_8bit import Weight8bit
from rocmfx.problems.parts import Norm
from rocmfx.problems.quant_8bit import Quant8bit, Quantizer
from rocmfx.targets import Target

MOST_ROWS = 16
LONGEST_BLOCK = 128
"""A slice of a tile is exactly one block, and tiles are no deeper than this for each slice."""

_DTYPES = "dtype", "format", "inner_dtype", "product_dtype"


def by_itself(quantizer: Quantizer, x: Tensor, norm: Norm | None) -> Quant8bit:
    """The norm and the quantiser, as the problem of a kernel of their own."""
    more: dict[str, Any] = {"total_dtype": quantizer.dtype}
    if norm:
        more |= {"eps": norm.eps, "centred": norm.centred, "factor_offset": norm.weight_offset}
        more |= {"factor": norm.weight, "shift": norm.bias}
    return Quant8bit(x, **vars(quantizer), **more)


def as_input(codes: Tensor, scales: Tensor, block: int) -> Weight8bit:
    """What that kernel gives, as a product's input."""
    rows, depth = codes.shape
    return Weight8bit(codes, scales.view(rows, depth // (block or depth)), (1, block))


def as_text(quantizer: Quantizer | None) -> str:
    """As an op's argument."""
    return json.dumps(vars(quantizer), default=str) if quantizer else ""


@functools.cache
def from_text(text: str) -> Quantizer | None:
    if not text:
        return None
    given = json.loads(text)
    dtypes = {name: getattr(torch, given[name].removeprefix("torch.")) for name in _DTYPES}
    return Quantizer(rule=rules.from_lists(given["rule"]), block=given["block"], **dtypes)


class _Steps(NamedTuple):
    dtype: "tl.dtype"
    inner_dtype: "tl.dtype"
    product_dtype: "tl.dtype"
    to_scale: str
    """With the next two, the rule's steps as text."""
    to_divisor: str
    to_code: str
    multiplies: bool


_constants = functools.cache(Constants)


def arguments(quantizer: Quantizer | None, target: Target) -> dict[str, Any]:
    """`Q` and `E`, and the options of a launch that takes them."""
    if quantizer is None:
        return {"Q": None, "E": None}
    rule, dtypes = quantizer.rule, (quantizer.dtype, quantizer.inner_dtype, quantizer.product_dtype)
    to_code, encoder = encoding.plan(quantizer.format, rule.to_code, target)
    chains = map(rules.as_text, (rule.to_scale, rule.to_divisor, to_code))
    steps = _Steps._make((*map(TRITON_DTYPES.get, dtypes), *chains, rule.multiplies))
    # A fused multiply-add would skip one of the rule's roundings.
    return {"Q": _constants(steps), "E": _constants(encoder), "enable_fp_fusion": False}


@triton.jit
def values(
    x: tl.tensor, Before: tl.tuple, found: tl.tuple, m: tl.tensor, is_row: tl.tensor,
    k: tl.tensor, depth: int, P: tl.constexpr, Q: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of x after the branch and the norm, in fp32.

    Unlike `prologue.normalised`, it rounds wherever the graph does: a last bit can change a code.
    """
    if not P.precede:
        y = x.to(tl.float32)
    else:
        y = prologue.summed(x, Before, found, m, is_row, k, depth, P)
        if P.norm != 0:
            if P.norm == prologue.LAYER:
                y -= found[2]
            y = rounded(y * found[3], Q.inner_dtype)
            if Before[3] is not None:
                y *= tl.load(Before[3] + k, k < depth, 0.0).to(tl.float32) + P.offset
            if Before[4] is not None:
                y = rounded(y, Q.product_dtype)
                y += tl.load(Before[4] + k, k < depth, 0.0).to(tl.float32)
            y = rounded(y, Q.dtype)
    return y


@triton.jit
def _sizes(y: tl.tensor) -> tl.tensor:
    """Magnitudes as integers, which keep their order and have NaN as the largest."""
    return y.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def row_peaks(
    Rows: tl.tensor, Before: tl.tuple, found: tl.tuple, m: tl.tensor, is_row: tl.tensor,
    columns: tl.tensor, depth: int, P: tl.constexpr, Q: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The largest magnitude in each row of `values`, as a column."""
    largest = (m + columns) * 0
    for start in range(0, depth, columns.shape[1]):
        k = start + columns
        x = tl.load(Rows + k, is_row & (k < depth), 0.0)
        y = values(x, Before, found, m, is_row, k, depth, P, Q)
        largest = tl.maximum(largest, tl.where(k < depth, _sizes(y), 0))
    return tl.max(largest, 1, keep_dims=True).to(tl.float32, bitcast=True)


@triton.jit
def block_peaks(y: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """For a tile whose last axis is one block. One past the end of K gets a harmless peak."""
    peaks = tl.max(_sizes(y), len(y.shape) - 1, keep_dims=True).to(tl.float32, bitcast=True)
    return tl.where(exists, peaks, 1.0)


@triton.jit
def scales(peaks: tl.tensor, Q: tl.constexpr) -> tl.tensor:
    """With the rows along the last axis, as the product's sums have them."""
    found = rules.after(peaks, Q.to_scale)
    return tl.trans(found) if len(peaks.shape) == 2 else tl.permute(found, (0, 2, 1))


@triton.jit
def divisors(peaks: tl.tensor, Q: tl.constexpr) -> tl.tuple:
    """What `encoded` needs of the peaks."""
    found = rules.after(peaks, Q.to_divisor)
    if Q.multiplies:
        return (found,)
    else:
        return rules.prepared(found)


@triton.jit
def encoded(y: tl.tensor, by: tl.tuple, Q: tl.constexpr, E: tl.constexpr) -> tl.tensor:
    """The codes of `values`, as bytes. `by` is what `divisors` gave."""
    scaled = y * by[0] if Q.multiplies else rules.divided(y, by)
    return encoding.encoded(rules.after(scaled, Q.to_code), E)
