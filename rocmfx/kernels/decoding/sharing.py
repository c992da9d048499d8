"""How workgroups share a row's keys: finding those worth a visit, and joining the shares.

A *job* is the query heads of one head of K and V, in one sequence. Each of its workgroups works out
the same range of keys from the masks. Those that get a share of it store their sums and count
themselves in. The last to arrive adds all shares up in the order of their numbers, so that results
repeat bit for bit. None ever waits for another.

`S` is a `Specialisation`, and `F` a `Form`.
"""

import numpy as np

from rocmfx._triton.interpreter import ASSEMBLY
from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels.attention import steps

JOBS = 1024
"""The most whose keys are shared, and so the number of counters."""

_DRAIN = tl.constexpr("s_waitcnt vmcnt(0)")
ASSEMBLY[_DRAIN.value] = np.zeros_like


@triton.jit
def visible_range(
    terms: tl.tuple, batch: tl.tensor, n_keys: int, S: tl.constexpr, F: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The first and the last key that masks, which all heads share, do not hide.

    A key is hidden where they give minus infinity, or lie `F.gap` below their best.
    """
    zero = batch * 0
    first, last, best = zero + n_keys, zero - 1, tl.full((), float("-inf"), tl.float32)
    for start in tl.range(0, n_keys, F.scanned, num_stages=1):
        key = start + tl.arange(0, F.scanned)
        read = steps.read_terms(terms, (batch, zero, zero), key, n_keys, S)
        edits = steps.edited(tl.zeros((F.scanned,), tl.float32), read, zero, key, n_keys, S)
        is_seen = edits != float("-inf")
        if F.gap is not None:
            edits = tl.where(edits == edits, edits, float("inf"))  # NaN must reach the result
            top = tl.max(edits, 0)
            first = tl.where(top - F.gap > best, n_keys, first)
            best = tl.maximum(best, top)
            is_seen &= edits >= best - F.gap
        ends = tl.where(is_seen, key, n_keys), tl.where(is_seen, key, -1)
        low, high = tl.reduce(ends, 0, _outermost)
        first, last = tl.minimum(first, low), tl.maximum(last, high)
    return first, last


@triton.jit
def _outermost(
    low: tl.tensor, high: tl.tensor, other_low: tl.tensor, other_high: tl.tensor
) -> tuple[tl.tensor, ...]:
    return tl.minimum(low, other_low), tl.maximum(high, other_high)


@triton.jit
def _slots(job: tl.tensor, share: tl.tensor, row: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return (job * tl.num_programs(1) + share) * F.group + row


@triton.jit
def hand_in(
    scratch: tl.tuple,
    state: tl.tuple,
    count: tl.tensor,
    S: tl.constexpr,
    F: tl.constexpr,
) -> tl.tensor:
    """Store this workgroup's sums, and return whether it is the last of `count` to do so.

    The last one then sees all that the others have stored, and they are done with the caches.
    """
    Counters, Sums, Statistics = scratch[0], scratch[1], scratch[2]
    acc, peak, total = state
    job, row = tl.program_id(0), tl.arange(0, S.rows)
    slot, live = _slots(job, tl.program_id(1), row, F), row < F.group
    tl.store(Sums + slot[:, None] * S.width_v + tl.arange(0, S.width_v), acc, live[:, None])
    tl.store(Statistics + 2 * slot, peak, live)
    tl.store(Statistics + 2 * slot + 1, total, live)
    if F.drains:  # or the count could overtake the stores of the other waves
        tl.inline_asm_elementwise(_DRAIN, "=v,0,~{memory}", [job], tl.int32, False, 1)
    # One thread counts. The barriers extend its release and its acquire to the whole workgroup.
    tl.debug_barrier()
    is_last = tl.atomic_add(Counters + job, 1, sem="acq_rel", scope="gpu") == count - 1
    tl.debug_barrier()
    if is_last:
        tl.store(Counters + job, 0)
    return is_last


@triton.jit
def merged(
    scratch: tl.tuple, count: tl.tensor, S: tl.constexpr, F: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The sums of all `count` shares, in `F.merged_rows` rows."""
    Sums, Statistics = scratch[1], scratch[2]
    row = tl.minimum(tl.arange(0, F.merged_rows), F.group - 1)[:, None]
    column = tl.arange(0, S.width_v)[None, :]
    acc = tl.zeros((F.merged_rows, S.width_v), tl.float32)
    peak = tl.full((F.merged_rows, 1), steps.LOWEST, tl.float32)
    total = tl.zeros((F.merged_rows, 1), tl.float32)
    for first in tl.range(0, count, F.merged_shares, num_stages=1):
        # Several shares are loaded before any is used, and each thread adds up its own columns.
        shares = ()
        for i in tl.static_range(F.merged_shares):
            slot, present = _slots(tl.program_id(0), first + i, row, F), first + i < count
            share = (
                from_others(Sums + slot * S.width_v + column, present, 0.0),
                from_others(Statistics + 2 * slot, present, steps.LOWEST),
                from_others(Statistics + 2 * slot + 1, present, 0.0),
            )
            shares += (share,)  # type: ignore[assignment]
        highest = peak
        for i in tl.static_range(F.merged_shares):
            highest = tl.maximum(highest, shares[i][1])
        decay = steps.decay(peak, highest)
        acc, peak, total = acc * decay, highest, total * decay
        for i in tl.static_range(F.merged_shares):
            weight = steps.decay(shares[i][1], highest)
            acc, total = acc + shares[i][0] * weight, total + shares[i][2] * weight
    return acc, peak, total


@triton.jit
def from_others(pointers: tl.tensor, present: tl.tensor, otherwise: tl.constexpr) -> tl.tensor:
    """A load past the first-level cache, which does not see other workgroups' stores."""
    return tl.load(pointers, present, otherwise, cache_modifier=".cg")
