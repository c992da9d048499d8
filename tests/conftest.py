import os
import sys
from pathlib import Path

import pytest
import torch

import rocmfx
from rocmfx.kernels import aiter_library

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
def aiter(install_aiter):
    """The strict stand-in for aiter, newly imported."""
    install_aiter(Path(__file__).parent / "stand_in")
    import aiter

    return aiter
