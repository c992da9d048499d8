"""CPU models of Gluon's operations for Hopper: warp partitions, barriers, TMA and `wgmma`.

Partitions are threads that take turns: one runs until it waits on a barrier, and a deadlock is a
fault. A copy lands when its barrier is awaited, and a product reads its operands when it is.
"""

from __future__ import annotations

import collections
import contextvars
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import triton.language as tl

from rocmfx._triton.gluon_language import gl, hopper, mbarrier, tma
from rocmfx._triton.interpreter.builder import KernelFault, tile
from rocmfx._triton.interpreter.gluon_builtins import Descriptor, Queue, Shared
from rocmfx._triton.interpreter.triton_builtins import integer

if TYPE_CHECKING:
    from rocmfx._triton.interpreter.program import Program


@dataclass(eq=False)
class _Barrier:
    arrivals: int  # that complete a phase
    arrived: int = 0
    owed_bytes: int = 0
    phase: int = 0
    copies: Queue = field(default_factory=Queue)

    def note(self, arrivals: int, owed_bytes: int) -> None:
        self.arrived += arrivals
        self.owed_bytes += owed_bytes
        if self.arrived == self.arrivals and not self.owed_bytes:
            self.arrived, self.phase = 0, self.phase ^ 1
            self.copies.commit()


@dataclass(eq=False)
class _Product:
    operands: tuple[Any, ...]
    result: tl.tensor | None = None


class Team:
    """The partitions of one workgroup, and what they share."""

    def __init__(self) -> None:
        self.barriers: dict[int, _Barrier] = {}
        self.products: dict[int, list[_Product]] = collections.defaultdict(list)
        self._turn = threading.Condition()
        self._awaited: dict[int, Callable[[], bool]] = {}
        self._running = 1
        self._errors: list[BaseException] = []

    def run(self, partitions: Sequence[Callable[[], Any]]) -> None:
        def serve(partition: Callable[[], Any]) -> None:
            with self._turn:
                try:
                    partition()
                except BaseException as error:
                    self._errors.append(error)
                self._running -= 1
                self._turn.notify_all()

        self._running = len(partitions)
        threads = [
            threading.Thread(target=contextvars.copy_context().run, args=(serve, partition))
            for partition in partitions
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        self._running = 1
        if self._errors:
            raise self._errors[0]

    def wait(self, is_ready: Callable[[], bool]) -> None:
        with self._turn:
            self._awaited[threading.get_ident()] = is_ready
            while not is_ready():
                stuck = sum(not ready() for ready in self._awaited.values())
                if self._errors or stuck >= self._running:
                    raise KernelFault("every partition is waiting on a barrier")
                self._turn.notify_all()
                self._turn.wait()
            del self._awaited[threading.get_ident()]


def _barrier(program: Program, word: Shared) -> _Barrier:
    if word.data.ctypes.data not in program.team.barriers:
        raise KernelFault("a barrier was used before it was initialised")
    return program.team.barriers[word.data.ctypes.data]


def _init(program: Program, word: Shared, count: int) -> None:
    program.team.barriers[word.data.ctypes.data] = _Barrier(count)


def _wait(program: Program, word: Shared, phase: Any) -> None:
    barrier = _barrier(program, word)
    program.team.wait(lambda: barrier.phase != integer(phase))
    barrier.copies.wait(0)


def _copy(
    program: Program, source: Descriptor, offsets: Sequence[Any], word: Shared, dest: Shared
) -> None:
    dest.store(program.call(tl.load, *source.block(program, offsets), 0.0))
    barrier = _barrier(program, word)
    barrier.copies.start(dest)
    barrier.note(0, -dest.data.nbytes)


def _start_product(
    program: Program, a: Any, b: Shared, acc: Any, use_acc: bool = True, is_async: bool = False
) -> Any:
    product = _Product((a, b, acc if use_acc else program.call(tl.zeros_like, acc)))
    program.team.products[threading.get_ident()].append(product)
    return product if is_async else _await_products(program, 0, [product])


def _await_products(program: Program, num_outstanding: int, deps: Sequence[Any]) -> Any:
    started = program.team.products[threading.get_ident()]
    while len(started) > num_outstanding:
        product = started.pop(0)
        operands = [(x.load() if isinstance(x, Shared) else x).handle for x in product.operands]
        product.result = tile(program.semantic.builder.create_dot(*operands))
    results = tuple(x.result if isinstance(x, _Product) else x for x in deps)
    if any(result is None for result in results):
        raise KernelFault("a product was read before the wait that covers it")
    return results if len(results) > 1 else results[0]


def _specialise(program: Program, partitions: Sequence[Any], *resources: Any) -> None:
    def bound(function: Any, args: Sequence[Any]) -> Callable[[], Any]:
        def partition() -> None:
            with np.errstate(all="ignore"):
                program.call(function, *args)

        return partition

    program.team.run([bound(*partition) for partition in partitions])


MODELS: dict[Any, Callable[..., Any]] = {
    gl.warp_specialize: _specialise,
    hopper.fence_async_shared: lambda program: None,
    hopper.warpgroup_mma: _start_product,
    hopper.warpgroup_mma_wait: _await_products,
    mbarrier.init: _init,
    mbarrier.wait: _wait,
    mbarrier.arrive: lambda program, word: _barrier(program, word).note(1, 0),
    mbarrier.expect: lambda program, word, nbytes: _barrier(program, word).note(1, nbytes),
    tma.async_copy_global_to_shared: _copy,
}
