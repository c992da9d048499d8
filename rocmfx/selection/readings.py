"""What choosing reads from this process, each with the answer that it got.

A stored graph is used only where every answer is the same again. So whatever a choice depends on
is either a reading here, in `Captured.readings`, or a part of the key in `stored/key.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from rocmfx import strided
from rocmfx._torch import inductor
from rocmfx.kernels.aiter_base import AiterKernel, Variant
from rocmfx.options import Options
from rocmfx.runtime import packs
from rocmfx.runtime.packs import Recipe
from rocmfx.selection import aiter_probe
from rocmfx.selection.cache import MeasurementCache, Outcome
from rocmfx.selection.room import Room
from rocmfx.targets import Target

_MOST_COUNTED = 2**20
_HIDING = -1e3


@dataclass(frozen=True)
class Process:
    inputs: Sequence[Any]
    """Those of the retraced graph, which readings name by their positions."""
    options: Options
    room: Room


class Reading(ABC):
    @abstractmethod
    def holds(self, process: Process) -> bool: ...


@dataclass(frozen=True)
class Watchability(Reading):
    weight: int
    reason: str | None

    def holds(self, process: Process) -> bool:
        return packs.why_unwatchable(process.inputs[self.weight]) == self.reason


@dataclass(frozen=True)
class RoomForPacks(Reading):
    """Each takes from what the ones before it have left."""

    recipe: str
    nbytes: int
    weights: tuple[int, ...]
    device: torch.device
    fits: bool

    def holds(self, process: Process) -> bool:
        recipe = Recipe(self.recipe, tuple, self.nbytes)  # which is never made
        weights = [process.inputs[position] for position in self.weights]
        return process.room.take(recipe, weights, self.device) == self.fits


@dataclass(frozen=True)
class AiterVerdict(Reading):
    """Asking again also makes aiter ready to be called."""

    kernel: AiterKernel[Any]
    variants: tuple[Variant[Any], ...]
    target: Target
    device: torch.device
    trouble: aiter_probe.Trouble | None

    def holds(self, process: Process) -> bool:
        asked = self.kernel, self.variants, self.target, self.device, process.options.cache_dir
        return aiter_probe.why_variants_unusable(*asked) == self.trouble


@dataclass(frozen=True)
class Measurement(Reading):
    key: str
    outcomes: dict[str, Outcome]

    def holds(self, process: Process) -> bool:
        found = MeasurementCache(process.options.cache_dir).load(self.key)
        return bool(self.outcomes) and self.outcomes.items() <= found.items()


@dataclass(frozen=True)
class MaskValues(Reading):
    steps: GraphModule
    """From some of the inputs to the mask."""
    sources: tuple[int, ...]
    written: tuple[int, ...]
    """Those that the steps write to."""
    share: float

    def holds(self, process: Process) -> bool:
        given = {position: process.inputs[position].detach() for position in self.sources}
        with inductor.outside_the_compile():
            given |= {position: strided.copy_of(given[position]) for position in self.written}
            return hidden_share(self.steps(*given.values())[0]) == self.share


def hidden_share(mask: Tensor) -> float:
    """Roughly how much of a mask is set or very negative, which tells sparse ones from dense."""
    while mask.numel() > _MOST_COUNTED:  # every third entry of its longest axis will do
        axis = mask.shape.index(max(mask.shape))
        mask = mask[(slice(None),) * axis + (slice(None, None, 3),)]
    marked = mask < _HIDING if mask.is_floating_point() else mask
    return round(4 * int(marked.count_nonzero()) / mask.numel()) / 4
