"""Running jobs in other processes, so that one that aborts or hangs takes no other with it.

A job that has to stop is interrupted first, and killed only if it goes on. aiter holds a lock file
while it builds, and if that is left behind, later users of aiter may wait for it for ever.
"""

import contextlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from rocmfx import messages

GRACE_S = 10
"""How long an interrupted job has to clean up."""

# `-c` puts the working directory on the path, where it could hide a package that the parent sees.
_START = f"""
import sys
sys.path[:] = filter(None, sys.path)
from {__name__} import _work_afresh
_work_afresh()
"""


@dataclass(frozen=True)
class Crash:
    reason: str


class Transcript(NamedTuple):
    lines: list[str]
    """All that the process printed."""
    exit_code: int | None
    """None if it ran out of time."""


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
                if reader in ready:
                    result = _receive(reader, process)
                    _kill(process)
                elif time.monotonic() > deadline:
                    result = Crash(f"it did not finish in {seconds:g} s")
                    _stop([process])
                else:
                    continue
                del running[reader]
                yield index, result
    finally:
        _stop([process for _, process, _ in running.values()])


def run_afresh(job: Callable[[], object], seconds: float) -> Transcript:
    """Run a job that can be pickled in a new interpreter, where it can always use the GPU."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            [sys.executable, "-c", _START],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that its compilers can be ended with it
        )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(pickle.dumps(job), timeout=seconds)
        finally:
            if (exit_code := process.poll()) is None:
                _stop_session(process)
        output.seek(0)
        return Transcript(output.read().splitlines(), exit_code)


def _work_afresh() -> None:
    _raise_on_first_interrupt()
    pickle.load(sys.stdin.buffer)()


def _work(job: Callable[[], Any], results: Connection) -> None:
    _raise_on_first_interrupt()
    try:
        results.send(job())
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)  # with no traceback
    except Exception as error:
        results.send(Crash(messages.one_line(error)))


def _raise_on_first_interrupt() -> None:
    """Ctrl-C arrives from the terminal and again from the parent. The second must spoil nothing."""

    def interrupt(*unused: object) -> None:
        signal.signal(signal.SIGINT, lambda *unused: None)
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)


def _receive(reader: Connection, process: Any) -> Any:
    try:
        return reader.recv()
    except EOFError:
        process.join()
        return Crash(ending(process.exitcode))


def _stop(processes: Collection[Any]) -> None:
    try:
        for process in processes:
            if process.is_alive():
                os.kill(process.pid, signal.SIGINT)
        deadline = time.monotonic() + GRACE_S
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
    finally:
        for process in processes:
            _kill(process)


def _stop_session(process: subprocess.Popen[bytes]) -> None:
    try:
        with contextlib.suppress(subprocess.TimeoutExpired, ProcessLookupError):
            os.killpg(process.pid, signal.SIGINT)
            process.wait(GRACE_S)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _kill(process: Any) -> None:
    process.kill()
    process.join()
