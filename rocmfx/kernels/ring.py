"""Rings of shared-memory buffers, which Hopper's copy engine fills and warpgroups read.

A ring is its buffers, the barriers that say when each is full, and those that say when it is
empty. `turn` counts the tiles that have gone through it, and so gives a buffer and a phase.
"""

import functools
from collections.abc import Sequence

from torch import Tensor

from rocmfx._triton.gluon_language import TensorDescriptor, gl, gluon, mbarrier, tma


class _Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """A kernel's `refusal` has made these checks once, and they take as long as a launch."""


@functools.cache
def _layout(width: int, itemsize: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(128, width * itemsize), 8 * itemsize, rank=4)


def described(
    tensor: Tensor, shape: Sequence[int], strides: Sequence[int], rows: int, width: int
) -> TensorDescriptor:
    """A ring's source, which has four axes, and is read in tiles of the last two."""
    return _Descriptor(tensor, shape, strides, [1, 1, rows, width], _layout(width, tensor.itemsize))


@gluon.jit
def buffers_for(source: gl.tensor, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    shape: gl.constexpr = source.block_shape
    return gl.allocate_shared_memory(
        source.dtype, [STAGES, 1, 1, shape[2], shape[3]], source.layout
    )


@gluon.jit
def allocate(
    source: gl.tensor, STAGES: gl.constexpr, READERS: gl.constexpr, SOURCES: gl.constexpr = 1
) -> tuple[gl.tensor, ...]:
    """A ring for blocks of `source`. Those of several SOURCES that turn together share barriers."""
    buffers = buffers_for(source, STAGES)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=SOURCES)
        mbarrier.init(empty.index(stage), count=READERS)
    return buffers, full, empty


@gluon.jit
def await_empty(ring: gl.tuple, turn: gl.tensor) -> None:
    STAGES: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[2].index(turn % STAGES), turn // STAGES & 1 ^ 1)


@gluon.jit
def fill(
    ring: gl.tuple, turn: gl.tensor, source: gl.tensor, batch: int, head: int, row: int,
    column: int = 0,
) -> None:  # fmt: skip
    shape: gl.constexpr = ring[0].shape
    await_empty(ring, turn)
    full = ring[1].index(turn % shape[0])
    mbarrier.expect(full, shape[3] * shape[4] * source.dtype.primitive_bitwidth // 8)
    tma.async_copy_global_to_shared(
        source, [batch, head, row, column], full, ring[0].index(turn % shape[0])
    )


@gluon.jit
def await_full(ring: gl.tuple, turn: gl.tensor) -> None:
    STAGES: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[1].index(turn % STAGES), turn // STAGES & 1)


@gluon.jit
def tile(ring: gl.tuple, turn: gl.tensor) -> gl.shared_memory_descriptor:
    shape: gl.constexpr = ring[0].shape
    return ring[0].index(turn % shape[0]).reshape([shape[3], shape[4]])


@gluon.jit
def release(ring: gl.tuple, turn: gl.tensor) -> None:
    mbarrier.arrive(ring[2].index(turn % ring[0].shape[0]))
