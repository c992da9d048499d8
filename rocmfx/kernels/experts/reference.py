"""Experts in plain PyTorch, one after another."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from rocmfx import accuracy
from rocmfx.kernels import codes
from rocmfx.kernels.activations import REFERENCES
from rocmfx.kernels.base import Tensors
from rocmfx.kernels.mxfp4_quant import reference as mxfp4
from rocmfx.problems.experts import Bank, Experts, Gating, RoutedLinear
from rocmfx.problems.linear_4bit import OUR_SCALE_MODE
from rocmfx.problems.linear_8bit import Weight8bit

Slots = tuple[Tensor, ...]
"""The token and the choice of each."""


def experts(problem: Experts) -> Tensors:
    p, (_, width, _) = problem, problem.down.sizes
    wide, down = torch.promote_types(p.x.dtype, torch.float32), _layers(p.down)
    results = p.x.new_zeros((*p.ids.shape, width), dtype=wide)
    for expert, slots, sums in _first_products(p.apart()):
        y = down(expert, _gated(p.gating, *sums))
        results[slots] = (y if p.shares_scale_input else y * p.shares[slots][:, None]).to(wide)
    return (results.sum(1).to(wide if p.is_result_wide else p.x.dtype),)


def gate_and_up(problem: Experts) -> Tensors:
    """Each slot's gate and, if there is one, its up, before the gating and in at least fp32."""
    p = problem.apart().map(accuracy.widened)
    results = p.x.new_zeros(1 + p.has_up, *p.ids.shape, p.down.sizes[2])
    for _, slots, sums in _first_products(p):
        for result, each in zip(results, sums):
            result[slots] = each
    return results.flatten(1, 2).unbind()


def routed_linear(problem: RoutedLinear) -> Tensors:
    ids, (count, width, _) = problem.slot_ids(), problem.bank.sizes
    results, layers = problem.x.new_zeros(*ids.shape, width), _layers(problem.bank)
    for expert, slots in _by_expert(ids, count, wraps=True):
        results[slots] = layers(expert, problem.x[slots[0]])
    return (results.flatten(0, 1),)


def decoded(bank: Bank, dtype: torch.dtype) -> Tensor:
    """The weights that the bank stands for. It may also be that of one expert."""
    weight, scales, block = bank.weight, bank.scales, bank.block
    if bank.quantisation == "fp8":
        return codes.dequantize(codes.quantized(weight), dtype)
    if bank.quantisation == "mxfp4":
        return mxfp4.dequantize(*mxfp4.quantize(weight, OUR_SCALE_MODE), dtype)
    if scales is None:
        return weight
    if bank.bits == 4:
        return mxfp4.dequantize(weight, scales, dtype)
    if bank.skipped:
        scales = scales.repeat_interleave(block[0], -2).narrow(-2, bank.skipped, weight.shape[-2])
        block = 1, block[1]
    return codes.dequantize(Weight8bit(weight, scales, block), dtype)


def _by_expert(ids: Tensor, count: int, wraps: bool) -> Iterator[tuple[int, Slots]]:
    """Those that have slots, or else the first, so that results always depend on the operands."""
    ids = torch.where(ids < 0, ids + count, ids) if wraps else ids
    for expert in [x for x in ids.unique().tolist() if 0 <= x < count] or [0]:
        yield expert, torch.where(ids == expert)


def _first_products(p: Experts) -> Iterator[tuple[int, Slots, list[Tensor]]]:
    """Each expert with its slots, and their gate and up. The problem has those `apart`."""
    banks = list(map(_layers, p.banks[:-1]))
    for expert, slots in _by_expert(p.live_ids(), p.down.sizes[0], p.wraps):
        x = p.x[slots[0]]
        x = (x * p.shares[slots][:, None]).to(x.dtype) if p.shares_scale_input else x
        sums = [layers(expert, x) for layers in banks]
        yield expert, slots, [sums[0][:, ::2], sums[0][:, 1::2]] if p.gating.interleaved else sums


def _layers(bank: Bank) -> Callable[[int, Tensor], Tensor]:
    """Takes rows through one expert's layer."""
    weights = bank.weight.unbind()  # the gradient of each `weight[e]` would be as large as all

    def through(expert: int, x: Tensor) -> Tensor:
        scales = None if bank.scales is None else bank.scales[expert]
        y = F.linear(x, decoded(replace(bank, weight=weights[expert], scales=scales), x.dtype))
        return y if bank.bias is None else (y + bank.bias[expert]).to(y.dtype)

    return through


def _gated(gating: Gating, gate: Tensor, up: Tensor | None = None) -> Tensor:
    gate = gate.clamp(*gating.before)
    if gating.slope == 1:
        gate = REFERENCES[gating.activation](gate)
    else:
        gate = gate * torch.sigmoid(gating.slope * gate)
    gate = gate.clamp(*gating.after)
    return gate if up is None else gate * (up.clamp(*gating.up_bounds) + gating.up_offset)
