"""What a flash kernel is compiled for: its tile, and the constants of its problem."""

import functools
from typing import Any, NamedTuple

from rocmfx import _triton
from rocmfx.kernels.constants import Constants
from rocmfx.targets import Target


class Tile(NamedTuple):
    rows: int  # queries, or (query, head) pairs, in a workgroup
    keys: int  # in one step
    warps: int
    stages: int  # buffers for K and for V

    def side(self, target: Target) -> int:
        """The rows of one matrix instruction: 32 only where each wave has that many."""
        return 32 if target.lanes == 64 and self.rows >= 32 * self.warps else 16

    def options(self, target: Target) -> dict[str, Any]:
        """The options for Triton's compiler."""
        options: dict[str, Any] = {"num_warps": self.warps}
        if target.registers > 256 and self.rows >= 64:  # with all of them, one wave fills a SIMD
            options["waves_per_eu"] = 2  # an upper limit too, which small tiles must not get
        if target.family == "gfx950" and _triton.VERSION >= (3, 8):
            # Else half the registers are set aside as accumulators, which softmax cannot read.
            options["llvm_fn_attrs"] = "amdgpu-agpr-alloc=0"
        return options


class Specialisation(NamedTuple):
    """The constants that a kernel is compiled for. Kernels call it `S`."""

    rows: int
    keys: int = 0
    edits: tuple[int, ...] = ()  # the `MaskOp` of each term, which is a mask or a bias
    numbers: tuple[float, ...] = ()  # each term's fill value or multiplier
    by_row: tuple[bool, ...] = ()  # whether each term differs between queries
    causal: bool = False
    ragged: bool = False  # the last tile of keys is not whole
    wide: bool = False  # an offset within one head may not fit 32 bits
    size: int = 0  # D
    size_v: int = 0
    width: int = 0  # D, rounded up to a power of two
    width_v: int = 0
    heads_per_tile: int = 1  # query heads, whose rows alternate in the tile
    page: int = 0  # keys in a page, if K and V are paged
    align: int = 1  # divides every stride of Q, K, V and the result but the last
    split: bool = False  # several workgroups share each row's keys
    flipped: bool = False  # the scale is not positive, so it does not commute with a maximum
    capped: bool = False  # the scores have a soft cap
    zero_empty_rows: bool = True
    overlaps: bool = False  # the kernel that merges the shares may start early
    native_tanh: bool = False
    native_bf16: bool = True  # one instruction rounds to it
    loads_transposed: bool = False  # K is loaded as [D, keys], so that Triton pads its LDS
    chiplets: int = 1


constants = functools.cache(Constants)


def padded(size: int) -> int:
    """The tile width for a head size: matrix instructions take no fewer than 16."""
    return max(16, 1 << (size - 1).bit_length())
