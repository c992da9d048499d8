"""Computing a `Produced` value, in plain PyTorch and in a quantiser's registers.

Kernels pass their constants as `S`, whose fields have the problem's names.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels import activations
from rocmfx.kernels.activations import activate
from rocmfx.problems.produced import Produced

TRITON_DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}

LONGEST_ROW = 16384
"""The most elements of one row that a workgroup keeps in registers."""

_ELEMENTS_A_LANE = (32, 16)
"""Enough loads in flight to hide memory's latency, and few enough registers to fill the SIMDs."""

_WIDEST = 4096
_MOST_LANES = 1024


class QuantTile(NamedTuple):
    rows: int
    columns: int
    warps: int


@functools.cache
def tiles(k: int, whole_rows: bool, lanes: int) -> list[QuantTile]:
    """One rule serves every target, by the width of its waves."""
    padded = 1 << (max(k, 32) - 1).bit_length()
    columns = padded if whole_rows else min(padded, _WIDEST, max(k & -k, 256))
    found = []
    for elements in _ELEMENTS_A_LANE:
        warps = min(max(columns // (elements * lanes), 4), _MOST_LANES // lanes)
        found.append(QuantTile(max(warps * lanes * elements // columns, 1), columns, warps))
    return list(dict.fromkeys(found))


def why_too_long(problem: Produced) -> str | None:
    if problem.eps is not None and problem.x.shape[-1] > LONGEST_ROW:
        return f"the norm spans {problem.x.shape[-1]} elements, and at most {LONGEST_ROW} fuse"
    return None


def total_of(problem: Produced) -> Tensor:
    total = problem.x.float()
    if problem.residual is not None:
        total = total + problem.residual.float()
    return total.to(problem.total_dtype)


def value_of(problem: Produced, total: Tensor) -> Tensor:
    """In fp32, before its last rounding."""
    value = activations.REFERENCES[problem.activation](total.float())
    if problem.eps is not None:
        value = value * torch.rsqrt(value.square().mean(-1, keepdim=True) + problem.eps)
    value = value.to(problem.inner_dtype).float()
    if problem.factor is not None:
        value = value * (problem.factor.float() + problem.factor_offset)
    return value


def kept(problem: Produced, total: Tensor, value: Tensor) -> list[Tensor]:
    """The results that follow the codes and scales."""
    wanted = (total, problem.keep_total), (value, problem.keep_value)
    return [x.to(dtype).contiguous() for x, dtype in wanted if dtype]


def allocate_kept(problem: Produced) -> tuple[Tensor | None, Tensor | None]:
    x, dtypes = problem.x, (problem.keep_total, problem.keep_value)
    total, value = (x.new_empty(x.shape, dtype=dtype) if dtype else None for dtype in dtypes)
    return total, value


def layouts(
    x: Tensor, others: Sequence[Tensor | None]
) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
    """The `sizes` that `load` takes, and the `strides` of `x` and of each that broadcasts to it."""
    operands = [x if each is None else each.expand_as(x) for each in (x, *others)]
    sizes, strides = _merged_rows(x.shape, *(each.stride() for each in operands))
    return sizes[:-1], [(each.stride(-1), *leading) for each, leading in zip(operands, strides)]


@functools.lru_cache(1024)
def _merged_rows(
    shape: tuple[int, ...], *strides: tuple[int, ...]
) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
    """The leading dimensions, innermost first, with those merged that all operands allow.

    Gives their sizes, and for each operand their strides. There is at least one.
    """
    sizes: list[int] = []
    steps: list[list[int]] = []
    for size, *step in reversed(list(zip(shape[:-1], *strides))):
        if sizes and step == [inner * sizes[-1] for inner in steps[-1]]:
            sizes[-1] *= size
        elif size > 1:
            sizes.append(size)
            steps.append(step)
    return tuple(sizes or [1]), list(zip(*steps or [[0] * len(strides)]))


@triton.jit
def load(
    source: tl.tensor,
    strides: tl.tuple,
    sizes: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    """`strides` are those of the columns, then of each of `sizes`, innermost first."""
    offsets = columns[None, :].to(tl.int64) * strides[0]
    for axis in tl.static_range(len(sizes)):
        offsets = offsets + (rows % sizes[axis] * strides[axis + 1])[:, None]
        rows = rows // sizes[axis]
    offsets = offsets + (rows * strides[len(sizes) + 1])[:, None]
    return tl.load(source + offsets, inside, 0.0).to(tl.float32)


@triton.jit
def rounded(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return x.to(DTYPE).to(tl.float32)


@triton.jit
def transform(total: tl.tensor, eps: float, K: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Apply the activation or the norm. For a norm the tile holds whole rows, with zeros past K."""
    ACTIVATION: tl.constexpr = S.activation
    inner = activate(total, ACTIVATION)
    if S.norm:
        inner = inner * tl.rsqrt(tl.sum(inner * inner, 1) / K + eps)[:, None]
    return rounded(inner, S.inner_dtype)


@triton.jit
def weighted(inner: tl.tensor, factor: tl.tensor, S: tl.constexpr) -> tl.tensor:
    if S.factor_offset != 0:  # adding zero would lose the sign of -0
        factor += S.factor_offset
    return inner * factor
