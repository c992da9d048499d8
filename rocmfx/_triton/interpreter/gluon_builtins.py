"""CPU models of Gluon's own operations: shared memory, asynchronous copies and matrix units.

A copy completes as late as the hardware may complete it, at the wait that covers it, and
touching its shared memory sooner is a fault. An operation with no model raises.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from rocmfx._triton.gluon_language import ampere, cdna3, cdna4, gfx1250, gl, rdna3, rdna4
from rocmfx._triton.interpreter import triton_builtins
from rocmfx._triton.interpreter.builder import KernelFault, storage_of, tile
from rocmfx._triton.interpreter.triton_builtins import integer

if TYPE_CHECKING:
    from rocmfx._triton.interpreter.program import Program

_UNWRITTEN, _WRITTEN, _IN_FLIGHT = range(3)


@dataclass(eq=False)
class Shared:
    """A view of shared memory, with the state of each element."""

    dtype: tl.dtype
    layout: Any
    data: np.ndarray
    states: np.ndarray

    @property
    def shape(self) -> list[int]:
        return list(self.data.shape)

    def _view(self, select: Callable[[np.ndarray], np.ndarray]) -> Shared:
        return replace(self, data=select(self.data), states=select(self.states))

    def index(self, index: Any) -> Shared:
        if not 0 <= integer(index) < len(self.data):
            raise KernelFault(f"shared memory has no buffer {integer(index)}")
        return self._view(lambda array: array[integer(index)])

    def slice(self, start: int, length: int, dim: int = 0) -> Shared:
        return self._view(lambda array: np.split(array, [start, start + length], dim)[1])

    def permute(self, order: Sequence[int]) -> Shared:
        return self._view(lambda array: array.transpose(order))

    def reshape(self, shape: Sequence[int]) -> Shared:
        return self._view(lambda array: array.reshape(shape))

    def load(self, layout: Any = None) -> tl.tensor:
        if (self.states == _IN_FLIGHT).any():
            raise KernelFault("shared memory was read before the wait for its copy")
        if (self.states == _UNWRITTEN).any():
            raise KernelFault("shared memory was read before it was written")
        return tile(TensorHandle(self.data.copy(), self.dtype))

    def store(self, value: tl.tensor) -> None:
        if (self.states == _IN_FLIGHT).any():
            raise KernelFault("shared memory was written while a copy was using it")
        self.data[...], self.states[...] = value.handle.data, _WRITTEN


class Queue:
    """Asynchronous copies, in the groups that a wait counts."""

    def __init__(self) -> None:
        self._open: list[tuple[Shared, Any]] = []
        self._groups: collections.deque[list[tuple[Shared, Any]]] = collections.deque()

    def start(self, shared: Shared, written: Any = True) -> None:
        shared.states[...] = _IN_FLIGHT
        self._open.append((shared, written))

    def commit(self) -> None:
        self._groups.append(self._open)
        self._open = []

    def wait(self, allowed: int) -> None:
        while len(self._groups) > allowed:
            for shared, written in self._groups.popleft():
                shared.states[...] = np.where(written, _WRITTEN, _UNWRITTEN)


@dataclass(eq=False)
class Descriptor:
    """For the tensor data mover. Elements outside `shape` load as zero and are not stored."""

    base: tl.tensor
    shape: Sequence[Any]
    strides: Sequence[Any]
    block_shape: Sequence[int]
    layout: Any

    @property
    def dtype(self) -> tl.dtype:
        return self.base.dtype.element_ty

    def block(self, program: Program, offsets: Sequence[Any]) -> tuple[tl.tensor, tl.tensor]:
        """The pointers of the block at `offsets`, and which of them are inside."""
        elements, inside = np.zeros(self.block_shape, np.int64), np.ones(self.block_shape, bool)
        axes = zip(np.indices(self.block_shape), offsets, self.shape, self.strides)
        for index, start, size, stride in axes:
            index = index + integer(start)
            elements += index * integer(stride)
            inside &= (index >= 0) & (index < integer(size))
        pointers = program.binary("Add", self.base, tile(TensorHandle(elements, tl.int64)))
        return pointers, tile(TensorHandle(inside, tl.int1))


def _allocate(
    program: Program, element_ty: tl.dtype, shape: Sequence[int], layout: Any, value: Any = None
) -> Shared:
    data = np.zeros(shape, storage_of(element_ty))
    shared = Shared(element_ty, layout, data, np.full(shape, _UNWRITTEN, np.uint8))
    if value is not None:
        shared.store(value)
    return shared


def _matrix_product(program: Program, a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    return tile(program.semantic.builder.create_dot(a.handle, b.handle, acc.handle))


def _buffer_pointers(program: Program, base: tl.tensor, offsets: tl.tensor, mask: Any) -> tl.tensor:
    """Buffer instructions take an unsigned byte offset, and Triton's descriptors span 2 GiB."""
    reach = offsets.handle.data.astype(np.int64) * base.dtype.element_ty.primitive_bitwidth // 8
    if (((reach < 0) | (reach >= 2**31)) & (True if mask is None else mask.handle.data)).any():
        raise KernelFault("a buffer offset is outside [0, 2 GiB)")
    return program.binary("Add", base, offsets)


