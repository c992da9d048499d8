"""Tile sizes of the quantisers. One rule serves every target, by the width of its waves."""

import functools
from typing import NamedTuple

from rocmfx.problems.mxfp4_quant import Mxfp4Quant
from rocmfx.targets import Target


class QuantTile(NamedTuple):
    rows: int
    columns: int
    warps: int


_ELEMENTS_A_LANE = (32, 16)
"""Enough loads in flight to hide memory's latency, and few enough registers to fill the SIMDs."""

_WIDEST = 4096
_MOST_LANES = 1024


def tiles_for(problem: Mxfp4Quant, target: Target) -> list[QuantTile]:
    return _tiles(problem.x.shape[-1], problem.eps is not None, target.lanes)


@functools.cache
def _tiles(k: int, whole_rows: bool, lanes: int) -> list[QuantTile]:
    padded = 1 << (max(k, 32) - 1).bit_length()
    columns = padded if whole_rows else min(padded, _WIDEST, max(k & -k, 256))
    tiles = []
    for elements in _ELEMENTS_A_LANE:
        warps = min(max(columns // (elements * lanes), 4), _MOST_LANES // lanes)
        tiles.append(QuantTile(max(warps * lanes * elements // columns, 1), columns, warps))
    return list(dict.fromkeys(tiles))
