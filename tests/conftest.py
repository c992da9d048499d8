import dataclasses
import os
import sys
import types
from pathlib import Path

import pytest
import torch

import rocmfx
from rocmfx._torch import inductor
from rocmfx.checks import timing
from rocmfx.kernels import aiter_library, registry
from rocmfx.problems.linear import Linear
from rocmfx.selection import aiter_probe
from rocmfx.selection.time_site import Measurer

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _fresh_start(monkeypatch, tmp_path):
    """Seeded, without gradients, and with nothing compiled, reported or remembered."""
    for variable in [name for name in os.environ if name.startswith("ROCMFX_")]:
        monkeypatch.delenv(variable)
    monkeypatch.setenv("ROCMFX_CACHE_DIR", str(tmp_path / "choices"))
    torch.manual_seed(0)
    torch.compiler.reset()
    rocmfx.reset()
    with torch.no_grad():
        yield


def _forget_aiter():
    for name in [name for name in sys.modules if name.partition(".")[0] == "aiter"]:
        del sys.modules[name]
    aiter_library.forget()


@pytest.fixture
def install_aiter(monkeypatch):
    """A function that makes the `aiter` package inside a folder the installed one."""

    def install(folder):
        monkeypatch.syspath_prepend(folder)
        _forget_aiter()

    yield install
    _forget_aiter()


@pytest.fixture
def aiter(install_aiter, monkeypatch):
    """The strict stand-in for aiter, newly imported, and taken to have passed its probes."""
    monkeypatch.setattr(aiter_probe, "_run", lambda *args: "passed")
    install_aiter(Path(__file__).parent / "stand_in")
    import aiter

    return aiter


@pytest.fixture
def offer(monkeypatch):
    """A function that makes these the only kernels for a kind of problem."""

    def offer(*kernels, problem=Linear):
        operations = [
            dataclasses.replace(x, kernels=kernels) if x.problem is problem else x
            for x in registry.OPERATIONS
        ]
        monkeypatch.setattr(registry, "OPERATIONS", operations)

    return offer


@pytest.fixture
def stopwatch(monkeypatch):
    """Lets `select="measure"` run on a CPU: calls are made, and `times()` says what each took.

    By default the first thing timed, which is the original, is the slowest.
    """
    watch = types.SimpleNamespace(
        count=0, host=0.0, times=lambda: 100.0 if watch.count == 1 else 50.0
    )

    def time_calls(calls):
        calls[0]()
        watch.count += 1
        return timing.Timing(watch.times(), 0.0, watch.host if watch.count > 1 else 0.0)

    monkeypatch.setattr(timing, "time_calls", time_calls)
    monkeypatch.setattr(timing, "cold_copies", lambda nbytes, device: 2)
    monkeypatch.setattr(inductor, "compile_aside", lambda module, inputs, settings: module)
    monkeypatch.setattr(Measurer, "can_measure", staticmethod(lambda device: True))
    return watch
