"""Targets: the facts about a GPU architecture that kernels decide by, as plain data."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from rocmfx.messages import unknown

if TYPE_CHECKING:
    import torch

KIB = 1024


@dataclass(frozen=True)
class Target:
    name: str
    vendor: Literal["amd", "nvidia", "cpu"]
    lanes: int  # threads in a wave or warp
    shared_bytes: int  # the LDS or shared memory that one workgroup may use
    compute_units: int  # of the largest card; steers how work is split, never what is legal
    chiplets: int = 1  # dies with an L2 cache of their own, to which workgroups are dealt in turn

    @property
    def capability(self) -> int:
        """NVIDIA's number for the architecture, such as 90. It is 0 for other vendors."""
        return int(self.name.removeprefix("sm_")) if self.vendor == "nvidia" else 0


TARGETS = {
    target.name: target
    for target in (
        Target("gfx90a", "amd", 64, 64 * KIB, 110),
        Target("gfx942", "amd", 64, 64 * KIB, 304, chiplets=8),
        Target("gfx950", "amd", 64, 160 * KIB, 256, chiplets=8),
        Target("gfx1250", "amd", 32, 320 * KIB, 256, chiplets=8),
        Target("sm_90", "nvidia", 32, 227 * KIB, 132),
        Target("cpu", "cpu", 1, 0, 1),
    )
}

CARDS = {
    **dict.fromkeys(("mi210", "mi250", "mi250x"), "gfx90a"),
    **dict.fromkeys(("mi300", "mi300a", "mi300x", "mi308x", "mi325x"), "gfx942"),
    **dict.fromkeys(("mi350", "mi350x", "mi355", "mi355x"), "gfx950"),
    **dict.fromkeys(("h100", "h200", "sm90"), "sm_90"),
}

# These get the portable kernels, as does any other architecture that is really present.
_OTHERS = (
    "gfx908", "gfx1030",
    "gfx1100", "gfx1101", "gfx1102", "gfx1150", "gfx1151", "gfx1200", "gfx1201",
    "sm_75", "sm_80", "sm_86", "sm_87", "sm_89", "sm_100", "sm_103", "sm_120", "sm_121",
)  # fmt: skip


@functools.cache
def named(name: str) -> Target:
    """The target for an architecture or a card, as people type it."""
    key = name.strip().lower().partition(":")[0]
    key = CARDS.get(re.sub(r"[\s_-]", "", key), key)
    if key in TARGETS or key in _OTHERS:
        return of_architecture(key)
    raise unknown("target", name, [*TARGETS, *CARDS])


def of_device(device: torch.device) -> Target:
    """The target of a device that is present. Devices that no kernel serves count as `cpu`."""
    import torch

    if device.type != "cuda":
        return TARGETS["cpu"]
    card = torch.cuda.get_device_properties(device)
    name = (
        card.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
    )
    return of_architecture(name)


def of_architecture(name: str) -> Target:
    """The target that `Target.name` came from, which may be newer than this file."""
    return TARGETS.get(name) or _portable(name)


@functools.cache
def _portable(name: str) -> Target:
    """An architecture without a row above, with limits that every card of its vendor meets."""
    if name.startswith("gfx"):
        return Target(name, "amd", 64 if name.startswith("gfx9") else 32, 64 * KIB, 64)
    return Target(name, "nvidia", 32, 64 * KIB, 64)
