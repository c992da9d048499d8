"""Running jobs in forked processes, so that one that aborts or hangs takes no other with it."""

import multiprocessing
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

from rocmfx import messages


@dataclass(frozen=True)
class Crash:
    reason: str


def ending(exit_code: int) -> str:
    if exit_code < 0:
        return f"the process was ended by {signal.Signals(-exit_code).name}"
    return f"the process exited with status {exit_code}"


def run_each(
    jobs: Sequence[Callable[[], Any]], seconds: float, at_once: int = 1
) -> Iterator[tuple[int, Any]]:
    """Each job's index, and its result or a `Crash`, as they finish.

    A job can use the GPU only if this process has not.
    """
    context, waiting = multiprocessing.get_context("fork"), list(enumerate(jobs))[::-1]
    running: dict[Any, tuple[int, Any, float]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                (index, job), (reader, writer) = waiting.pop(), context.Pipe(duplex=False)
                process = context.Process(target=_work, args=(job, writer))
                process.start()
                writer.close()
                running[reader] = index, process, time.monotonic() + seconds
            ready = wait(list(running), timeout=1)
            for reader, (index, process, deadline) in list(running.items()):
                if reader in ready or time.monotonic() > deadline:
                    late = Crash(f"it did not finish in {seconds:g} s")
                    result = _receive(reader, process) if reader in ready else late
                    _end(running.pop(reader)[1])
                    yield index, result
    finally:
        for _, process, _ in running.values():
            _end(process)


def _work(job: Callable[[], Any], results: Connection) -> None:
    try:
        results.send(job())
    except Exception as error:
        results.send(Crash(messages.one_line(error)))


def _receive(reader: Connection, process: Any) -> Any:
    try:
        return reader.recv()
    except EOFError:
        process.join()
        return Crash(ending(process.exitcode))


def _end(process: Any) -> None:
    process.kill()
    process.join()
