"""What the chooser decides for one site."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rocmfx.graph.sites import Packing
from rocmfx.kernels.base import Kernel, Tile
from rocmfx.targets import Target


@dataclass(frozen=True)
class Choice:
    """A kernel and its tile, or None where the site is left to Inductor, with the reason."""

    target: Target
    reason: str
    kernel: Kernel | None = None
    tile: Tile = ()
    packing: Packing | None = None
    times_us: Mapping[str, float] = field(default_factory=dict)
    launch_us: tuple[float, float] | None = None
    """The host's time for the kernel and for Inductor's code, where both were measured."""
