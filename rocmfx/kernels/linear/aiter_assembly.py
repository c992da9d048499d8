"""aiter's assembly GEMM, `gemm_a16w16_asm`, kept to the calls in which it is safe.

Left to itself it splits K among workgroups. Those launches add rounded sums in no fixed order,
keep a counter that CUDA graphs cannot account for, and can hang the GPU when a graph is replayed.
So every call names a kernel that cannot split, and asks for one part. Both are needed: without
the name, aiter ignores the request and splits with no counter at all.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rocmfx import _torch
from rocmfx.kernels import aiter_base, aiter_library
from rocmfx.kernels.base import Tile
from rocmfx.kernels.linear.aiter_operands import dense, empty_product
from rocmfx.kernels.linear.examples import random_linear
from rocmfx.kernels.ops import opaque
from rocmfx.problems.linear import Linear


class AssemblyTile(NamedTuple):
    """The part of the result that one workgroup computes."""

    rows: int
    outputs: int

    def workgroups(self, rows: int, outputs: int) -> int:
        return -(-rows // self.rows) * (outputs // self.outputs)


LARGE = AssemblyTile(256, 256)
"""The one tile whose kernel takes no bias."""

NARROW = tuple(AssemblyTile(rows, 64) for rows in (32, 48, 64, 96, 128, 160))

# Despite their names, these are the rows of aiter's hsa/gfx950/bf16gemm/bf16gemm_fp32bf16.csv that
# cannot split K. Those that can end in `_clean`.
_KERNELS = {
    LARGE: "bf16gemm_bf16_tn_256x256_bpreshuffle",
    **{tile: f"bf16gemm_fp32bf16_tn_{tile.rows}x64_bshuffle_splitk" for tile in NARROW},
}
_SYMBOLS = {tile: f"_ZN5aiter{len(name)}{name}E" for tile, name in _KERNELS.items()}


@functools.lru_cache(1024)
def ranked_tiles(rows: int, outputs: int, compute_units: int) -> tuple[AssemblyTile, ...]:
    """The tiles that divide N, ordered by how much the busiest compute unit has to read."""

    def reading(tile: AssemblyTile) -> int:
        return -(-tile.workgroups(rows, outputs) // compute_units) * (tile.rows + tile.outputs)

    return tuple(sorted((x for x in (*NARROW, LARGE) if outputs % x.outputs == 0), key=reading))


def rows_per_call(outputs: int, depth: int) -> int:
    """The most rows for which x and the result, with a tile to spare, fit 32-bit offsets."""
    rows = (aiter_base.ADDRESSABLE_BYTES - 1) // (torch.bfloat16.itemsize * max(outputs, depth))
    return (rows // LARGE.rows - 1) * LARGE.rows


def why_weight_too_large(outputs: int, depth: int) -> str | None:
    nbytes = torch.bfloat16.itemsize * outputs * depth
    if nbytes >= aiter_base.ADDRESSABLE_BYTES or rows_per_call(outputs, depth) <= 0:
        return f"with N={outputs} and K={depth}, its 32-bit offsets would pass 4 GiB"
    return None


@opaque("gemm_a16w16_asm", empty_product)
def gemm(
    x: Tensor, shuffled: Tensor, bias: Tensor | None, tile: list[int], compute_units: int
) -> Tensor:
    """Without a `tile`, one is picked for this call's rows."""
    out, (outputs, depth) = empty_product(x, shuffled), shuffled.shape
    chosen = AssemblyTile(*tile) if tile else ranked_tiles(len(x), outputs, compute_units)[0]
    fused_bias = None if bias is None or chosen == LARGE else dense(bias)
    step = rows_per_call(outputs, depth)
    with _torch.on_device(x.device):
        for start in range(0, len(x), step):
            aiter_library.function("gemm_a16w16_asm")(
                A=dense(x[start : start + step]),
                B=shuffled,
                out=out[start : start + step],
                bias=fused_bias,
                splitK=1,
                kernelName=_SYMBOLS[chosen],
                bpreshuffle=True,
            )
    return out.add_(bias) if bias is not None and fused_bias is None else out


@dataclass(frozen=True)
class AssemblyVariant(aiter_base.Variant[Linear]):
    is_large: bool
    has_bias: bool

    def __str__(self) -> str:
        tiles = "the tile of 256 outputs" if self.is_large else "the tiles of 64 outputs"
        return f"{tiles}, with a bias" if self.has_bias else tiles

    def cases(self, device: torch.device) -> Iterator[tuple[Linear, Tile]]:
        for tile in (LARGE,) if self.is_large else NARROW:
            for rows in (1, tile.rows + 3):
                yield random_linear(device, rows, [512], depth=512, bias=self.has_bias), tile
