"""The memory that packs may take, and which sites get it."""

import math
from collections.abc import Mapping

import torch

from rocmfx import messages
from rocmfx.graph import arithmetic
from rocmfx.graph.choice import Choice
from rocmfx.graph.sites import Site
from rocmfx.runtime import packs
from rocmfx.selection import memory
from rocmfx.selection.time_site import BASELINE

# By default, packs may take this share of the GPU memory that is free when a graph is compiled.
_SHARE_OF_FREE_MEMORY = 0.25


class Budget:
    """One graph's view of it. A dry run pays no heed to this machine's memory or packs."""

    def __init__(self, max_packed_bytes: int | None, is_dry_run: bool) -> None:
        self._asked, self._is_dry_run = max_packed_bytes, is_dry_run
        self._left: float | None = None
        self.limit = math.inf
        """The bytes that all this process's packs may take."""

    def share_out(self, choices: Mapping[Site, Choice]) -> dict[Site, str]:
        """Give memory to the sites that gain most from each byte, and say why the rest get none."""
        wanted = {site: choice.packing for site, choice in choices.items() if choice.packing}
        refusals = {}
        for site in sorted(wanted, key=lambda x: -_gain(x, choices[x]) / max(wanted[x].nbytes, 1)):
            if self._left is None:
                self.limit = self._limit_on(site.device)
                self._left = self.limit - (0 if self._is_dry_run else packs.total_bytes())
            packing = wanted[site]
            weights = [site.captured.inputs[source] for source in packing.sources]
            exists = not self._is_dry_run and packs.exists(packing.recipe, weights)
            if site.match.needs_packs or exists:
                continue
            if packing.nbytes <= self._left:
                self._left -= packing.nbytes
            else:
                refusals[site] = (
                    f"its packed copy ({messages.size(packing.nbytes)}) does not fit "
                    "the memory left for packs: raise max_packed_bytes"
                )
        return refusals

    def _limit_on(self, device: torch.device) -> float:
        if self._asked is not None:
            return self._asked
        if self._is_dry_run:
            return math.inf
        return _SHARE_OF_FREE_MEMORY * (memory.free_bytes(device) + packs.total_bytes())


def _gain(site: Site, choice: Choice) -> float:
    """The time saved if that was measured, else the work done, which it should follow."""
    if choice.kernel and BASELINE in choice.times_us:
        return choice.times_us[BASELINE] - choice.times_us[choice.kernel.name]
    return sum(map(arithmetic.flops, site.region.nodes))
