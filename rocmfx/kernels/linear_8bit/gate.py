"""What the gate on AMD machine code needs to know of Linear on 8-bit weights."""

import random
from collections.abc import Hashable, Iterator
from itertools import product
from typing import Any

from rocmfx.kernels.gate_rules import META, GateRules, any_size
from rocmfx.kernels.linear.tiles import GemmTile
from rocmfx.kernels.linear_8bit.examples import BLOCKS, E4M3, INT8, ROWS, random_linear_8bit
from rocmfx.problems.linear_8bit import Linear8bit, Weight8bit
from rocmfx.problems.quant_8bit import WHOLE
from rocmfx.targets import Target

_WIDE = 16  # codes in a load of 128 bits
_GATE: dict[str, Any] = {"activation": "silu", "gated": True}
_KINDS: list[dict[str, Any]] = [
    {"format": E4M3, "block": BLOCKS, "x_format": E4M3},
    {"format": E4M3, "block": BLOCKS},
    {"format": E4M3, "block": ROWS, "x_format": E4M3},
    {"format": E4M3, "block": ROWS},
    {"format": INT8, "block": ROWS, "x_format": INT8},
]


def _sweep() -> Iterator[tuple[Hashable, Linear8bit]]:
    sizes = product((1, 0), (1, 16, 32, 64, 300), (512, 3072, 12288, 32768))
    for (gated, rows, total), depth, kind in product(
        sizes, (8192, 2048, 1024, 32), range(len(_KINDS))
    ):
        settings = _KINDS[kind] | (_GATE if gated else {})
        widths = [total >> gated] * (1 + gated)
        variant = kind if depth > 32 else None
        yield variant, random_linear_8bit(META, rows, widths, depth, bias=True, **settings)


def _why_narrow(function: str, problem: Linear8bit, tile: GemmTile, target: Target) -> str | None:
    if tile.outputs * tile.depth < _WIDE * target.lanes * tile.warps:
        return "K or its blocks are so short that a tile has under 128 bits for each lane"
    is_grouped = isinstance(problem.x, Weight8bit) and problem.x.block[1] != WHOLE
    if is_grouped and tile.depth < BLOCKS[1] * tile.slices:
        return "a step is under a block deep, so the input's scales are half of what it loads"
    return None


def _random_problem(rng: random.Random) -> Linear8bit:
    gate = rng.choice([{}, _GATE])
    widths = [any_size(rng, 2**16, 16)] * (1 + bool(gate))
    rows, depth = any_size(rng, 256), any_size(rng, 2**14, 32)
    return random_linear_8bit(META, rows, widths, depth, **rng.choice(_KINDS), **gate)


GATE = GateRules(
    sweep=_sweep,
    tile_class=lambda tile: (tile.rows, tile.outputs, tile.warps),  # the deepest comes first
    why_narrow=_why_narrow,
    random_problem=_random_problem,
)
