"""The adapters and the residuals, which a workgroup adds to its own tile of fp32 sums.

An adapter's first product is needed by every workgroup, so those of all the weights share one
small launch before the kernel's own. `m` and `n` are row and output numbers that broadcast to the
tile, and `is_row` and `is_output` say which exist.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from rocmfx import _triton
from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels import overlap
from rocmfx.kernels.parts import prologue, rules
from rocmfx.problems.parts import Joined
from rocmfx.targets import Target

_DEEPEST_STEP = 4096
_ELEMENTS_A_LANE = 16
_HIGHEST_RANK = tl.constexpr(rules.HIGHEST_RANK)


def arguments(x: Tensor, joined: Joined, count: int, target: Target) -> dict[str, Any]:
    """Project `x` by the adapters, and give `Lowered`, `Ups` and `RANKS` for `count` weights.

    With them comes `Residuals`. The rows of `x` are contiguous.
    """
    adapters = joined.adapters or (None,) * count
    ranks = tuple(len(each.down) if each else 0 for each in adapters)
    lowered: list[Tensor | None] = [None] * count
    if any(ranks):  # in slices, as the launch cache takes `split` for work that it cannot repeat
        whole, starts = _lowered(x, joined, target), itertools.accumulate(ranks, initial=0)
        lowered = [whole[start:] if rank else None for start, rank in zip(starts, ranks)]
    return {
        "Lowered": tuple(lowered),
        "Ups": tuple(each.up if each else None for each in adapters),
        "RANKS": ranks,
        "Residuals": joined.residuals or None,
    }


def _lowered(x: Tensor, joined: Joined, target: Target) -> Tensor:
    """`scale * down @ x.T` for each adapter in turn, in fp32."""
    adapters, (rows, depth) = [each for each in joined.adapters if each], x.shape
    *firsts, total = itertools.accumulate((len(each.down) for each in adapters), initial=0)
    out = x.new_empty(total, rows, dtype=torch.float32)
    step = min(triton.next_power_of_2(depth), _DEEPEST_STEP)
    _triton.launch(
        rocmfx_adapters,
        (total, rows),
        x,
        Downs=tuple(each.down for each in adapters),
        Out=out,
        depth=depth,
        x_stride=x.stride(0),
        **prologue.arguments(joined, torch.float32),
        FIRSTS=tuple(firsts),
        SCALES=tuple(each.scale for each in adapters),
        STEP=step,
        num_warps=max(step // (_ELEMENTS_A_LANE * target.lanes), 1),
        **overlap.options(target),
    )
    return out


@triton.jit
def rocmfx_adapters(
    X: tl.tensor, Downs: tl.tuple, Out: tl.tensor, depth: int, x_stride: int, Before: tl.tuple,
    S: tl.constexpr, FIRSTS: tl.constexpr, SCALES: tl.constexpr, STEP: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A workgroup multiplies one row of x by one row of a `down`."""
    place, row = tl.program_id(0), tl.program_id(1)
    Down, first, scale = Downs[0], 0, tl.full((), SCALES[0], tl.float32)
    for index in tl.static_range(1, len(Downs)):
        is_later = place >= FIRSTS[index]
        Down = tl.where(is_later, Downs[index], Down)
        first = tl.where(is_later, FIRSTS[index], first)
        scale = tl.where(is_later, SCALES[index], scale)
    Down += (place - first) * depth  # for AMD, Triton 3.6 cannot choose among offset pointers
    m, columns = row + tl.zeros((1, 1), tl.int32), tl.arange(0, STEP)[None, :]
    Rows, is_row = X + m * x_stride, m >= 0
    total = tl.zeros((1, STEP), tl.float32)
    squares = total
    overlap.prefetch_rows(Down, 0, 1, depth, OVERLAP)
    if S.precede:
        prologue.prefetch(Before, depth, OVERLAP)
    overlap.begin(OVERLAP)
    if S.precede:
        found = prologue.statistics(Rows, Before, m, is_row, columns, depth, S)
    for start in range(0, depth, STEP):
        k = start + columns
        x = tl.load(Rows + k, k < depth, 0.0)
        if S.precede:
            x, squares = prologue.prepared(x, squares, Before, found, m, is_row, k, depth, S, 1)
        total += x.to(tl.float32) * tl.load(Down + k, k < depth, 0.0).to(tl.float32)
    if S.defers:
        scale *= prologue.reciprocal_root(tl.sum(squares), depth, S.eps)
    tl.store(Out + place * tl.num_programs(1) + row, tl.sum(total) * scale)


@triton.jit
def prefetch(
    Up: tl.tensor, first: tl.tensor, count: tl.tensor, RANK: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    """Ask for what `adapted` will read for `count` outputs, if the weight has an adapter."""
    if Up is not None:
        overlap.prefetch_rows(Up + first * RANK, 0, 1, count * RANK, OVERLAP)


@triton.jit
def adapted(
    y: tl.tensor, Lowered: tl.tensor, Up: tl.tensor, m: tl.tensor, is_row: tl.tensor,
    n: tl.tensor, is_output: tl.tensor, rows: int, RANK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Add one weight's adapter, if it has one."""
    if Up is not None:
        for r in tl.range(0, RANK, loop_unroll_factor=8):
            up = tl.load(Up + n * RANK + r, is_output, 0.0).to(tl.float32)
            y += up * tl.load(Lowered + r * rows + m, is_row, 0.0)
    return y


@triton.jit
def adapted_tile(
    y: tl.tensor, Lowered: tl.tensor, Up: tl.tensor, m: tl.tensor, is_row: tl.tensor,
    n: tl.tensor, is_output: tl.tensor, rows: int, RANK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`adapted`, for a Triton kernel's `[outputs, rows]`.

    With one row, every lane holds all the sums and would load all of `Up`. So lanes share the rank.
    """
    if Up is not None and y.shape[1] == 1:
        r = tl.arange(0, _HIGHEST_RANK)[None, :]
        up = tl.load(Up + n * RANK + r, is_output & (r < RANK), 0.0).to(tl.float32)
        lowered = tl.load(Lowered + r * rows + m, is_row & (r < RANK), 0.0)
        return y + tl.sum(up * lowered, 1, keep_dims=True)
    else:
        return adapted(y, Lowered, Up, m, is_row, n, is_output, rows, RANK)


@triton.jit
def added(y: tl.tensor, Residuals: tl.tuple, places: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """`places` are offsets in a contiguous `[M, N]`."""
    if Residuals is not None:
        for index in tl.static_range(len(Residuals)):
            y += tl.load(Residuals[index] + places, inside, 0.0).to(tl.float32)
    return y
