"""A job that is stopped gets to remove its lock file, as a build of aiter's must."""

import functools
import os
import signal
import threading
import time

import pytest

from rocmfx.checks import subprocesses

BUILD = """
import pathlib, time
lock = pathlib.Path(folder, "lock")
try:
    lock.touch()
    pathlib.Path(folder, "began").touch()
    time.sleep(600)
finally:
    time.sleep(tidying)
    lock.unlink()
"""

RUNNERS = {
    "fork": lambda job, seconds: next(subprocesses.run_each([job], seconds))[1].reason,
    "afresh": lambda job, seconds: subprocesses.run_afresh(job, seconds).exit_code,
}
LATE = {"fork": "it did not finish in 3 s", "afresh": None}


def build(folder, tidying=0.3):
    return functools.partial(exec, BUILD, {"folder": str(folder), "tidying": tidying})


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_job_that_runs_out_of_time_cleans_up(runner, tmp_path):
    assert RUNNERS[runner](build(tmp_path), seconds=3) == LATE[runner]
    assert (tmp_path / "began").exists() and not (tmp_path / "lock").exists()


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_job_that_will_not_stop_is_killed(runner, tmp_path, monkeypatch):
    monkeypatch.setattr(subprocesses, "GRACE_S", 0.2)
    assert RUNNERS[runner](build(tmp_path, tidying=600), seconds=3) == LATE[runner]
    assert (tmp_path / "lock").exists()


@pytest.mark.parametrize("runner", RUNNERS)
def test_ctrl_c_lets_a_job_clean_up(runner, tmp_path):
    def press():
        while not (tmp_path / "began").exists():
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)  # SIGINT may be ignored
    threading.Thread(target=press, daemon=True).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            RUNNERS[runner](build(tmp_path), seconds=60)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert (tmp_path / "began").exists() and not (tmp_path / "lock").exists()
