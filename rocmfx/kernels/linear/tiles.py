"""Tile sizes for the few-row GEMM.

Reading a weight at full speed takes many bytes in flight on every compute unit. So a narrow
layer gets narrow tiles that are deep in K, and a wide one gets wide tiles, which read x less often.
"""

from collections.abc import Sequence
from typing import NamedTuple

from rocmfx.problems.parts import Joined
from rocmfx.targets import Target

FEW_ROWS = 64
"""Up to here the product is bound by reading the weight. Beyond it the vendor's GEMM wins."""


class GemmTile(NamedTuple):
    rows: int
    """Of x. 1 multiplies on the vector unit, and from 16 on the matrix unit does."""
    outputs: int
    """Of one workgroup. For preshuffled weights, a power of two."""
    depth: int
    """The stretch of K that one step of the loop reads."""
    slices: int
    """The parts of `depth` that separate waves sum."""
    splits: int
    """The parts of K that separate workgroups sum."""
    warps: int
    stages: int

    @property
    def padded_outputs(self) -> int:
        return 1 << (self.outputs - 1).bit_length()


# Columns as in GemmTile, after `rows`. NVIDIA's were timed on Hopper: those of one row inside a
# decoding step, where a tile also has to leave room for the next kernel to start. AMD's were chosen
# by their machine code: 128-bit loads, no spills, and room for two waves a SIMD.
_ONE_ROW = {
    "tiny": [(4, 2048, 1, 1, 8, 1), (2, 1024, 1, 1, 2, 1)],
    "narrow": [(4, 2048, 1, 1, 4, 1), (4, 1024, 1, 1, 4, 1)],
    "middling": [(4, 1024, 1, 1, 2, 1), (4, 1024, 1, 1, 4, 3)],
    "wide": [(4, 1024, 1, 1, 4, 3), (2, 512, 1, 1, 1, 1)],
    "gated": [(2, 512, 1, 1, 1, 1), (2, 1024, 1, 1, 2, 1)],
}
# With 64 lanes, a wave covers 512 of K. A shallower tile would pass x between waves through LDS.
_ONE_ROW_64_LANES = {
    "narrow": [(4, 2048, 1, 1, 4, 1), (4, 1024, 1, 1, 2, 1)],
    "middling": [(4, 1024, 1, 1, 2, 1), (8, 512, 1, 1, 1, 1)],
    "wide": [(8, 1024, 1, 1, 2, 1), (4, 512, 1, 1, 1, 1)],
}
_ONE_ROW_RDNA = {  # and with 32 lanes, 256
    "narrow": [(4, 2048, 1, 1, 8, 1), (4, 1024, 1, 1, 4, 1)],
    "middling": [(4, 1024, 1, 1, 4, 1), (8, 512, 1, 1, 2, 1)],
    "wide": [(8, 1024, 1, 1, 4, 1), (4, 512, 1, 1, 2, 1)],
}
_ONE_ROW_GFX1250 = {
    "narrow": [(4, 2048, 1, 1, 8, 1), (4, 1024, 1, 1, 4, 1)],
    "middling": [(4, 1024, 1, 1, 4, 1), (4, 1024, 1, 1, 4, 3), (8, 512, 1, 1, 4, 1)],
    "wide": [(4, 1024, 1, 1, 4, 3), (2, 512, 1, 1, 1, 1)],
}
_NVIDIA = {
    "narrow": [(64, 128, 1, 4, 4, 4), (16, 512, 4, 1, 4, 6)],
    "middling": [
        (64, 128, 1, 1, 4, 6),
        (64, 256, 1, 1, 4, 3),
        (32, 256, 4, 1, 4, 6),
        (64, 128, 1, 2, 4, 5),
    ],
    "wide": [(64, 128, 1, 1, 4, 4), (64, 128, 1, 1, 4, 6), (128, 128, 1, 1, 4, 4)],
}
# Each workgroup repeats a norm, and each step of its loop waits for it. These have fewer of both.
_NVIDIA_NORMED = {"narrow": (32, 256, 4, 1, 4, 6), "wide": (64, 256, 1, 1, 4, 3)}
_AMD = {
    "narrow": [(16, 256, 4, 4, 4, 2), (16, 256, 4, 1, 4, 2)],
    "middling": [(16, 256, 4, 1, 4, 2), (64, 128, 1, 4, 4, 2)],
    "wide": [(32, 256, 4, 1, 4, 2), (64, 128, 1, 1, 4, 2)],
}
# A second stage of the wide tile would spill. RDNA has room for many waves, which hide its loads.
_RDNA = {
    "narrow": [(16, 256, 4, 4, 4, 2), (16, 256, 4, 1, 4, 2)],
    "middling": [(16, 256, 4, 1, 4, 2), (64, 128, 1, 4, 4, 1)],
    "wide": [(64, 128, 1, 1, 4, 1), (16, 256, 4, 1, 4, 2)],
}
_PREFETCHED = 2**23  # bytes. More would crowd the kernel before out of the cache and the bus
_MANY_ROWS = GemmTile(128, 64, 64, 1, 1, 4, 3)
_MANY_ROWS_RDNA = GemmTile(128, 64, 64, 1, 1, 8, 1)


