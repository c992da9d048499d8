"""Joining the shares of workgroups that split one row's keys between them.

A share is the unnormalised fp32 result, padded to a power of two, then its maximum score, its
sum of weights, and two unused numbers that keep the next share aligned. No share holds the row's
sink, which is added here so that it counts once.
"""

from typing import Any

import torch
from torch import Tensor

from rocmfx import _triton
from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels import overlap
from rocmfx.kernels.attention import steps
from rocmfx.kernels.attention.views import View

MOST_SHARES = 64
_COLUMNS = 32


def allocate_shares(out: Tensor, count: int, width: int) -> Tensor:
    return out.new_empty((*out.shape[:3], count * (width + 4)), dtype=torch.float32)


@triton.jit
def _merge(
    Shares: tl.tensor,
    out: tl.tuple,
    log_sums: tl.tuple,
    sinks: tl.tuple,
    heads: int,
    n_queries: int,
    count: int,
    COUNT: tl.constexpr,
    COLUMNS: tl.constexpr,
    S: tl.constexpr,
) -> None:
    overlap.begin(S.overlaps)
    row = tl.program_id(0)
    share = tl.arange(0, COUNT)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    shares, present = Shares + (row.to(tl.int64) * count + share) * (S.width_v + 4), share < count
    peak = tl.load(shares + S.width_v, present, steps.LOWEST)
    total = tl.load(shares + S.width_v + 1, present, 0.0)
    acc = tl.load(shares[:, None] + column, present[:, None] & (column < S.size_v), 0.0)
    highest = tl.max(peak, 0)
    weight = steps.decay(peak, highest)
    acc, total = tl.sum(acc * weight[:, None], 0), tl.sum(total * weight, 0)
    flat = row // n_queries
    batch, head, query = flat // heads, flat % heads, row % n_queries
    pointers = steps.address(out, batch, head, query, column, S)
    if len(sinks) > 0:
        total = steps.with_sink(total, highest, sinks, (batch, head, query), S)
    if len(log_sums) > 0:
        steps.keep(log_sums, highest, total, (batch, head, query), tl.program_id(1) == 0, S)
    result = steps.normalised(acc, total, S.zero_empty_rows)
    tl.store(pointers, result.to(out[0].dtype.element_ty), column < S.size_v)


def merge(
    shares: Tensor, out: Tensor, count: int, constants: Any, sinks: View = (), log_sums: View = ()
) -> None:
    """Fill `out` from `count` shares a row. `constants` are those of a `Specialisation`."""
    batch, heads, n_queries, size = out.shape
    _triton.launch(
        _merge,
        (batch * heads * n_queries, -(-size // _COLUMNS)),
        shares,
        out=(out, *out.stride()),
        log_sums=log_sums,
        sinks=sinks,
        heads=heads,
        n_queries=n_queries,
        count=count,
        COUNT=8 if count <= 8 else 32 if count <= 32 else MOST_SHARES,
        COLUMNS=_COLUMNS,
        S=constants,
        num_warps=1,
        **({"launch_pdl": True} if constants.overlaps.value else {}),
    )
