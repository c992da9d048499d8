"""What the gate on AMD machine code needs to know of Linear."""

import random
from collections.abc import Hashable, Iterator
from itertools import chain, product
from typing import Any

from rocmfx.kernels.gate_rules import META, WIDE, GateRules, any_size, without_splits
from rocmfx.kernels.linear.examples import random_linear, with_parts
from rocmfx.kernels.linear.tiles import GemmTile
from rocmfx.problems.linear import Linear
from rocmfx.targets import Target

_MOST_JOINED_ROWS = 16
_PARTS: list[dict[str, Any]] = [{"norm": "rms"}, {"norm": "layer", "branch": "offset"}]


def _sweep() -> Iterator[tuple[Hashable, Linear]]:
    depths = 8192, 1024, 512, 256, 128, 64, 32
    # Tiles go by outputs for each compute unit, so the second set of widths is for smaller cards.
    totals = (1024, 12288, 32768), (512, 3072)
    grids = (product((1, 0), depths, (1, 16, 32, 64, 300), each) for each in totals)
    for gated, depth, rows, total in chain(*grids):
        widths = [total >> gated] * (1 + gated)
        gate: dict[str, Any] = {"activation": "silu", "gated": True} if gated else {}
        yield (), (problem := random_linear(META, rows, widths, depth, True, **gate))
        for parts in _PARTS if rows <= _MOST_JOINED_ROWS else ():
            yield tuple(parts), with_parts(problem, **parts)


def _why_narrow(function: str, problem: Linear, tile: GemmTile, target: Target) -> str | None:
    if tile.outputs * tile.depth < WIDE * target.lanes * tile.warps:
        return "K is so short that a tile has under 128 bits for each lane"
    return None


def _random_problem(rng: random.Random) -> Linear:
    gate: dict[str, Any] = rng.choice([{}, {"gated": True, "activation": "silu"}])
    widths = [any_size(rng, 2**16, 16)] * (1 + bool(gate))
    problem = random_linear(META, any_size(rng, 256), widths, any_size(rng, 2**14, 32), **gate)
    is_joined = len(problem.x) <= _MOST_JOINED_ROWS and rng.random() < 0.5
    return with_parts(problem, **rng.choice(_PARTS)) if is_joined else problem


GATE = GateRules(
    sweep=_sweep, tile_class=without_splits, why_narrow=_why_narrow, random_problem=_random_problem
)
