"""What the gate on AMD machine code needs to know of the gradients of grouped convolution."""

import random
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

from rocmfx.kernels.base import Tile
from rocmfx.kernels.gate_rules import WIDE, GateRules
from rocmfx.kernels.grouped_conv.backward import tiles
from rocmfx.kernels.grouped_conv.backward.examples import gradients_of
from rocmfx.kernels.grouped_conv.gate import GATE as FORWARD
from rocmfx.problems.grouped_conv import GroupedConvGradients
from rocmfx.strided import has_channels_last
from rocmfx.targets import Target


def _sweep() -> Iterator[tuple[Hashable, GroupedConvGradients]]:
    """The forward's problems. At a stride of 1, its own sweep has the input's gradient."""
    for variant, problem in FORWARD.sweep():
        wanted = problem.stride != (1, 1), True, True
        # Smaller filters can take more registers: 3x3 is not cut up, and 5x5 not given away.
        is_apart = problem.group_in > 1 and problem.stride == (2, 2) and problem.taps[0] in (3, 5)
        bare = replace(problem, activation="none")
        yield (variant, problem.taps if is_apart else None), gradients_of(bare, wanted)


def _tile_class(tile: Any) -> Hashable:
    return tile._replace(waves=0, library=tiles.NEITHER)


def _why_narrow(
    function: str, problem: GroupedConvGradients, tile: Tile, target: Target
) -> str | None:
    p = problem.forward
    if not function.endswith("_conv"):
        return None
    if not has_channels_last(p.x):
        return "channels are not adjacent, and a tap's window of a row starts at any element"
    if p.x.shape[1] % WIDE:
        return "pixels do not start on 16-byte boundaries"
    if "depthwise" in function:
        return "a lane keeps a filter, or its sums, for each channel, and has no room for eight"
    if function != "weights_of_merged_conv" and not target.is_rdna:
        return "16 patches, which keep the sums small, are 64 bits a lane"
    return None


def _random_problem(rng: random.Random) -> GroupedConvGradients:
    assert FORWARD.random_problem is not None
    return gradients_of(FORWARD.random_problem(rng))


GATE = GateRules(
    sweep=_sweep, tile_class=_tile_class, why_narrow=_why_narrow, random_problem=_random_problem
)
