"""What the backward has to know of each query's row of scores, worked out once.

The notes are fp32 [B, H, 4, Sq], with Sq rounded up so that no tile's load needs a mask. A row that
is past the end, or hidden throughout, has notes that make all its weights zero.
"""

import torch
from torch import Tensor

from rocmfx import _torch, _triton
from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels.attention import steps
from rocmfx.kernels.attention.specialisation import Specialisation, constants, padded
from rocmfx.kernels.attention.views import alignment, geometry, is_wide, view
from rocmfx.kernels.ops import launcher

MEAN = tl.constexpr(0)
"""The weighted mean of the gradients of the row's weights, which is `upstream` dot the result."""
SHIFT = tl.constexpr(1)
"""The log-sum-exp, in base 2."""
PEAK, LOG_TOTAL = tl.constexpr(2), tl.constexpr(3)
"""Its two parts. Only the second is in base 2."""
KINDS = tl.constexpr(4)

_PADDED = 128  # the most queries in a tile
_ELEMENTS = 4096  # of the result, for one workgroup


@triton.jit
def _note(
    Notes: tl.tensor,
    out: tl.tuple,
    upstream: tl.tuple,
    log_sums: tl.tuple,
    heads: int,
    n_queries: int,
    length: int,
    S: tl.constexpr,
) -> None:
    job, blocks = tl.program_id(0), length // S.rows
    batch, head, block = job // heads // blocks, job % heads, job // heads % blocks
    row = block * S.rows + tl.arange(0, S.rows)
    query, column = tl.minimum(row, n_queries - 1), tl.arange(0, S.width_v)[None, :]
    pointers = steps.address(steps.aligned(out, S), batch, head, query[:, None], column, S)
    results = tl.load(pointers, column < S.size_v, 0.0).to(tl.float32)
    pointers = steps.address(steps.aligned(upstream, S), batch, head, query[:, None], column, S)
    mean = tl.sum(results * tl.load(pointers, column < S.size_v, 0.0).to(tl.float32), 1)
    pointers = steps.address(log_sums, batch, head, query, batch * 0, S)
    peak, log_total = tl.load(pointers), tl.load(pointers + log_sums[4]) * steps.LOG2_E
    # The sum is infinite where a sink has taken all the weight.
    is_empty = (row >= n_queries) | (tl.abs(log_total) == float("inf"))
    peak, log_total = tl.where(is_empty, 0.0, peak), tl.where(is_empty, float("inf"), log_total)
    Notes += (batch * heads + head).to(tl.int64) * KINDS * length + row
    tl.store(Notes + MEAN * length, tl.where(is_empty, 0.0, mean))
    tl.store(Notes + SHIFT * length, peak * steps.LOG2_E + log_total)
    tl.store(Notes + PEAK * length, peak)
    tl.store(Notes + LOG_TOTAL * length, log_total)


def _allocate(out: Tensor, upstream: Tensor, log_sums: Tensor) -> Tensor:
    batch, heads, n_queries, _ = out.shape
    length = (n_queries + _PADDED - 1) // _PADDED * _PADDED
    return out.new_empty((batch, heads, KINDS.value, length), dtype=torch.float32)


@launcher("attention_notes", _allocate)
def take(out: Tensor, upstream: Tensor, log_sums: Tensor) -> Tensor:
    notes = _allocate(out, upstream, log_sums)
    (batch, heads, n_queries, size), length = out.shape, notes.shape[3]
    rows, geometries = min(_ELEMENTS // padded(size), _PADDED), (geometry(out), geometry(upstream))
    specialisation = Specialisation(
        rows=rows,
        wide=any(map(is_wide, geometries)),
        size_v=size,
        width_v=padded(size),
        align=alignment(geometries),
    )
    _triton.launch(
        _note,
        (batch * heads * length // rows,),
        notes,
        out=view(out),
        upstream=view(upstream),
        log_sums=view(log_sums),
        heads=heads,
        n_queries=n_queries,
        length=length,
        S=constants(specialisation),
    )
    return notes


def gradient_of_sinks(sinks: Tensor, notes: Tensor, n_queries: int) -> Tensor:
    """A sink is a key whose value is zero."""
    mean, peak, log_total = (
        notes[:, :, kind.value].narrow(2, 0, n_queries).unsqueeze(3)
        for kind in (MEAN, PEAK, LOG_TOTAL)
    )
    weights = torch.exp2((sinks - peak) * steps.LOG2_E.value - log_total)
    by_row = torch.where(log_total.isinf(), 0, -weights * mean)
    return summed_like(by_row, sinks)


def summed_like(gradient: Tensor, tensor: Tensor) -> Tensor:
    """The gradient of a tensor that was broadcast."""
    axes = [axis for axis, size in enumerate(tensor.shape) if _torch.surely(size == 1)]
    return (gradient.sum(axes, keepdim=True) if axes else gradient).to(tensor.dtype)
