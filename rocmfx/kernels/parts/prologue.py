"""The branch and the norm before a product, which each workgroup computes for its own tiles of x.

A kernel takes `arguments` as `Before` and `S`. After it has waited for the kernel before it, it
calls `statistics` once, and `prepared` on each tile. One workgroup of each block of rows calls
`keep_total`. Throughout, `m` is a column of row numbers, `is_row` says which of them exist, and `k`
holds positions along K. Tiles have zeros outside the matrix.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels import overlap
from rocmfx.problems.parts import Joined, Norm

RMS, LAYER = tl.constexpr(1), tl.constexpr(2)


class Steps(NamedTuple):
    precede: bool
    """There is a branch or a norm. Triton 3.6 cannot ask this of `Before`, which holds None."""
    branch_norm: int
    """With `norm`, 0 for none, else `RMS` or `LAYER`."""
    branch_eps: float
    branch_offset: float
    norm: int
    eps: float
    offset: float
    defers: bool
    """The kernel sums the squares as it goes, and multiplies its sums by `reciprocal_root`."""


def arguments(joined: Joined, multiplies_in: torch.dtype | None) -> dict[str, Any]:
    """`multiplies_in` is the dtype of the tiles that the product takes, if it can defer.

    Deferring spares each workgroup a pass over x before it starts. The tiles are then not yet
    scaled, so they need the range of fp32.
    """
    branch, norm = joined.branch, joined.norm
    inner = branch.norm if branch else None
    is_plain = norm is not None and not norm.centred and norm.bias is None
    defers = is_plain and multiplies_in in (torch.float32, torch.bfloat16)
    pointers = branch.residual if branch else None, *_vectors(inner), *_vectors(norm)
    steps = Steps(bool(branch or norm), *_constants(inner), *_constants(norm), defers)
    return {"Before": pointers if steps.precede else None, "S": steps}


def _vectors(norm: Norm | None) -> tuple[Tensor | None, Tensor | None]:
    return (norm.weight, norm.bias) if norm else (None, None)


def _constants(norm: Norm | None) -> tuple[int, float, float]:
    if norm is None:
        return 0, 0.0, 0.0
    return (LAYER if norm.centred else RMS).value, norm.eps, norm.weight_offset


@triton.jit
def prefetch(Before: tl.tuple, depth: int, OVERLAP: tl.constexpr) -> None:
    """Ask for the norms' weights and biases, which have long since left the cache."""
    for index in tl.static_range(1, 5):
        if Before[index] is not None:
            overlap.prefetch_rows(Before[index], 0, tl.program_id(0) == 0, depth, OVERLAP)


