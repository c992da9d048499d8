"""Tile sizes of the backward, by architecture and by the wider of the two head sizes.

Those for sm_90 were timed. Those for AMD are the largest that compile without spills and leave
two waves on each SIMD.
"""

from typing import Any, NamedTuple

from rocmfx.kernels.attention.specialisation import Tile
from rocmfx.kernels.attention.tiles import width_of
from rocmfx.problems.attention import Attention
from rocmfx.targets import Target


class Sweeping(NamedTuple):
    """The tile of one sweep."""

    own: int  # rows that a workgroup holds
    other: int  # rows of the other side in one step
    warps: int
    stages: int
    depth: int = 0
    """If not 0, a workgroup has no registers for its own rows. It reads them again in each step,
    this many columns at a time."""

    def options(self, target: Target) -> dict[str, Any]:
        """The options for Triton's compiler."""
        tile = Tile(self.own, self.other, self.warps, self.stages)
        options = tile.options(target) | {"num_stages": self.stages}
        if target.vendor == "amd":
            options["matrix_instr_nonkdim"] = tile.side(target)
        return options


class Tiles(NamedTuple):
    """A `Sweeping` by query and one by key, in a flat tuple."""

    queries: int
    keys_a_step: int
    query_warps: int
    query_stages: int
    query_depth: int
    keys: int
    queries_a_step: int
    key_warps: int
    key_stages: int
    key_depth: int
    apart: int
    """K and V get a sweep each, since their two sums would not fit in registers."""

    @property
    def by_query(self) -> Sweeping:
        return Sweeping(*self[:5])

    @property
    def by_key(self) -> Sweeping:
        return Sweeping(*self[5:10])


def _tiles(by_query: tuple[int, ...], by_key: tuple[int, ...], apart: bool = False) -> Tiles:
    return Tiles(*Sweeping(*by_query), *Sweeping(*by_key), int(apart))


_PORTABLE = {
    64: _tiles((64, 32, 4, 2), (64, 32, 4, 2)),
    128: _tiles((64, 32, 4, 2), (64, 16, 4, 2)),
    256: _tiles((32, 16, 4, 1), (32, 16, 4, 1), apart=True),
}

TRITON: dict[str, dict[int, Tiles]] = {
    "sm_90": {
        64: _tiles((64, 64, 4, 3), (64, 64, 4, 3)),
        128: _tiles((128, 64, 8, 3), (128, 64, 8, 3)),
        256: _tiles((128, 32, 8, 2), (128, 32, 8, 2), apart=True),
    },
}

HOPPER = {
    64: _tiles((128, 64, 4, 4), (128, 64, 4, 4)),
    128: _tiles((128, 64, 4, 3), (128, 64, 4, 3)),
    256: _tiles((128, 32, 4, 2), (128, 32, 4, 2), apart=True),
}


def pick(problem: Attention, target: Target) -> Tiles:
    return TRITON.get(target.family, _PORTABLE)[width_of(problem)]


def for_bias(problem: Attention, target: Target) -> Sweeping:
    return Sweeping(64, 64, 4, 2, 64) if target.vendor == "nvidia" else Sweeping(32, 32, 4, 1, 64)
