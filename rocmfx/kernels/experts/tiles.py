"""Tile sizes for the routed product, by how many rows an expert gets and how its weight lies.

Those for AMD were chosen by their machine code: 128-bit loads, no spills, and room for two waves
a SIMD. Those for NVIDIA were timed on an H200.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from rocmfx import _triton
from rocmfx.problems.experts import Bank
from rocmfx.targets import Target

Layout = Literal["nk", "kn", "nk_8bit", "kn_8bit", "mxfp4"]
"""Whether neighbours in memory lie along K or along N, and whether they are codes."""

LEAST_STEP = 32
"""A step is shortened to lie within one block of scales, but not below this."""

_MOST_UNSORTED = 32  # slots
_TALL_WARPS = 4 if _triton.VERSION >= (3, 7) else 8  # older compilers need more registers


class Tile(NamedTuple):
    rows: int
    """Slots of one expert. 1 takes no sort and the vector unit, and from 16 the matrix unit."""
    outputs: int
    """Of the gate and of up together."""
    step: int
    """The stretch of K that one turn of the loop reads."""
    warps: int
    stages: int


# For each number of rows, the other columns of `Tile`. The first is the default.
Table = dict[int, list[tuple[int, int, int, int]]]

_HOPPER: Table = {
    16: [(128, 128, 4, 3), (128, 64, 4, 5)],
    64: [(128, 64, 4, 3), (256, 64, 8, 4)],
    128: [(256, 64, 8, 4), (128, 64, 8, 3)],
}
_PORTABLE: Table = {16: [(64, 64, 4, 3)], 64: [(128, 64, 4, 2)], 128: [(128, 32, 8, 3)]}
_CDNA: Table = {16: [(64, 128, 4, 2)], 64: [(128, 64, 4, 2)], 128: [(128, 64, _TALL_WARPS, 2)]}
_RDNA: Table = {16: [(64, 64, 4, 1)], 64: [(64, 32, 4, 1)], 128: [(64, 32, 8, 1)]}
_FOUR_BITS: Table = {16: [(128, 128, 4, 1)], 64: [(128, 128, 4, 1)], 128: [(128, 128, 8, 1)]}
_FOUR_BITS_WMMA: Table = {16: [(64, 128, 4, 1)], 64: [(64, 64, 8, 1)], 128: [(32, 64, 8, 1)]}
_EIGHT_BITS: dict[str, Table] = {  # scales along K take a second set of sums
    "mfma": {16: [(128, 128, 4, 1)], 64: [(128, 128, 4, 1)], 128: [(128, 64, 8, 2)]},
    "wmma": {16: [(128, 64, 4, 1)], 64: [(64, 64, 4, 1)], 128: [(64, 64, 8, 1)]},
}
_CODES_NVIDIA: Table = {
    16: [(64, 128, 2, 3), (128, 128, 4, 3)],
    64: [(128, 64, 4, 3)],
    128: [(128, 64, 8, 3), (128, 128, 8, 3)],
}
_ONE_ROW: dict[Layout, list[tuple[int, int, int, int]]] = {
    "nk": [(8, 512, 4, 1), (4, 1024, 4, 1)],
    "kn": [(64, 128, 4, 1), (32, 256, 4, 1)],
    "nk_8bit": [(16, 512, 4, 1)],
    "kn_8bit": [(128, 64, 4, 1)],
    "mxfp4": [(8, 512, 1, 1)],
}
_ONE_ROW_NVIDIA = _ONE_ROW | {
    "nk": [(4, 1024, 4, 1), (16, 256, 4, 1)],
    "nk_8bit": [(16, 256, 2, 3), (8, 512, 2, 3)],
    "mxfp4": [(8, 512, 2, 3), (16, 256, 2, 3)],
}


def layout_of(banks: Sequence[Bank]) -> Layout:
    bank = min(banks, key=lambda each: each.bits)
    if bank.bits == 4:
        return "mxfp4"
    is_along_k = bank.weight.stride(2) == 1 or bank.quantisation is not None
    if bank.bits == 8:
        return "nk_8bit" if is_along_k else "kn_8bit"
    return "nk" if is_along_k else "kn"


def tiles(slots: int, experts: int, layout: Layout, target: Target, has_ids: bool) -> list[Tile]:
    """Without ids, the slots come sorted, and there are no tiles of one row."""
    each = slots / experts
    rows = 16 if each <= 16 else 64 if each <= 96 else 128
    found = [Tile(rows, *sizes) for sizes in _table(layout, target)[rows]]
    if not has_ids or slots > _MOST_UNSORTED:
        return found
    table = _ONE_ROW_NVIDIA if target.vendor == "nvidia" else _ONE_ROW
    unsorted = [Tile(1, *sizes) for sizes in table[layout]]
    # Unsorted, an expert is read once for each of its slots.
    return unsorted + found if each <= 0.5 else found + unsorted[:1]


def _table(layout: Layout, target: Target) -> Table:
    if layout not in ("nk", "kn") and target.vendor == "nvidia":
        return _CODES_NVIDIA
    if layout == "mxfp4":
        return _FOUR_BITS_WMMA if target.matrix_unit == "wmma" else _FOUR_BITS
    if layout in ("nk_8bit", "kn_8bit"):
        return _EIGHT_BITS.get(str(target.matrix_unit), _CODES_NVIDIA)
    if target.matrix_unit in ("wmma", "mfma"):
        return _RDNA if target.matrix_unit == "wmma" else _CDNA
    return _HOPPER if target.warpgroups else _PORTABLE
