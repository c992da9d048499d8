"""Experts in plain PyTorch, one after another."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from rocmfx.kernels import codes
from rocmfx.kernels.activations import REFERENCES
from rocmfx.kernels.base import Tensors
from rocmfx.kernels.mxfp4_quant import reference as mxfp4
from rocmfx.problems.experts import Bank, Experts, Gating, RoutedLinear
from rocmfx.problems.linear_4bit import OUR_SCALE_MODE
from rocmfx.problems.linear_8bit import Weight8bit


def experts(problem: Experts) -> Tensors:
    p, (count, width, _) = problem, problem.down.sizes
    wide = torch.promote_types(p.x.dtype, torch.float32)
    results = p.x.new_zeros((*p.ids.shape, width), dtype=wide)
    for expert, slots in _by_expert(p.live_ids(), count, p.wraps):
        x, shares = p.x[slots[0]], p.shares[slots][:, None]
        x = (x * shares).to(x.dtype) if p.shares_scale_input else x
        up = _through(p.up, expert, x) if p.up else None
        y = _through(p.down, expert, _gated(_through(p.gate, expert, x), up, p.gating))
        results[slots] = (y if p.shares_scale_input else y * shares).to(wide)
    return (results.sum(1).to(wide if p.is_result_wide else p.x.dtype),)


def routed_linear(problem: RoutedLinear) -> Tensors:
    ids, (count, width, _) = problem.slot_ids(), problem.bank.sizes
    results = problem.x.new_zeros(*ids.shape, width)
    for expert, slots in _by_expert(ids, count, wraps=True):
        results[slots] = _through(problem.bank, expert, problem.x[slots[0]])
    return (results.flatten(0, 1),)


def _by_expert(ids: Tensor, count: int, wraps: bool) -> Iterator[tuple[int, tuple[Tensor, ...]]]:
    ids = torch.where(ids < 0, ids + count, ids) if wraps else ids
    for expert in ids.unique().tolist():
        if 0 <= expert < count:
            yield expert, torch.where(ids == expert)


def _weight(bank: Bank, expert: int, dtype: torch.dtype) -> Tensor:
    weight = bank.weight[expert]
    if bank.quantisation == "fp8":
        return codes.dequantize(codes.quantized(weight), dtype)
    if bank.quantisation == "mxfp4":
        return mxfp4.dequantize(*mxfp4.quantize(weight, OUR_SCALE_MODE), dtype)
    if bank.scales is None:
        return weight
    scales, block = bank.scales[expert], bank.block
    if bank.bits == 4:
        return mxfp4.dequantize(weight, scales, dtype)
    if bank.skipped:
        scales = scales.repeat_interleave(block[0], 0).narrow(0, bank.skipped, len(weight))
        block = 1, block[1]
    return codes.dequantize(Weight8bit(weight, scales, block), dtype)


def _through(bank: Bank, expert: int, x: Tensor) -> Tensor:
    y = F.linear(x, _weight(bank, expert, x.dtype))
    return y if bank.bias is None else (y + bank.bias[expert]).to(y.dtype)


def _gated(gate: Tensor, up: Tensor | None, gating: Gating) -> Tensor:
    if gating.interleaved:
        gate, up = gate[:, ::2], gate[:, 1::2]
    gate = gate.clamp(*gating.before)
    if gating.slope == 1:
        gate = REFERENCES[gating.activation](gate)
    else:
        gate = gate * torch.sigmoid(gating.slope * gate)
    gate = gate.clamp(*gating.after)
    return gate if up is None else gate * (up.clamp(*gating.up_bounds) + gating.up_offset)
