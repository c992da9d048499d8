import errno
import json
import multiprocessing
import random
import time
import warnings
from pathlib import Path

import pytest

from rocmfx.checks.timing import Timing
from rocmfx.selection import cache
from rocmfx.selection.cache import MeasurementCache

OUTCOMES = {"inductor": Timing(9.5, 0.25, 20.0), "triton.x[1, 2]": "it failed its check"}


def store(folder, key="k", outcomes=OUTCOMES):
    MeasurementCache(folder).store(key, outcomes, lambda outcome: True)


def load(folder, key="k"):
    """As another process would."""
    cache._in_memory.clear()
    return MeasurementCache(folder).load(key)


def test_a_file_of_format_1_opens_whole(tmp_path):
    (tmp_path / "measurements").mkdir()
    stored = (Path(__file__).parent / "data" / "measurement_v1.json").read_bytes()
    (tmp_path / "measurements" / "k.json").write_bytes(stored)
    assert load(tmp_path) == OUTCOMES


DAMAGE = {
    "empty": lambda text: "",
    "cut short": lambda text: text[: len(text) // 2],
    "a changed time": lambda text: text.replace("9.5", "1.5"),
    "another problem's": lambda text: text.replace('"k"', '"j"'),
    "another shape": lambda text: "[1, 2]",
    "binary": lambda text: "\x80\x04\x95",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_costs_one_warning_and_is_replaced(tmp_path, damage):
    store(tmp_path)
    (path,) = tmp_path.rglob("*.json")
    path.write_text(DAMAGE[damage](path.read_text()), encoding="latin-1")
    with pytest.warns(UserWarning, match="cannot be used") as caught:
        assert load(tmp_path) == load(tmp_path) == {}
    assert len(caught) == 1
    store(tmp_path)
    assert load(tmp_path) == OUTCOMES


def test_a_newer_file_is_neither_trusted_nor_overwritten(tmp_path):
    store(tmp_path)
    (path,) = tmp_path.rglob("*.json")
    path.write_text(newer := json.dumps(json.loads(path.read_text()) | {"version": 2}))
    with pytest.warns(UserWarning, match="version 2"):
        assert load(tmp_path) == {}
    store(tmp_path)
    assert path.read_text() == newer


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_a_folder_that_takes_no_writes_costs_one_warning(tmp_path, monkeypatch, number):
    def refuse(path, *args, **kwargs):
        path.touch()
        raise OSError(number, "refused")

    monkeypatch.setattr(Path, "write_text", refuse)
    with pytest.warns(UserWarning, match="cannot be written") as caught:
        store(tmp_path, "a")
        store(tmp_path, "b")
    assert len(caught) == 1 and not any((tmp_path / "measurements").iterdir())
    assert MeasurementCache(tmp_path).load("a") == OUTCOMES  # this process still knows


def outcomes_of(key):
    return {f"kernel {i}": Timing(key, i, 0.0) for i in range(200)}


def keep_writing(folder, seed):
    for key in random.Random(seed).choices(range(12), k=60 if seed < 4 else 10**5):
        store(folder, str(key), outcomes_of(key))


def test_eight_writers_some_killed_leave_the_cache_whole(tmp_path):
    context = multiprocessing.get_context("fork")
    writers = [context.Process(target=keep_writing, args=(tmp_path, seed)) for seed in range(8)]
    for writer in writers:
        writer.start()
    for writer in writers[4:]:
        time.sleep(0.1)
        writer.kill()
    for writer in writers:
        writer.join()
    assert [writer.exitcode for writer in writers] == [0] * 4 + [-9] * 4
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert all(load(tmp_path, str(key)) == outcomes_of(key) for key in range(12))
