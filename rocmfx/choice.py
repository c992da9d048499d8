"""What the chooser decides for one site."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rocmfx.kernels.base import Kernel, Tile
from rocmfx.sites import Packing
from rocmfx.targets import Target


@dataclass(frozen=True)
class Choice:
    """`kernel` is None where the site is left to Inductor."""

    target: Target
    reason: str
    kernel: Kernel | None = None
    tile: Tile = ()
    packing: Packing | None = None
    times_us: Mapping[str, float] = field(default_factory=dict)
    launch_us: tuple[float, float] | None = None
    """The host's time for the kernel and for Inductor's code, where both were measured."""


def listing(reasons: Mapping[str, str], named: bool = False) -> str:
    """Each distinct reason once, with the kernels that gave it unless all did."""
    kernels: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        kernels.setdefault(reason, []).append(name)
    if len(kernels) == 1 and not named:
        return next(iter(kernels))
    return "; ".join(f"{', '.join(names)}: {reason}" for reason, names in kernels.items())
