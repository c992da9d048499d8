"""Rows in processes of their own, which compile side by side and take turns to time.

While one process times something, the others are stopped, so it has the GPU and the host to
itself. That holds for rocmfx's own measuring too. A process that crashes costs only its row.
"""

import contextlib
import math
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from rocmfx.bench import comparison
from rocmfx.checks import subprocesses, timing
from rocmfx.checks.subprocesses import Crash

_ASK, _DONE = "may I have the machine?", "I have finished with it"
_TURN_S = 60  # then the others go on, in case one of them holds a lock that is needed
_JOB_S, _EXIT_S = 1800, 5
_TRIP_S, _CALM_S, _DRAIN_S = 0.0005, 0.003, 1.0
_HOARD = 2**30


@dataclass(frozen=True)
class Job:
    run: Callable[[], Any]
    """It is pickled, and so is its result."""
    gib: float
    """At its peak. It may say that it needs less from some point on, with `needs_only`."""


@dataclass(frozen=True)
class _Needs:
    gib: float


@dataclass
class _Worker:
    process: Any
    pipe: Connection
    label: str = ""
    """That of its job; empty while it has none."""
    gib: float = 0.0
    deadline: float = math.inf

    def signal(self, number: int) -> None:
        """To the compilers that it has started too, once it has made its group."""
        for send in (os.killpg, os.kill):
            with contextlib.suppress(ProcessLookupError):
                return send(self.process.pid, number)

    def end(self) -> None:
        if self.process.is_alive():
            self.signal(signal.SIGKILL)
        self.process.join()
        self.pipe.close()


def run_each(
    jobs: Mapping[str, Job], at_once: int, gib: float, spoils: Callable[[Any], bool]
) -> Generator[tuple[str, Any], None, None]:
    """Each job's label, and its result or a `Crash`, as they finish.

    Jobs start in order, as far as they fit in `gib` together. A process takes no more of them
    after a result for which `spoils` holds.
    """
    waiting, workers = dict(jobs), list[_Worker]()
    try:
        while waiting or any(worker.label for worker in workers):
            _hand_out(waiting, workers, at_once, gib)
            busy = [worker for worker in workers if worker.label]
            ready = wait([worker.pipe for worker in busy], timeout=1)
            for worker in [x for x in busy if x.pipe in ready or time.monotonic() > x.deadline]:
                message = _receive(worker)
                if message == _ASK:
                    _give_turn(worker, workers)
                elif isinstance(message, _Needs):
                    worker.gib = min(worker.gib, message.gib)
                elif message != _DONE:
                    label, worker.label = worker.label, ""
                    if isinstance(message, Crash) or spoils(message):
                        workers.remove(worker)
                        worker.end()
                    yield label, message
        for worker in workers:  # which lets it clean up and exit
            worker.pipe.close()
        for worker in workers:
            worker.process.join(_EXIT_S)
    finally:
        for worker in workers:
            worker.end()


def _hand_out(waiting: dict[str, Job], workers: list[_Worker], at_once: int, gib: float) -> None:
    for label, job in list(waiting.items()):
        busy = [worker.gib for worker in workers if worker.label]
        if len(busy) < at_once and (not busy or sum(busy) + job.gib <= gib):
            if len(busy) == len(workers):
                workers.append(_start(shares=at_once > 1))
            worker = next(x for x in workers if not x.label)
            worker.label, worker.gib, worker.deadline = label, job.gib, time.monotonic() + _JOB_S
            with contextlib.suppress(OSError):  # it has died, which `_receive` will say
                worker.pipe.send(waiting.pop(label).run)


def _start(shares: bool) -> _Worker:
    context = multiprocessing.get_context("spawn")  # a fork could not use the GPU
    (ours, theirs), before = context.Pipe(), dict(os.environ)
    process = context.Process(target=_serve, args=(theirs, shares))
    if shares:  # else each would start a pool as large as the machine
        os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="1")
    try:
        process.start()
    finally:
        os.environ.clear()
        os.environ.update(before)
    theirs.close()
    return _Worker(process, ours)


def _receive(worker: _Worker) -> Any:
    try:
        if not worker.pipe.poll():
            return Crash(f"it did not finish in {_JOB_S} s")
        return worker.pipe.recv()
    except (EOFError, OSError):
        worker.process.join()
        return Crash(subprocesses.ending(worker.process.exitcode))


def _give_turn(holder: _Worker, workers: Sequence[_Worker]) -> None:
    others, began = [x for x in workers if x is not holder], time.monotonic()
    try:
        for worker in others:
            worker.signal(signal.SIGSTOP)
        with contextlib.suppress(OSError):
            holder.pipe.send(None)
            holder.pipe.poll(_TURN_S)
    finally:
        for worker in others:
            worker.signal(signal.SIGCONT)
            worker.deadline += time.monotonic() - began


@dataclass
class Turns:
    """This process's side."""

    pipe: Connection | None = None
    is_held: bool = False
    seconds: float = 0.0
    """For which it has held the machine."""
    disturbed: int = 0
    """The turns in which it did not have the machine to itself after all."""


turns = Turns()


def _serve(pipe: Connection, shares: bool) -> None:
    os.setpgid(0, 0)
    os.dup2(2, 1)  # standard output may be reserved for JSON
    if shares:
        turns.pipe = pipe
        timing.time_within(alone)
        comparison.memory_watchers.append(needs_only)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            pipe.send(pipe.recv()())


def needs_only(nbytes: int) -> None:
    """Leave the rest of this job's GPU memory to those that wait for some."""
    if turns.pipe is not None:
        turns.pipe.send(_Needs(nbytes / 2**30))


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Have the GPU and the host to this process. With no other workers it does nothing."""
    if turns.pipe is None or turns.is_held:
        yield
        return
    uses_gpu = torch.cuda.is_initialized()
    if uses_gpu:
        torch.cuda.synchronize()
    turns.pipe.send(_ASK)
    turns.pipe.recv()
    turns.is_held, began = True, time.monotonic()
    try:
        turns.disturbed += uses_gpu and not _gpu_falls_idle()
        yield
    finally:
        turns.pipe.send(_DONE)
        took = time.monotonic() - began
        turns.is_held, turns.seconds = False, turns.seconds + took
        turns.disturbed += took > _TURN_S
    if uses_gpu and torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > _HOARD:
        torch.cuda.empty_cache()


def _gpu_falls_idle() -> bool:
    """Wait for what the stopped processes had queued.

    While any of it is left, a kernel of ours waits for their time slice, a millisecond or more.
    """
    flag = torch.empty(1, device="cuda")
    began = calm_since = now = time.perf_counter()
    while now - calm_since < _CALM_S:
        if now - began > _DRAIN_S:
            return False
        flag.zero_()
        torch.cuda.synchronize()
        before, now = now, time.perf_counter()
        if now - before > _TRIP_S:
            calm_since = now
    return True
