"""Random problems of the gradients of experts."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rocmfx.kernels.base import Tensors
from rocmfx.kernels.experts import reference
from rocmfx.kernels.experts.examples import CLAMPED_SWIGLU, random_experts, random_routed
from rocmfx.problems.experts import Bank, Bounds, Experts, RoutedLinear
from rocmfx.problems.experts_gradients import ExpertsGradients, RoutedLinearGradients
from rocmfx.problems.gradients import wanting


def of_experts(forward: Experts) -> ExpertsGradients:
    """With a random upstream gradient, and all wanted that can be. No bank has `quantisation`."""
    dtype = torch.float32 if forward.is_result_wide else forward.x.dtype
    upstream = forward.x.new_empty(len(forward.x), forward.down.sizes[1], dtype=dtype).normal_()
    return ExpertsGradients(forward, _trained(forward, forward.banks), (upstream,), _kept(forward))


def of_routed(forward: RoutedLinear) -> RoutedLinearGradients:
    upstream = forward.x.new_empty(forward.slots, forward.bank.sizes[1]).normal_()
    return RoutedLinearGradients(forward, _trained(forward, [forward.bank]), (upstream,))


def _trained(forward: Any, banks: list[Bank]) -> tuple[bool, ...]:
    frozen = {id(x) for bank in banks if bank.bits < 16 for x in (bank.weight, bank.scales)}
    return wanting(forward, lambda x: x.is_floating_point() and id(x) not in frozen)


def _kept(forward: Experts) -> Tensors:
    p = forward
    if p.x.is_meta:
        shape = p.ids.numel(), p.down.sizes[2]
        return tuple(p.x.new_empty(shape) for _ in range(1 + p.has_up))
    bounds = p.gating.before, p.gating.up_bounds
    return tuple(_marked(*pair).to(p.x.dtype) for pair in zip(reference.gate_and_up(p), bounds))


def _marked(x: Tensor, bounds: Bounds) -> Tensor:
    return x.masked_fill(x < bounds[0], -math.inf).masked_fill(x > bounds[1], math.inf)


def experts(device: torch.device) -> Iterator[ExpertsGradients]:
    forward = random_experts(device, 40, (2, 4), (128, 96), CLAMPED_SWIGLU, layout="kn", bias=True)
    yield of_experts(forward)


def routed_linear(device: torch.device) -> Iterator[RoutedLinearGradients]:
    yield of_routed(random_routed(device, 40, (4, 128, 256), dtype=torch.float16))
