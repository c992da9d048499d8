"""What the gate on AMD machine code needs to know of the gradients of experts."""

import random
from collections.abc import Hashable, Iterator
from itertools import product

import torch
from torch import Tensor

from rocmfx.kernels.experts import gate
from rocmfx.kernels.experts.backward.examples import of_experts, of_routed
from rocmfx.kernels.experts.examples import CLAMPED_SWIGLU, SWIGLU, random_experts, random_routed
from rocmfx.kernels.experts.tiles import Layout
from rocmfx.kernels.gate_rules import META, GateRules, any_size, meta_tensor
from rocmfx.problems.experts import Bank, Experts, RoutedLinear
from rocmfx.problems.experts_gradients import ExpertsGradients, RoutedLinearGradients

_LAYOUTS: tuple[Layout, ...] = "nk", "kn"


def _sweep_experts() -> Iterator[tuple[Hashable, ExpertsGradients]]:
    for (layout, gating), tokens in product(zip(_LAYOUTS, (SWIGLU, CLAMPED_SWIGLU)), gate.TOKENS):
        sizes = tokens, (4, 32), (gate.WIDTH, gate.WIDTH)
        yield layout, of_experts(random_experts(META, *sizes, gating, layout=layout, bias=True))


def _sweep_routed() -> Iterator[tuple[Hashable, RoutedLinearGradients]]:
    for layout, tokens in product(_LAYOUTS, gate.TOKENS):
        sizes = 32, gate.WIDTH, gate.WIDTH
        yield layout, of_routed(random_routed(META, 4 * tokens, sizes, None, layout))


def _any_operands(rng: random.Random) -> tuple[Tensor, Bank]:
    weight = meta_tensor(any_size(rng, 512), any_size(rng, 8192), any_size(rng, 8192))
    return meta_tensor(any_size(rng, 8192), weight.shape[2]), Bank(weight)


def _random_experts(rng: random.Random) -> ExpertsGradients:
    x, bank = _any_operands(rng)
    shares = meta_tensor(len(x), any_size(rng, 8))
    ids, down = meta_tensor(*shares.shape, dtype=torch.int64), Bank(bank.weight.mT)
    forward, kept = (
        Experts(x, ids, shares, bank, None, down, SWIGLU),
        meta_tensor(ids.numel(), bank.sizes[1]),
    )
    return ExpertsGradients(forward, (True, False, True, True, True), (x,), (kept,))


def _random_routed(rng: random.Random) -> RoutedLinearGradients:
    x, bank = _any_operands(rng)
    forward = RoutedLinear(x, bank, ends=meta_tensor(bank.sizes[0], dtype=torch.int32))
    return RoutedLinearGradients(
        forward, (True, True, False), (meta_tensor(len(x), bank.sizes[1]),)
    )


EXPERTS = GateRules(_sweep_experts, why_narrow=gate.why_narrow, random_problem=_random_experts)
ROUTED = GateRules(_sweep_routed, why_narrow=gate.why_narrow, random_problem=_random_routed)