def tiles(
    rows: int,
    widths: Sequence[int],
    depth: int,
    gated: bool,
    shuffled: bool,
    target: Target,
    joined: Joined | None = None,
) -> list[GemmTile]:
    per_unit = sum(widths) / target.compute_units
    kind = "narrow" if per_unit < 24 else "middling" if per_unit < 64 else "wide"
    if rows > FEW_ROWS and target.is_rdna:
        found = [_MANY_ROWS_RDNA._replace(depth=32) if gated else _MANY_ROWS_RDNA]
    elif rows > FEW_ROWS:
        is_crowded = gated and target.matrix_unit == "wmma"  # two sets of sums, on 32 lanes
        found = [_MANY_ROWS._replace(warps=8) if is_crowded else _MANY_ROWS]
    elif rows == 1 and not shuffled:
        found = _for_one_row(kind, per_unit, gated, target)
    else:
        block = 16 if rows <= 16 else 32 if rows <= 32 else 64
        table = _NVIDIA if target.vendor == "nvidia" else _RDNA if target.is_rdna else _AMD
        found = [GemmTile(block, *sizes) for sizes in table[kind]]
        if target.vendor == "nvidia" and joined and joined.norm and kind in _NVIDIA_NORMED:
            found.append(GemmTile(block, *_NVIDIA_NORMED[kind]))
        if target.vendor == "nvidia" and not shuffled:
            found = [_balanced(tile, widths[:1] if gated else widths, target) for tile in found]
    # Each result of a split needs a launch of its own to finish it.
    if len(widths) > 1 or (joined and joined.parts()):
        found = [tile for tile in found if tile.splits == 1]
    fitted = (_fitted(tile, depth, 1 + gated, joined or Joined(), target) for tile in found)
    return list(dict.fromkeys(fitted))


def _for_one_row(kind: str, per_unit: float, gated: bool, target: Target) -> list[GemmTile]:
    if target.vendor == "nvidia":
        found = _ONE_ROW["gated" if gated else "tiny" if per_unit < 12 else kind]
    elif target.lanes == 64:
        found = _ONE_ROW_64_LANES[kind]
    else:
        found = (_ONE_ROW_RDNA if target.is_rdna else _ONE_ROW_GFX1250)[kind]
    return [GemmTile(1, *sizes) for sizes in found]


def prefetched(tile: GemmTile, widths: Sequence[int], depth: int, gated: bool) -> tuple[int, int]:
    """How much of K to ask for while the kernel before still runs, and by how many workgroups."""
    size = 2 * sum(widths) * depth
    ahead = min(depth, depth if size <= _PREFETCHED else 1024 if size <= 4 * _PREFETCHED else 512)
    return ahead, _PREFETCHED // (2 * max(ahead, 1) * tile.outputs * (1 + gated) * tile.splits)


def _balanced(tile: GemmTile, widths: Sequence[int], target: Target) -> GemmTile:
    """The tile with fewer outputs, if that gives idle compute units work and none of them more."""

    def turns(outputs: int) -> int:
        return -(-sum(-(-width // outputs) for width in widths) // target.compute_units)

    if tile.splits > 1 or tile.slices > 1:
        return tile
    sizes = range(tile.outputs // 2 + 8, tile.outputs + 1, 8)
    return tile._replace(outputs=next(n for n in sizes if turns(n) == turns(tile.outputs)))


def _fitted(tile: GemmTile, depth: int, weights: int, joined: Joined, target: Target) -> GemmTile:
    """The tile, made no deeper than the weight, and small enough for shared memory."""
    # Beside x itself, shared memory holds a residual, and what the norm makes of them.
    inputs = 1 + bool(joined.branch) + bool(joined.norm)

    def stage_bytes(step: int) -> int:
        return 2 * step * (inputs * tile.rows + weights * tile.padded_outputs)

    is_amd = target.vendor == "amd"
    room = target.shared_bytes // 2  # so that two workgroups, and two waves a SIMD, fit
    step, stages = tile.depth, min(tile.stages, 2) if is_amd else tile.stages
    if target.copies == "direct" and tile.slices == 1:
        room //= stages  # each is copied straight to LDS, and none waits in registers
    while step > 32 * tile.slices and (step >= 2 * depth or stage_bytes(step) > room):
        step //= 2
    if tile.rows == 1 and (target.lanes == 64 or target.is_rdna):
        tile = tile._replace(warps=min(tile.warps, max(step // (8 * target.lanes), 1)))
    splits = min(tile.splits, max(depth // (4 * step), 1))
    spare, each = target.shared_bytes, stage_bytes(step)
    if joined.norm and not is_amd:  # its result is held once, and its vectors in every stage
        once = 2 * step * tile.rows
        spare, each = spare - once, each - once + step * joined.norm_bytes()
    return tile._replace(depth=step, splits=splits, stages=max(min(stages, spare // each), 1))
