"""What a flash kernel is told: compile-time facts, and tensors with their strides."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rocmfx import _triton
from rocmfx.kernels.constants import Constants
from rocmfx.targets import Target

View = tuple[Any, ...]
"""A tensor, then its strides. Those of broadcast axes are 0. An absent tensor is `()`."""

Geometry = tuple[tuple[int, ...], tuple[int, ...], int]
"""Shape, strides and bytes an element."""


class Tile(NamedTuple):
    rows: int  # queries, or (query, head) pairs, in a workgroup
    keys: int  # in one step
    warps: int
    stages: int  # buffers for K and for V

    def side(self, target: Target) -> int:
        """The rows of one matrix instruction: 32 only where each wave has that many."""
        return 32 if target.lanes == 64 and self.rows >= 32 * self.warps else 16

    def options(self, target: Target) -> dict[str, Any]:
        """For the compiler."""
        options: dict[str, Any] = {"num_warps": self.warps}
        if target.vendor == "amd" and self.rows >= 64:
            options["waves_per_eu"] = 2  # an upper limit too, which small tiles must not get
        if target.family == "gfx950" and _triton.VERSION >= (3, 8):
            # Else half the registers are set aside as accumulators, which softmax cannot read.
            options["llvm_fn_attrs"] = "amdgpu-agpr-alloc=0"
        return options


class Form(NamedTuple):
    """Everything that a kernel is specialised for."""

    rows: int
    keys: int
    edits: tuple[int, ...]
    numbers: tuple[float, ...]
    by_row: tuple[bool, ...]  # whether each term differs between queries
    causal: bool
    ragged: bool  # the last tile of keys is not whole
    wide: bool  # an offset within one head may not fit 32 bits
    size: int = 0  # D
    size_v: int = 0
    width: int = 0  # D, rounded up to a power of two
    width_v: int = 0
    pack: int = 1  # query heads that share a tile
    page: int = 0  # keys in a page, if K and V are paged
    align: int = 1  # divides every stride of Q, K, V and the result but the last
    split: bool = False  # several workgroups share each row's keys
    flipped: bool = False  # the scale is not positive, so it does not commute with a maximum
    capped: bool = False
    zero_empty_rows: bool = True
    overlaps: bool = False  # the kernel that merges the shares may start early
    native_tanh: bool = False
    native_bf16: bool = True  # one instruction rounds to it
    loads_transposed: bool = False  # K, whose LDS Triton then pads, where a swizzle costs shuffles
    chiplets: int = 1


constants = functools.cache(Constants)


def view(tensor: Tensor) -> View:
    return (tensor, *tensor.stride())


def broadcast_view(tensor: Tensor | None) -> View:
    if tensor is None:
        return ()
    return (tensor, *[step if n > 1 else 0 for n, step in zip(tensor.shape, tensor.stride())])


def on_boundary(given: View) -> View:
    """A view that starts on a 16-byte boundary. The graph does not know where a slice starts."""
    if given[0].data_ptr() % 16:
        return view(given[0].clone(memory_format=torch.contiguous_format))
    return given


def geometry(tensor: Tensor) -> Geometry:
    return tensor.shape, tensor.stride(), tensor.element_size()


def is_wide(given: Geometry) -> bool:
    """Whether 32 bits may be too few for a byte offset within the last two axes."""
    shape, strides, element_size = given
    return (shape[2] * strides[2] + shape[3] * strides[3]) * element_size >= 2**31


def by_row(terms: Iterable[Geometry]) -> tuple[bool, ...]:
    return tuple(shape[2] > 1 for shape, _, _ in terms)


def padded(size: int) -> int:
    """The tile width for a head size: matrix instructions take no fewer than 16."""
    return max(16, 1 << (size - 1).bit_length())
