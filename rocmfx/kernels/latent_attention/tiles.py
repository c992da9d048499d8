"""Tile sizes for latent attention. NVIDIA's ran on an H200, but were compared with no others.

A row's sums are as wide as a latent, which is several times a head, so tiles have few rows. Those
for AMD compile without spills and leave two waves on each SIMD.
"""

from typing import NamedTuple

from rocmfx import _torch, _triton
from rocmfx.problems.latent_attention import LatentAttention
from rocmfx.targets import Target


class Tile(NamedTuple):
    rows: int  # (query, head) pairs in a workgroup
    keys: int  # in one step
    depth: int  # columns in one product for the scores. Wider latents take several
    columns: int  # of the result in a workgroup. Wider latents take several workgroups
    warps: int
    stages: int


_PORTABLE = (Tile(16, 32, 64, 256, 4, 1),)
_CDNA = Tile(32, 32, 128, 512, 8, 1), Tile(16, 32, 128, 512, 4, 1)
_RDNA = (Tile(16, 32, 64, 512, 8, 1),)
_OLD_RDNA4 = (Tile(16, 32, 64, 256, 4, 1),)  # before Triton 3.7, eight waves spill

# Each list ends with a tile of 16 rows.
_TILES: dict[str, tuple[Tile, ...]] = {
    **dict.fromkeys(("gfx90a", "gfx942", "gfx950", "gfx1250"), _CDNA),
    "rdna3": _RDNA,
    "rdna4": _RDNA if _triton.VERSION >= (3, 7) else _OLD_RDNA4,
    "sm_90": (
        Tile(64, 32, 512, 512, 8, 3),
        Tile(32, 64, 512, 512, 8, 2),
        Tile(16, 64, 512, 512, 4, 2),
    ),
}


def tiles(problem: LatentAttention, target: Target) -> list[Tile]:
    """Those that the rows fill by more than half, the default first. Lengths may be symbolic."""
    *tall, shortest = _TILES.get(target.family, _PORTABLE)
    rows = problem.q.shape[1] * problem.q.shape[2]
    found = [*(x for x in tall if not _torch.surely(2 * rows <= x.rows)), shortest]
    # Each stage buffers the masks and biases too, and shared memory has room for few.
    is_crowded = sum(term.tensor.element_size() for term in problem.terms) > 4
    return [x._replace(stages=1) if is_crowded else x for x in found]
