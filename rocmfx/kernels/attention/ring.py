"""Rings of shared-memory buffers, which Hopper's copy engine fills and warpgroups read.

A ring is its buffers, the barriers that say when each is full, and those that say when it is
empty. `turn` counts the tiles that have gone through it, and so gives a buffer and a phase.
"""

from rocmfx._triton.gluon_language import gl, gluon, mbarrier, tma


@gluon.jit
def allocate(
    source: gl.tensor, STAGES: gl.constexpr, READERS: gl.constexpr
) -> tuple[gl.tensor, ...]:
    """Buffers for blocks of `source`, and barriers that say when each is full and empty."""
    shape: gl.constexpr = source.block_shape
    buffers = gl.allocate_shared_memory(
        source.dtype, [STAGES, 1, 1, shape[2], shape[3]], source.layout
    )
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=READERS)
    return buffers, full, empty


@gluon.jit
def await_empty(ring: gl.tuple, turn: gl.tensor) -> None:
    STAGES: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[2].index(turn % STAGES), turn // STAGES & 1 ^ 1)


@gluon.jit
def fill(
    ring: gl.tuple, turn: gl.tensor, source: gl.tensor, batch: int, head: int, row: int
) -> None:
    shape: gl.constexpr = ring[0].shape
    await_empty(ring, turn)
    full = ring[1].index(turn % shape[0])
    mbarrier.expect(full, shape[3] * shape[4] * 2)
    tma.async_copy_global_to_shared(
        source, [batch, head, row, 0], full, ring[0].index(turn % shape[0])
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
