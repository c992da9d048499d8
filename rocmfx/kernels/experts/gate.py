"""What the gate on AMD machine code needs to know of experts."""

import random
from collections.abc import Hashable, Iterator
from itertools import product
from typing import get_args

from rocmfx.kernels.experts.examples import (
    CHECKPOINT,
    CLAMPED_SWIGLU,
    SWIGLU,
    Coding,
    random_experts,
    random_routed,
)
from rocmfx.kernels.experts.tiles import Layout, Tile
from rocmfx.kernels.gate_rules import META, GateRules, any_size
from rocmfx.kernels.linear_8bit.examples import E4M3, INT8, ROWS
from rocmfx.problems import Problem
from rocmfx.problems.experts import Experts, RoutedLinear
from rocmfx.targets import Target

_LAYOUTS: tuple[Layout, ...] = get_args(Layout)
TOKENS = 1, 64, 512, 4096  # with 4 of 32 experts, one for each height of tile
WIDTH = 2880  # which no tile divides
_KINDS: list[tuple[Layout, Coding]] = [
    *((layout, CHECKPOINT) for layout in _LAYOUTS),
    ("nk_8bit", (E4M3, ROWS)),
    ("kn_8bit", (INT8, ROWS)),
]


def _sweep_experts() -> Iterator[tuple[Hashable, Experts]]:
    for (layout, coding), gating, tokens in product(_KINDS, (SWIGLU, CLAMPED_SWIGLU), TOKENS):
        sizes = tokens, (4, 32), (WIDTH, WIDTH)
        problem = random_experts(META, *sizes, gating, layout=layout, bias=True, coding=coding)
        yield (layout, coding, gating), problem


def _sweep_routed() -> Iterator[tuple[Hashable, RoutedLinear]]:
    for (layout, coding), tokens in product(_KINDS, TOKENS):
        problem = random_routed(META, tokens, (32, WIDTH, WIDTH), 4, layout, coding=coding)
        yield (layout, coding), problem


def why_narrow(function: str, problem: Problem, tile: Tile, target: Target) -> str | None:
    return "it reads only the slots' ids" if function == "rocmfx_sort_slots" else None


def _random_experts(rng: random.Random) -> Experts:
    experts, widths = any_size(rng, 512), (any_size(rng, 8192, 32), any_size(rng, 8192, 32))
    choice = any_size(rng, min(experts, 8)), experts
    return random_experts(META, any_size(rng, 8192), choice, widths, layout=rng.choice(_LAYOUTS))


def _random_routed(rng: random.Random) -> RoutedLinear:
    sizes = any_size(rng, 512), any_size(rng, 8192), any_size(rng, 8192, 32)
    k = rng.choice([None, 1])
    return random_routed(META, any_size(rng, 8192), sizes, k, rng.choice(_LAYOUTS))


EXPERTS = GateRules(sweep=_sweep_experts, why_narrow=why_narrow, random_problem=_random_experts)
ROUTED = GateRules(sweep=_sweep_routed, why_narrow=why_narrow, random_problem=_random_routed)
