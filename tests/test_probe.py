"""An aiter that exits, hangs, fails to import or computes wrongly costs its own kernels alone."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import rocmfx
from rocmfx.selection import aiter_probe, cache
from tests.support import applied, check, normal

FAULTS = {
    "import os; os._exit(1)": "the process exited with status 1",
    "import os\ndef hipb_mm(**given): os.abort()": "the process was ended by SIGABRT",
    "raise RuntimeError('no ROCm')": "aiter failed to import (RuntimeError: no ROCm)",
    "right = hipb_mm\ndef hipb_mm(**given): return right(**given) * 1.1": "WrongResult: error 0.1",
    "del hipb_mm": "this build of aiter has no hipb_mm",
}


@pytest.fixture
def aiter_with(tmp_path, install_aiter):
    """A function that installs the stand-in with more code at the end of its `__init__.py`."""

    def install(code):
        shutil.copytree(Path(__file__).parent / "stand_in", tmp_path / "site")
        with (tmp_path / "site" / "aiter" / "__init__.py").open("a") as file:
            file.write(f"\n{code}\n")
        install_aiter(tmp_path / "site")

    return install


def compile_a_layer(**options):
    torch.compiler.reset()
    rocmfx.reset()
    check(nn.Linear(64, 64, dtype=torch.bfloat16), normal(3, 64), **options)
    return applied("linear")


@pytest.mark.parametrize("code", FAULTS, ids=["exit", "abort", "import", "wrong", "missing"])
def test_a_faulty_aiter_is_never_imported_here(aiter_with, code):
    aiter_with(code)
    assert compile_a_layer() == ["triton.linear"]
    assert FAULTS[code] in str(rocmfx.report()) and "aiter" not in sys.modules


def test_a_probe_that_hangs_is_ended(aiter_with, monkeypatch):
    aiter_with("import time; time.sleep(600)")
    monkeypatch.setattr(aiter_probe, "TIMEOUT_S", 2)
    assert compile_a_layer() == ["triton.linear"]
    assert "did not finish in 2 s" in str(rocmfx.report())


def test_one_failure_turns_off_one_kernel_and_verdicts_are_remembered(aiter_with, monkeypatch):
    aiter_with("def hipb_mm(**given): raise SystemExit(1)")
    for _ in range(2):
        assert compile_a_layer(emulate="gfx942") == ["triton.linear"]
        assert compile_a_layer(emulate="gfx950") == ["aiter.gemm_a16w16_asm"]
        cache._in_memory.clear()  # as in a new process, which must not probe again
        aiter_probe._usable.clear()
        monkeypatch.setattr(aiter_probe, "_run", None)


def test_the_unrelated_package_of_the_same_name_is_not_run(tmp_path, install_aiter):
    (tmp_path / "aiter").mkdir()
    (tmp_path / "aiter" / "__init__.py").write_text("raise SystemExit('this must not be imported')")
    install_aiter(tmp_path)
    assert compile_a_layer() == ["triton.linear"]
    assert "is not AMD's: uninstall it" in str(rocmfx.report())