@triton.jit
def reciprocal_root(squares: tl.tensor, depth: int, EPS: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(squares / depth + EPS)


@triton.jit
def squared(y: tl.tensor, BM: tl.constexpr) -> tl.tensor:
    """One row leaves its squares with their lanes. More rows have no registers for that."""
    if BM == 1:
        return y * y
    else:
        return tl.sum(y * y, -1, keep_dims=True)


@triton.jit
def row_totals(squares: tl.tensor) -> tl.tensor:
    """The sums of what `squared` gave, as `[1, rows]`."""
    totals = tl.sum(squares, -1)
    if len(squares.shape) == 3:
        return tl.sum(totals, 0)[None, :]
    else:
        return totals[None, :]


@triton.jit
def _affine(
    y: tl.tensor, Weight: tl.tensor, Bias: tl.tensor, k: tl.tensor, depth: int, OFFSET: tl.constexpr
) -> tl.tensor:
    if Weight is not None:
        y *= tl.load(Weight + k, k < depth, 0.0).to(tl.float32) + OFFSET
    if Bias is not None:
        y += tl.load(Bias + k, k < depth, 0.0).to(tl.float32)
    return y


@triton.jit
def summed(
    x: tl.tensor, Before: tl.tuple, found: tl.tuple, m: tl.tensor, is_row: tl.tensor,
    k: tl.tensor, depth: int, S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of x, as it was loaded, after the branch. `found` is what `statistics` gave."""
    y = x.to(tl.float32)
    if Before[0] is not None:
        inside = is_row & (k < depth)
        if S.branch_norm:
            y = _affine((y - found[0]) * found[1], Before[1], Before[2], k, depth, S.branch_offset)
        y += tl.load(Before[0] + m * depth + k, inside, 0.0).to(tl.float32)
        y = tl.where(inside, y.to(x.dtype).to(tl.float32), 0.0)
    return y


@triton.jit
def normalised(
    y: tl.tensor, Before: tl.tuple, found: tl.tuple, k: tl.tensor, depth: int, S: tl.constexpr
) -> tl.tensor:
    """What `summed` gave, after the norm."""
    if S.defers:
        y = _affine(y, Before[3], None, k, depth, S.offset)
    elif S.norm:
        y = _affine((y - found[2]) * found[3], Before[3], Before[4], k, depth, S.offset)
        y = tl.where(k < depth, y, 0.0)
    return y


@triton.jit
def prepared(
    x: tl.tensor, squares: tl.tensor, Before: tl.tuple, found: tl.tuple, m: tl.tensor,
    is_row: tl.tensor, k: tl.tensor, depth: int, S: tl.constexpr, BM: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A tile of x as the product takes it, and the `squares` so far of a norm that is deferred."""
    y = summed(x, Before, found, m, is_row, k, depth, S)
    if S.defers:
        squares += squared(y, BM)
    return normalised(y, Before, found, k, depth, S).to(tl.float32 if BM == 1 else x.dtype), squares


@triton.jit
def _row_sums(
    Rows: tl.tensor, Before: tl.tuple, found: tl.tuple, m: tl.tensor, is_row: tl.tensor,
    columns: tl.tensor, depth: int, mean: tl.tensor, S: tl.constexpr, SQUARES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Of x, after the branch if `found` is given; or of its squared distances from `mean`."""
    total = ((m + columns) * 0).to(tl.float32)
    for start in range(0, depth, columns.shape[1]):
        k = start + columns
        x = tl.load(Rows + k, is_row & (k < depth), 0.0)
        y = x.to(tl.float32)
        if found is not None:
            y = summed(x, Before, found, m, is_row, k, depth, S)
        if SQUARES:
            y = tl.where(k < depth, y - mean, 0.0)
            y *= y
        total += y
    return tl.sum(total, 1, keep_dims=True)


@triton.jit
def statistics(
    Rows: tl.tensor, Before: tl.tuple, m: tl.tensor, is_row: tl.tensor, columns: tl.tensor,
    depth: int, S: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Each row's mean and reciprocal root for the branch's norm, then for the other one.

    `Rows` point to the start of each row of x, and `columns` is `[1, step]`, counting from 0.
    """
    zero = (m * 0).to(tl.float32)
    inner_mean, inner_scale, mean, scale = zero, zero, zero, zero
    if S.branch_norm == LAYER:
        inner_mean = _row_sums(Rows, None, None, m, is_row, columns, depth, zero, S, False) / depth
    if S.branch_norm:
        squares = _row_sums(Rows, None, None, m, is_row, columns, depth, inner_mean, S, True)
        inner_scale = reciprocal_root(squares, depth, S.branch_eps)
    inner = inner_mean, inner_scale
    if S.norm == LAYER:
        mean = _row_sums(Rows, Before, inner, m, is_row, columns, depth, zero, S, False) / depth
    if S.norm != 0 and not S.defers:
        squares = _row_sums(Rows, Before, inner, m, is_row, columns, depth, mean, S, True)
        scale = reciprocal_root(squares, depth, S.eps)
    return inner_mean, inner_scale, mean, scale


@triton.jit
def keep_total(
    Total: tl.tensor, Rows: tl.tensor, Before: tl.tuple, found: tl.tuple, m: tl.tensor,
    is_row: tl.tensor, columns: tl.tensor, depth: int, S: tl.constexpr,
) -> None:  # fmt: skip
    """Write the branch's sum, which later layers add to."""
    for start in range(0, depth, columns.shape[1]):
        k = start + columns
        inside = is_row & (k < depth)
        y = summed(tl.load(Rows + k, inside, 0.0), Before, found, m, is_row, k, depth, S)
        tl.store(Total + m * depth + k, y, inside)
