"""What the gate on AMD machine code needs to know of the gradients of experts."""

import random
from collections.abc import Hashable, Iterator
from itertools import product

from rocmfx.kernels.experts import gate
from rocmfx.kernels.experts.backward.examples import of_experts, of_routed
from rocmfx.kernels.experts.examples import CLAMPED_SWIGLU, SWIGLU, random_experts, random_routed
from rocmfx.kernels.experts.tiles import Layout
from rocmfx.kernels.gate_rules import META, GateRules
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


def _random_experts(rng: random.Random) -> ExpertsGradients:
    return of_experts(gate.any_experts(rng))


def _random_routed(rng: random.Random) -> RoutedLinearGradients:
    return of_routed(gate.any_routed(rng))


EXPERTS = GateRules(_sweep_experts, why_narrow=gate.why_narrow, random_problem=_random_experts)
ROUTED = GateRules(_sweep_routed, why_narrow=gate.why_narrow, random_problem=_random_routed)
