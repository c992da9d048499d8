"""The ops behind the gradients of experts.

Each step is an op of its own, so that its inputs are freed before the next one allocates, and steps
whose results nobody wants are left out. `order` and `ends` are as `slots.sort` gives them. An op
that gets no `tile` picks one for that call.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from rocmfx import _triton, targets
from rocmfx.kernels import overlap
from rocmfx.kernels.constants import Constants
from rocmfx.kernels.experts import launching, slots
from rocmfx.kernels.experts.backward import banks, hidden
from rocmfx.kernels.experts.backward.rows import rocmfx_sort_rows
from rocmfx.kernels.experts.backward.tiles import WeightTile, product_tile, weight_tiles
from rocmfx.kernels.experts.tiles import Tile
from rocmfx.kernels.ops import launcher
from rocmfx.problems.experts import Bank

_constants = functools.cache(Constants)
_GATING_TILE = 2, 512  # slots and columns
_ROWS_TILE = 8, 512
_BIAS_TILE = 64, 64


def _empty_order(ids: Tensor, experts: int, *unused: object) -> list[Tensor]:
    return [ids.new_empty(n, dtype=torch.int32) for n in (ids.numel(), experts + 1)]


@launcher("sort_slots", _empty_order)
def sort(ids: Tensor, experts: int, wraps: bool, target: str) -> list[Tensor]:
    return list(slots.sort(ids.contiguous(), experts, wraps, targets.of_key(target)))


def _empty_rows(tokens: Tensor, order: Tensor, *unused: object) -> Tensor:
    return tokens.new_empty(order.shape[0], tokens.shape[1])


@launcher("sort_rows", _empty_rows)
def sort_rows(
    tokens: Tensor,
    order: Tensor,
    ends: Tensor,
    shares: Tensor | None,
    target: str,
    after: Sequence[Tensor],
) -> Tensor:
    """It reads nothing of `after`, which only keeps Inductor from running it any sooner."""
    out, gpu = _empty_rows(tokens, order), targets.of_key(target)
    (count, width), (rows, columns), (tokens, stride) = out.shape, _ROWS_TILE, _matrix(tokens)
    _triton.launch(
        rocmfx_sort_rows,
        (-(-count // rows), -(-width // columns)),
        out,
        tokens,
        None if shares is None else shares.contiguous(),
        order,
        ends,
        stride,
        EXPERTS=len(ends) - 1,
        K=count // max(len(tokens), 1),
        WIDTH=width,
        ROWS=rows,
        COLUMNS=columns,
        num_warps=4,
        **overlap.options(gpu),
    )
    return out


def _empty_product(x: Tensor, weight: Tensor, order: Tensor, *unused: object) -> Tensor:
    return x.new_empty(order.shape[0], weight.shape[1])


@launcher("sorted_product", _empty_product)
def product(
    x: Tensor,
    weight: Tensor,
    order: Tensor,
    ends: Tensor,
    gathers: bool,
    target: str,
    tile: Sequence[int],
) -> Tensor:
    """Tokens to sorted rows if it `gathers`, and else sorted rows to the order of the slots.

    The rows of slots that have no expert are not written.
    """
    if not len(order):
        return _empty_product(x, weight, order)
    gpu = targets.of_key(target)
    sizes = Tile(*tile) if tile else product_tile(len(order), len(weight), gpu)
    routing = launching.Routing(ends, order, len(order), False, sizes, gpu)
    return launching.product(x, [Bank(weight)], routing, gathers=gathers, scatters=not gathers)


def _empty_totals(rows: Tensor, ids: Tensor, is_wide: bool, *unused: object) -> Tensor:
    return rows.new_empty(ids.shape[0], rows.shape[1], dtype=torch.float32 if is_wide else None)


@launcher("add_slots", _empty_totals)
def add_up(
    rows: Tensor,
    ids: Tensor,
    is_wide: bool,
    shares: Tensor | None,
    experts: int,
    wraps: bool,
    target: str,
) -> Tensor:
    out = _empty_totals(rows, ids, is_wide)
    slots.add_up(
        rows,
        out,
        ids=ids.contiguous(),
        shares=None if shares is None else shares.contiguous(),
        experts=experts,
        wraps=wraps,
        target=targets.of_key(target),
    )
    return out


def _empty_gating(
    upstream: Tensor, kept: Sequence[Tensor], wanted: Sequence[bool], *unused: object
) -> list[Tensor]:
    count, width = upstream.shape
    kinds = ((count, len(kept) * width), None), ((count, width), None), ((count,), torch.float32)
    return [upstream.new_empty(x, dtype=dtype) for (x, dtype), w in zip(kinds, wanted) if w]


@launcher("gating_gradients", _empty_gating)
def gating_gradients(
    upstream: Tensor,
    kept: Sequence[Tensor],
    wanted: Sequence[bool],
    shares: Tensor | None,
    order: Tensor,
    ends: Tensor,
    activation: str,
    numbers: Sequence[float],
    interleaved: bool,
    gate_half: int,
    target: str,
) -> list[Tensor]:
    """Those that are `wanted` of the kernel's `First`, `Hidden` and `Sums`."""
    results, gpu = _empty_gating(upstream, kept, wanted), targets.of_key(target)
    (count, width), (rows, columns), each = upstream.shape, _GATING_TILE, iter(results)
    gating = launching.gating_of(activation, numbers, interleaved)
    specialisation = hidden.Specialisation(len(ends) - 1, width, rows, columns, gate_half, *gating)
    _triton.launch(
        hidden.rocmfx_gating_gradients,
        (-(-count // rows),),
        upstream.contiguous(),
        kept[0].contiguous(),
        kept[1].contiguous() if len(kept) > 1 else None,
        None if shares is None else shares.contiguous(),
        order,
        ends,
        *(next(each) if is_wanted else None for is_wanted in wanted),
        count,
        S=_constants(specialisation),
        num_warps=rows * columns // (8 * gpu.lanes),
        **overlap.options(gpu),
    )
    return results


def _empty_weights(
    left: Tensor, right: Tensor, ends: Tensor, experts: int, *unused: object
) -> Tensor:
    return left.new_empty(experts, left.shape[1], right.shape[1])


@launcher("weight_gradient", _empty_weights)
def weight_gradient(
    left: Tensor, right: Tensor, ends: Tensor, experts: int, target: str, tile: Sequence[int]
) -> Tensor:
    out, gpu = _empty_weights(left, right, ends, experts), targets.of_key(target)
    sizes = WeightTile(*tile) if tile else weight_tiles(gpu)[0]
    _, height, width = out.shape
    down, across = -(-height // sizes.rows), -(-width // sizes.columns)
    # Spans must leave enough workgroups to fill the GPU.
    span = min(sizes.span, max(experts * down * across // (4 * gpu.compute_units), 1))
    specialisation = banks.Specialisation(
        height, width, sizes.rows, sizes.columns, sizes.step, span
    )
    _triton.launch(
        banks.rocmfx_weight_gradient,
        (experts * down * -(-across // span),),
        out,
        _matrix(left),
        _matrix(right),
        ends.contiguous(),
        len(left),
        S=_constants(specialisation),
        num_warps=sizes.warps,
        num_stages=sizes.stages,
        **overlap.options(gpu),
    )
    return out


def _empty_biases(
    rows: Tensor, ends: Tensor, experts: int, dtype: torch.dtype, *unused: object
) -> Tensor:
    return rows.new_empty(experts, rows.shape[1], dtype=dtype)


@launcher("bias_gradient", _empty_biases)
def bias_gradient(
    rows: Tensor, ends: Tensor, experts: int, dtype: torch.dtype, target: str
) -> Tensor:
    out, gpu = _empty_biases(rows, ends, experts, dtype), targets.of_key(target)
    (count, width), (step, columns) = rows.shape, _BIAS_TILE
    _triton.launch(
        banks.rocmfx_bias_gradient,
        (experts * -(-width // columns),),
        out,
        _matrix(rows),
        ends.contiguous(),
        count,
        WIDTH=width,
        STEP=step,
        COLUMNS=columns,
        num_warps=4,
        **overlap.options(gpu),
    )
    return out


def _matrix(x: Tensor) -> tuple[Tensor, int]:
    """Its rows are contiguous, and near enough for the offsets in a tile to fit 32 bits."""
    x = x if x.stride(1) == 1 and x.stride(0) <= banks.WIDEST_ROW else x.contiguous()
    return x, x.stride(0)
