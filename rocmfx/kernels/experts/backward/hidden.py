"""Back through the gating: from the gradient of the hidden rows to those of the gate and of up.

The same pass recomputes the hidden rows, which the forward does not keep, and multiplies them with
their gradient, which gives that of the shares. It works in fp32 and rounds each result once.
"""

from typing import NamedTuple

from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels import overlap
from rocmfx.kernels.experts import gating


class Specialisation(NamedTuple):
    """The constants that the kernel is compiled for. From `activation` on, they are a `Gating`."""

    experts: int
    width: int  # of the hidden rows
    rows: int  # of a tile
    columns: int
    gate_half: int  # of a row of `First`, unless the two are interleaved
    activation: str
    slope: float
    before: tuple[float, float]
    after: tuple[float, float]
    up_bounds: tuple[float, float]
    up_offset: float
    interleaved: bool


@triton.jit
def _store_both(
    rows: tl.tensor, gate: tl.tensor, up: tl.tensor, start: tl.tensor, is_live: tl.tensor,
    S: tl.constexpr,
) -> None:  # fmt: skip
    """In the order of the first product's outputs. `rows` points to the start of each row."""
    gate, up = gate.to(rows.dtype.element_ty), up.to(rows.dtype.element_ty)
    if S.interleaved:
        column = 2 * start + tl.arange(0, 2 * S.columns)[None, :]
        pairs = tl.reshape(tl.join(gate, up), (S.rows, 2 * S.columns))
        tl.store(rows + column, pairs, is_live & (column < 2 * S.width))
    else:
        column = start + tl.arange(0, S.columns)[None, :]
        is_inside = is_live & (column < S.width)
        tl.store(rows + S.gate_half * S.width + column, gate, is_inside)
        tl.store(rows + (1 - S.gate_half) * S.width + column, up, is_inside)


@triton.jit(do_not_specialize=["slots"])
def rocmfx_gating_gradients(
    Upstream: tl.tensor, Gate: tl.tensor, Up: tl.tensor, Shares: tl.tensor,
    Order: tl.tensor, Ends: tl.tensor, First: tl.tensor, Hidden: tl.tensor, Sums: tl.tensor,
    slots: int, S: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """`Upstream` is the hidden rows' gradient, which `Shares` have yet to scale if they are given.

    It writes those of these that are not None: `First`, the gradient of the first product's
    results; `Hidden`; and `Sums`, each hidden row times its `Upstream`. `Gate`, `Up`, `Shares` and
    `Sums` are in the order of the slots, and the rest are sorted. Slots with no expert are skipped.
    """
    position = tl.program_id(0) * S.rows + tl.arange(0, S.rows)[:, None]
    overlap.begin(OVERLAP)
    is_live = position < tl.load(Ends + S.experts - 1)
    slot = tl.load(Order + position, position < slots, 0)
    share = 1.0 if Shares is None else tl.load(Shares + slot).to(tl.float32)
    here, there = position.to(tl.int64) * S.width, slot.to(tl.int64) * S.width
    total = tl.zeros((S.rows, S.columns), tl.float32)
    for start in range(0, S.width, S.columns):
        column = start + tl.arange(0, S.columns)[None, :]
        is_inside = is_live & (column < S.width)
        upstream = tl.load(Upstream + here + column, is_inside, 0.0).to(tl.float32)
        gate = tl.load(Gate + there + column, is_inside, 0.0).to(tl.float32)
        activated, scaled = gating.activated(gate, S), upstream * share
        if Up is None:
            hidden = activated
            if First is not None:
                tl.store(First + here + column, gating.gate_gradient(scaled, gate, S), is_inside)
        else:
            up = tl.load(Up + there + column, is_inside, 0.0).to(tl.float32)
            shifted = gating.shifted(up, S)
            hidden = activated * shifted
            if First is not None:
                of_gate = gating.gate_gradient(scaled * shifted, gate, S)
                of_up = gating.up_gradient(scaled * activated, up, S)
                _store_both(First + 2 * here, of_gate, of_up, start, is_live, S)
        if Hidden is not None:
            tl.store(Hidden + here + column, hidden, is_inside)
        total += upstream * hidden
    if Sums is not None:
        tl.store(Sums + slot, tl.sum(total, 1)[:, None], position < slots)
