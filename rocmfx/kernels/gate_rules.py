"""What an operation tells the gate on AMD machine code. Each has its own in `gate.py`."""

import random
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Generic

import torch
from torch import Tensor

from rocmfx.problems import P
from rocmfx.targets import Target

META = torch.device("meta")
WIDE = 8
"""The 16-bit elements in a load of 128 bits."""


@dataclass(frozen=True)
class GateRules(Generic[P]):
    """What the check of AMD machine code needs to know of an operation, besides its examples."""

    sweep: Callable[[], Iterable[tuple[Hashable, P]]] = tuple
    """Problems on the meta device that reach every tile of the AMD tables.

    Each comes with its variant: whatever besides the tile decides how many registers it takes. Of
    those with one variant and tile, only the first is compiled, so the most demanding come first.
    """
    tile_class: Callable[[Any], Hashable] = lambda tile: tile
    """The tile without the counts that only say how long a loop runs."""
    why_narrow: Callable[[str, P, Any, Target], str | None] = lambda *case: None
    """Why a launched function, for this problem and tile, has to load under 128 bits a lane."""
    random_problem: Callable[[random.Random], P] | None = None
    """One of any size on the meta device, with which tests look for tiles that `sweep` misses."""


def meta_tensor(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=META)


def any_size(rng: random.Random, most: int, step: int = 1) -> int:
    """A multiple of `step` up to `most`, as likely to be small as to be large."""
    return step * round((most / step) ** rng.random())


def without_splits(tile: Any) -> Hashable:
    """A `GateRules.tile_class` for tiles that may say among how many workgroups K is split."""
    return tile._replace(splits=1) if hasattr(tile, "splits") else tile
