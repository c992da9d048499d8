"""What aiter's kernels provide besides `Kernel`, so that each can be probed before it is used."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic

import torch
from torch import Tensor

from rocmfx import _torch, strided
from rocmfx.kernels.base import Kernel, Tile
from rocmfx.problems import P
from rocmfx.targets import Target

ADDRESSABLE_BYTES = 2**32
"""Many of aiter's kernels keep offsets in 32 bits, and give wrong numbers when those overflow."""

ROW_COUNTS = tuple(2**power for power in range(11))
"""aiter's Triton kernels are compiled anew, with another tile, at some of these."""


@dataclass(frozen=True)
class Variant(ABC, Generic[P]):
    """A part of aiter's code that is built, and can fail, apart from the rest.

    Its fields are plain values, since they are the key under which its verdict is kept.
    """

    @abstractmethod
    def __str__(self) -> str:
        """The calls that reach it, as reports name them."""

    @abstractmethod
    def cases(self, device: torch.device) -> Iterator[tuple[P, Tile]]:
        """Small random problems that reach it, each with its tile. Only the probe asks."""


class AiterKernel(Kernel[P]):
    """Only `why_not_ready`, `tiles_to_time` and the ops in `apply` may import aiter."""

    aiter_functions: ClassVar[tuple[str, ...]]
    """Dotted paths inside aiter that must exist, such as `"hipb_mm"`."""

    @abstractmethod
    def variants(self, problem: P, target: Target, is_tuned: bool) -> Sequence[Variant[P]]:
        """Every variant that a call can reach, whatever values the symbolic sizes take.

        There is at least one. `is_tuned` says that all of `tiles_to_time` will be run too.
        """

    def why_not_ready(self, device: torch.device) -> str | None:
        """Set up what aiter needs on this device, or say why that cannot be done now."""
        return None


def why_too_large(*operands: Tensor | None) -> str | None:
    """Why one of these is surely beyond 32-bit offsets. It adds no guard on symbolic sizes."""
    spans = (strided.footprint(x) for x in operands if x is not None)
    if any(_torch.surely(span >= ADDRESSABLE_BYTES) for span in spans):
        return "an operand spans 4 GiB or more, which aiter's 32-bit offsets cannot reach"
    return None


def check_size(*operands: Tensor | None) -> None:
    """Raise on a call that has outgrown aiter, as one with dynamic sizes can."""
    storages = (x.untyped_storage() for x in operands if x is not None)
    may_be = any(storage.nbytes() >= ADDRESSABLE_BYTES for storage in storages)
    if may_be and (reason := why_too_large(*operands)):
        raise ValueError(f"{reason}: split the batch, or leave aiter out of `providers`")
