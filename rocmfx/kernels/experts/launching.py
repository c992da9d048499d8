"""From tensors to launches: the ops behind our kernels for experts.

An op takes its banks as one list: the weight, the scales and the bias of each in turn. Another list
has the `block` and `skipped` of each.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rocmfx import _triton, targets
from rocmfx.kernels import codes, overlap
from rocmfx.kernels.constants import Constants
from rocmfx.kernels.experts import slots
from rocmfx.kernels.experts.product import Specialisation, rocmfx_routed_product
from rocmfx.kernels.experts.tiles import Tile, layout_of, tiles
from rocmfx.kernels.ops import launcher
from rocmfx.problems.experts import Bank, Gating
from rocmfx.problems.quant_8bit import WHOLE
from rocmfx.targets import Target

_constants = functools.cache(Constants)
_PLAIN = Gating()


def flat_banks(banks: Sequence[Bank]) -> list[Tensor | None]:
    return [tensor for bank in banks for tensor in (bank.weight, bank.scales, bank.bias)]


def flat_blocks(banks: Sequence[Bank]) -> list[int]:
    return [size for bank in banks for size in (*bank.block, bank.skipped)]


def _banks(flat: Sequence[Any], blocks: Sequence[int]) -> list[Bank]:
    return [
        Bank(flat[at], flat[at + 1], flat[at + 2], (blocks[at], blocks[at + 1]), blocks[at + 2])
        for at in range(0, len(flat), 3)
    ]


def gating_numbers(gating: Gating) -> list[float]:
    return [gating.slope, *gating.before, *gating.after, *gating.up_bounds, gating.up_offset]


def gating_of(activation: str, numbers: Sequence[float], interleaved: bool) -> Gating:
    slope, *bounds, up_offset = numbers
    before, after, up_bounds = zip(bounds[::2], bounds[1::2])
    return Gating(activation, slope, before, after, up_bounds, up_offset, interleaved)


class Routing(NamedTuple):
    """Which slots each expert has, and how the work is cut up."""

    routes: Tensor  # as the kernel takes it
    order: Tensor | None
    slots: int
    wraps: bool
    tile: Tile
    target: Target


def _routing(
    ids: Tensor, banks: Sequence[Bank], wraps: bool, target: Target, tile: Sequence[int]
) -> Routing:
    count, experts = ids.numel(), banks[0].sizes[0]
    sizes = Tile(*tile) if tile else tiles(count, experts, layout_of(banks), target, True)[0]
    order, routes = (None, ids) if sizes.rows == 1 else slots.sort(ids, experts, wraps, target)
    return Routing(routes, order, count, wraps, sizes, target)


def _empty_results(
    x: Tensor,
    ids: Tensor,
    shares: Tensor,
    banks: Sequence[Any],
    is_wide: bool,
    keeps: int,
    *unused: object,
) -> list[Tensor]:
    _, outer, inner = Bank(banks[-3]).sizes
    out = x.new_empty((x.shape[0], outer), dtype=torch.float32 if is_wide else None)
    return [out, *(x.new_empty(ids.numel(), inner) for _ in range(keeps))]


@launcher("experts", _empty_results)
def experts(
    x: Tensor,
    ids: Tensor,
    shares: Tensor,
    banks: Sequence[Tensor | None],
    is_wide: bool,
    keeps: int,
    blocks: Sequence[int],
    activation: str,
    numbers: Sequence[float],
    interleaved: bool,
    wraps: bool,
    shares_scale_input: bool,
    target: str,
    tile: Sequence[int],
) -> list[Tensor]:
    """Three launches, and one more to sort. Without a `tile`, one is picked for this call.

    It gives the result, and then as many tensors as it `keeps` for the backward.
    """
    out, *kept = results = _empty_results(x, ids, shares, banks, is_wide, keeps)
    if not ids.numel():
        out.zero_()
        return results
    ids, shares, gpu = ids.contiguous(), shares.contiguous(), targets.of_key(target)
    *first, down = every = _banks(banks, blocks)
    routing = _routing(ids, every, wraps, gpu, tile)
    hidden = product(
        x,
        first,
        routing,
        gathers=True,
        gating=gating_of(activation, numbers, interleaved),
        shares=shares if shares_scale_input else None,
        kept=kept,
    )
    slots.add_up(
        product(hidden, [down], routing, scatters=True),
        out,
        ids=ids,
        shares=None if shares_scale_input else shares,
        experts=down.sizes[0],
        wraps=wraps,
        target=gpu,
    )
    return results


def _empty_rows(x: Tensor, bank: Sequence[Any], ids: Tensor | None, *unused: object) -> Tensor:
    return x.new_empty(x.shape[0] if ids is None else ids.numel(), bank[0].shape[1])


@launcher("routed_linear", _empty_rows)
def routed_linear(
    x: Tensor,
    bank: Sequence[Tensor | None],
    ids: Tensor | None,
    ends: Tensor | None,
    blocks: Sequence[int],
    target: str,
    tile: Sequence[int],
) -> Tensor:
    banks, gpu = _banks(bank, blocks), targets.of_key(target)
    if not len(x) or (ids is not None and not ids.numel()):
        return _empty_rows(x, bank, ids)
    if ids is not None:
        routing = _routing(ids.contiguous(), banks, True, gpu, tile)
    else:
        assert ends is not None
        sizes = Tile(*tile) if tile else tiles(len(x), len(ends), layout_of(banks), gpu, False)[0]
        routing = Routing(ends.contiguous(), None, len(x), False, sizes, gpu)
    return product(x, banks, routing, gathers=True, scatters=True, zero_fills=True)


def product(
    x: Tensor,
    banks: Sequence[Bank],
    routing: Routing,
    *,
    gathers: bool = False,
    scatters: bool = False,
    zero_fills: bool = False,
    gating: Gating = _PLAIN,
    shares: Tensor | None = None,
    kept: Sequence[Tensor] = (),
) -> Tensor:
    """A row for each slot. `banks` is a gate and up, or one bank alone."""
    tile, target, (experts, width, depth) = routing.tile, routing.target, banks[0].sizes
    x = x if x.stride(1) == 1 else x.contiguous()
    out = x.new_empty(routing.slots, width // 2 if gating.interleaved else width)
    coded, outputs = [bank for bank in banks if bank.bits == 8], tile.outputs // len(banks)
    height, block_depth = coded[0].block if coded else (WHOLE, WHOLE)
    run = math.gcd(tile.step, block_depth)
    specialisation = Specialisation(
        experts=experts,
        groups=1 << experts.bit_length(),
        width=width,
        depth=depth,
        repeat=routing.slots // len(x),
        rows=tile.rows,
        outputs=outputs,
        step=tile.step if tile.rows == 1 else run,
        stages=tile.stages,
        wraps=routing.wraps,
        gathers=gathers,
        scatters=scatters,
        zero_fills=zero_fills,
        native_fp4=target.fp4_conversion,
        ptx=target.vendor == "nvidia",
        block_height=height,
        block_depth=block_depth,
        run=run,
        shares_scale=not any(size % outputs for size in (height, *(x.skipped for x in coded))),
        **gating._asdict(),
    )
    # At worst each expert, and the slots that have none, end on a tile with a single row.
    row_blocks = min(routing.slots, routing.slots // tile.rows + experts + 1)
    is_narrow = target.lanes == 64 and tile.rows < 64
    _triton.launch(
        rocmfx_routed_product,
        (row_blocks * -(-width // specialisation.outputs),),
        x,
        out,
        gate=_views(banks[0]),
        up=_views(banks[1]) if len(banks) > 1 else (),
        Routes=routing.routes,
        Order=routing.order,
        Shares=shares,
        slots=routing.slots,
        x_stride=x.stride(0),
        S=_constants(specialisation),
        D=codes.constants(coded[0].weight.dtype, target) if coded else None,
        KeptGate=kept[0] if kept else None,
        KeptUp=kept[1] if len(kept) > 1 else None,
        num_warps=tile.warps,
        **overlap.options(target),
        **({"matrix_instr_nonkdim": 16} if is_narrow else {}),
    )
    return out


def _views(bank: Bank) -> tuple[tuple[Any, ...], ...]:
    weight, scales, bias = (
        () if x is None else (x, *x.stride()) for x in (_raw(bank), bank.scales, bank.bias)
    )
    return weight, (*scales, bank.skipped) if bank.bits == 8 else scales, bias


def _raw(bank: Bank) -> Tensor:
    """8-bit codes as bytes, and 4-bit ones as words."""
    weight = bank.weight
    if bank.bits == 4:
        return (weight.clone() if weight.data_ptr() % 16 else weight).view(torch.int32)
    return weight.view(torch.uint8) if bank.bits == 8 else weight
