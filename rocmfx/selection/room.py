"""The memory that packs may take."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rocmfx.runtime import packs
from rocmfx.runtime.packs import Recipe
from rocmfx.selection import memory

# By default, packs may take this share of the GPU memory that is free when a graph is compiled.
_SHARE_OF_FREE_MEMORY = 0.25


class Room:
    """One graph's view of it. A dry run pays no heed to this machine's memory or packs."""

    def __init__(self, max_packed_bytes: int | None, is_dry_run: bool = False) -> None:
        self._asked, self._is_dry_run = max_packed_bytes, is_dry_run
        self._left: float | None = None
        self.limit = math.inf
        """The bytes that all this process's packs may take."""

    def take(self, recipe: Recipe, weights: Sequence[Tensor], device: torch.device) -> bool:
        """Set memory aside for the packs of these weights. False if there is too little."""
        if self._left is None:
            self.limit = self._limit_on(device)
            self._left = self.limit - (0 if self._is_dry_run else packs.total_bytes())
        if not recipe.nbytes or (not self._is_dry_run and packs.exists(recipe, weights)):
            return True
        if fits := recipe.nbytes <= self._left:
            self._left -= recipe.nbytes
        return fits

    def _limit_on(self, device: torch.device) -> float:
        if self._asked is not None:
            return self._asked
        if self._is_dry_run:
            return math.inf
        return _SHARE_OF_FREE_MEMORY * (memory.free_bytes(device) + packs.total_bytes())