def _buffer_load(
    program: Program, ptr: Any, offsets: Any, mask: Any = None, other: Any = None, **hints: Any
) -> tl.tensor:
    pointers = _buffer_pointers(program, ptr, offsets, mask)
    return program.call(tl.load, pointers, mask, None if mask is None else other)


def _buffer_store(
    program: Program, stored_value: Any, ptr: Any, offsets: Any, mask: Any = None, **hints: Any
) -> None:
    program.call(tl.store, _buffer_pointers(program, ptr, offsets, mask), stored_value, mask)


def _copy(
    program: Program, dest: Shared, ptr: Any, mask: Any = None, other: Any = None, **hints: Any
) -> None:
    """Without `other`, masked elements keep whatever shared memory held."""
    dest.store(program.call(tl.load, ptr, mask, None if mask is None else other))
    program.copies.start(dest, mask.handle.data if mask is not None and other is None else True)


def _copy_or_zero(
    program: Program, smem: Shared, pointer: Any, mask: Any = None, **hints: Any
) -> None:
    _copy(program, smem, pointer, mask, 0)


def _buffer_copy(
    program: Program, dest: Shared, ptr: Any, offsets: Any, mask: Any = None, other: Any = 0
) -> None:
    _copy(program, dest, _buffer_pointers(program, ptr, offsets, mask), mask, other)


def _describe(program: Program, *args: Any, **kwargs: Any) -> Descriptor:
    return Descriptor(*args, **kwargs)


def _tdm_load(program: Program, src: Descriptor, offsets: Sequence[Any], dest: Shared) -> None:
    dest.store(program.call(tl.load, *src.block(program, offsets), 0))
    program.transfers.start(dest)
    program.transfers.commit()


def _tdm_store(program: Program, dest: Descriptor, offsets: Sequence[Any], src: Shared) -> None:
    pointers, inside = dest.block(program, offsets)
    program.call(tl.store, pointers, src.load(), inside)
    program.transfers.start(src)
    program.transfers.commit()


def _tdm_wait(program: Program, num_outstanding: int = 0) -> None:
    program.transfers.wait(num_outstanding)


def _without_layout(builtin: Any, arity: int) -> Callable[..., Any]:
    def model(program: Program, *args: Any, layout: Any = None, **kwargs: Any) -> Any:
        return program.call(builtin, *args[:arity], **kwargs)

    return model


_COPY_QUEUES = (cdna4.async_copy, gfx1250.async_copy, ampere.async_copy)

MODELS: dict[Any, Callable[..., Any]] = {
    gl.load: lambda program, *args, **kwargs: program.call(tl.load, *args, **kwargs),
    gl.store: lambda program, *args, **kwargs: program.call(tl.store, *args, **kwargs),
    gl.arange: _without_layout(tl.arange, 2),
    gl.full: _without_layout(tl.full, 3),
    gl.convert_layout: triton_builtins.unchanged,
    gl.set_auto_layout: triton_builtins.unchanged,
    gl.static_range: triton_builtins.static_range,
    gl.num_warps: lambda program: program.num_warps,
    getattr(gl, "barrier", None) or gl.thread_barrier: lambda program: None,
    gl.allocate_shared_memory: _allocate,
    **dict.fromkeys((cdna3.mfma, ampere.mma_v2), _matrix_product),
    **dict.fromkeys((rdna3.wmma, rdna4.wmma, gfx1250.wmma), _matrix_product),
    **dict.fromkeys((cdna4.mfma_scaled, gfx1250.wmma_scaled), triton_builtins.dot_scaled),
    cdna3.buffer_load: _buffer_load,
    cdna3.buffer_store: _buffer_store,
    cdna4.async_copy.buffer_load_to_shared: _buffer_copy,
    cdna4.async_copy.global_load_to_shared: _copy,
    cdna4.async_copy.load_shared_relaxed: lambda program, smem, layout: smem.load(),
    gfx1250.async_copy.global_to_shared: _copy,
    ampere.async_copy.async_copy_global_to_shared: _copy_or_zero,
    **{queue.commit_group: lambda program: program.copies.commit() for queue in _COPY_QUEUES},
    **{
        queue.wait_group: lambda program, num_outstanding=0: program.copies.wait(num_outstanding)
        for queue in _COPY_QUEUES
    },
    gfx1250.tdm.make_tensor_descriptor: _describe,
    gfx1250.tdm.async_load: _tdm_load,
    gfx1250.tdm.async_store: _tdm_store,
    gfx1250.tdm.async_wait: _tdm_wait,
}
