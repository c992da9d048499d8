import dataclasses
import gc
import os
import shutil
import sys
import types

import pytest
import torch
import torch._dynamo.guards

import rocmfx
from rocmfx._torch import inductor
from rocmfx.checks import subprocesses, timing
from rocmfx.kernels import aiter_library, registry
from rocmfx.problems.linear import Linear
from rocmfx.runtime import packs
from rocmfx.selection import aiter_probe
from rocmfx.selection.time_site import Measurer
from tests import stand_ins
from tests.rocm import pretend

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

# After each compile, Dynamo flushes the CPU's caches to time its guards, for a log.
torch._dynamo.guards.profile_guard_manager = lambda *unused: 0.0


def pytest_collection_modifyitems(items):
    """Start with the files whose tests take a minute each, or one worker would end alone."""
    longest = ("test_amd.py", "test_distributed.py", "test_end_to_end.py", "test_examples.py")
    items.sort(key=lambda item: item.path.name not in longest)


def pytest_collection_finish():
    """Spare the garbage collector what has been imported, and most of its runs."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="module")
def _set_survivors_aside():
    """Imports and torch's caches outlive their tests, and would slow each later collection."""
    torch.compiler.reset()
    rocmfx.reset()
    gc.collect()
    if not packs.total_bytes():  # a frozen pack might never be freed, and tests count them
        gc.freeze()


@pytest.fixture(autouse=True)
def _fresh_start(monkeypatch, tmp_path):
    """Seeded, without gradients, and with nothing compiled, reported or remembered."""
    for variable in [name for name in os.environ if name.startswith("ROCMFX_")]:
        monkeypatch.delenv(variable)
    monkeypatch.setenv("ROCMFX_CACHE_DIR", str(tmp_path / "choices"))
    monkeypatch.setenv("ROCMFX_STORE_GRAPHS", "off")  # tests change rocmfx between compiles
    torch.manual_seed(0)
    torch.compiler.reset()
    rocmfx.reset()
    with torch.no_grad():
        yield


@pytest.fixture
def install_aiter(monkeypatch):
    """A function that makes the `aiter` package inside a folder the installed one."""

    def install(folder=stand_ins.FOLDER):
        monkeypatch.syspath_prepend(folder)
        stand_ins.forget_aiter()

    if torch.version.hip:  # unlike the real library, a stand-in takes CPU tensors
        monkeypatch.setattr(aiter_library, "why_not_on", lambda device: None)
    yield install
    stand_ins.forget_aiter()


@pytest.fixture
def aiter(install_aiter, monkeypatch):
    """The strict stand-in for aiter, newly imported, and taken to have passed its probes."""
    monkeypatch.setattr(aiter_probe, "_run", lambda probe: (True, "passed"))
    install_aiter()
    assert aiter_library.why_not_importable() is None
    return sys.modules["aiter"]


@pytest.fixture
def aiter_with(tmp_path, install_aiter, monkeypatch):
    """A function that installs the stand-in, with more code at the end of its `__init__.py`.

    It imports nothing, and returns the log of what each process goes on to do with aiter.
    """

    def install(code=""):
        shutil.copytree(stand_ins.FOLDER, tmp_path / "site")
        with (tmp_path / "site" / "aiter" / "__init__.py").open("a") as file:
            file.write(f"\n{code}\n")
        install_aiter(tmp_path / "site")
        monkeypatch.setenv("AITER_STAND_IN_LOG", str(tmp_path / "aiter.log"))
        return stand_ins.Log(tmp_path / "aiter.log")

    return install


@pytest.fixture
def forked_probes(monkeypatch):
    """Probes run in a fork, which spares seconds of imports. Lists the variant of each."""
    variants = []

    def run(probe):
        def afresh():
            torch.set_num_threads(1)
            stand_ins.forget_aiter()
            return aiter_probe._verdict(probe)

        variants.append(str(probe.variant))
        ((_, verdict),) = subprocesses.run_each([afresh], seconds=300)
        return True, getattr(verdict, "reason", verdict)

    if torch.cuda.is_available():
        pytest.skip("a fork cannot use this machine's GPU, which the stand-in would open")
    monkeypatch.setattr(aiter_probe, "_run", run)
    return variants


@pytest.fixture
def rocm(monkeypatch):
    """Makes torch say that it is a ROCm build with one GPU, and returns that GPU."""
    if torch.cuda.is_available():
        pytest.skip("this machine has a real GPU")
    yield pretend.install(monkeypatch.setattr)
    gc.collect()  # a pack waits for its GPU as it is freed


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
def repacks(monkeypatch):
    """A list that gains an entry each time that a pack is made."""
    made, make = [], packs._make
    monkeypatch.setattr(packs, "_make", lambda *args: made.append(1) or make(*args))
    return made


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
