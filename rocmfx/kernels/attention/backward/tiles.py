"""Tile sizes of the backward, by architecture and by the wider of the two head sizes.

Those for sm_90 were timed. Those for AMD are the largest that compile without spills and leave
two waves on each SIMD. A lane of RDNA has too few registers to hold the rows of a wide head.
"""

from typing import Any, NamedTuple

from rocmfx.kernels.attention.rules import can_pipeline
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

_CDNA = {
    64: _tiles((128, 32, 4, 1), (64, 32, 4, 1)),
    128: _tiles((64, 32, 4, 1), (64, 32, 4, 1)),
    256: _tiles((64, 16, 4, 1), (64, 16, 4, 1), apart=True),
}

TRITON: dict[str, dict[int, Tiles]] = {
    "gfx90a": _CDNA,
    "gfx942": _CDNA,
    "gfx950": {
        64: _tiles((128, 32, 4, 2), (64, 32, 4, 2)),
        128: _tiles((64, 32, 4, 2), (64, 32, 4, 1)),
        256: _CDNA[256],
    },
    "gfx1250": {
        64: _tiles((128, 32, 8, 2), (128, 32, 8, 2)),
        128: _tiles((128, 32, 8, 2), (64, 32, 4, 1)),
        256: _tiles((64, 32, 4, 1, 64), (64, 32, 4, 1, 64), apart=True),
    },
    "rdna3": {
        64: _tiles((64, 16, 4, 1), (32, 32, 4, 1, 32)),
        128: _tiles((64, 16, 4, 1, 32), (32, 32, 4, 1, 32)),
        256: _tiles((32, 32, 8, 1, 64), (32, 32, 8, 1, 64), apart=True),
    },
    "rdna4": {
        64: _tiles((64, 32, 4, 1), (64, 16, 4, 1)),
        128: _tiles((64, 16, 4, 1), (32, 32, 4, 1, 32)),
        256: _tiles((32, 32, 4, 1, 64), (16, 16, 8, 1, 128), apart=True),
    },
    "sm_90": {
        64: _tiles((64, 64, 4, 2), (64, 64, 4, 3)),
        128: _tiles((64, 64, 4, 2), (64, 32, 4, 3)),
        256: _tiles((128, 32, 8, 2), (128, 32, 8, 2), apart=True),
    },
}

HOPPER = {  # the second for heads of 64 is slower where a mask leaves a narrow band
    64: [_tiles((128, 128, 4, 3), (128, 64, 4, 4)), _tiles((128, 128, 4, 3), (128, 128, 4, 3))],
    128: [_tiles((128, 64, 4, 3), (128, 64, 4, 3))],
    256: [_tiles((128, 32, 4, 2), (128, 32, 4, 2), apart=True)],
}


def pick(problem: Attention, target: Target) -> Tiles:
    """The Triton kernel's."""
    tiles = TRITON.get(target.family, _PORTABLE)[width_of(problem)]
    return _fitted(tiles, problem, target)


def _fitted(tiles: Tiles, problem: Attention, target: Target) -> Tiles:
    """The tiles, with no more stages than fit in shared memory, where masks are buffered too."""
    row_bytes = 4 * width_of(problem)  # of two operands
    term_bytes = sum(mask.element_size() for mask in problem.masks())

    def stages(tile: Sweeping) -> int:
        stage = tile.other * (row_bytes + tile.own * term_bytes)
        most = (target.shared_bytes - tile.own * row_bytes) // stage
        return max(1, min(tile.stages, most)) if can_pipeline(problem, target) else 1

    return tiles._replace(query_stages=stages(tiles.by_query), key_stages=stages(tiles.by_key))


def for_bias(problem: Attention, target: Target) -> Sweeping:
    return Sweeping(64, 64, 4, 2, 64) if target.vendor == "nvidia" else Sweeping(32, 32, 4, 1, 64)
