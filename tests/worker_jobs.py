"""Jobs for the benchmarks' worker processes, which import this module to find them."""

import os
import signal
import time

from rocmfx.bench.suite import workers


def ticking(folder):
    workers.needs_only(4 * 2**30)
    with (folder / "ticks").open("wb", buffering=0) as ticks:
        while not (folder / "done").exists():
            ticks.write(b".")
            time.sleep(0.002)
    return os.getpid()


def counting_ticks(folder):
    """Those of the other process in a turn, and then outside one."""

    def count():
        time.sleep(0.05)
        before = (folder / "ticks").stat().st_size
        time.sleep(0.5)
        return (folder / "ticks").stat().st_size - before

    while not (folder / "ticks").exists():
        time.sleep(0.01)
    with workers.alone():
        alone = count()
    together = count()
    (folder / "done").touch()
    return alone, together


def dying_in_a_turn():
    with workers.alone():
        os.kill(os.getpid(), signal.SIGKILL)
