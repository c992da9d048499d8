"""An aiter that exits, hangs, fails to import or computes wrongly costs its own kernels alone."""

import importlib
import importlib.util
import signal
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rocmfx
from rocmfx.checks import subprocesses
from rocmfx.checks.subprocesses import Transcript
from rocmfx.kernels import aiter_library
from rocmfx.selection import aiter_probe, cache
from tests.support import applied, check, normal, refused

FAULTS = {
    "import os; os._exit(1)": "the process exited with status 1",
    "import os\ndef hipb_mm(**given): os.abort()": "the process was ended by SIGABRT",
    "raise RuntimeError('no ROCm')": "aiter failed to import (RuntimeError: no ROCm)",
    "right = hipb_mm\ndef hipb_mm(**given): return right(**given) * 1.1": "WrongResult: error 0.1",
    "del hipb_mm": "this build of aiter has no hipb_mm",
}


def compile_a_layer(dtype=torch.bfloat16, **options):
    torch.compiler.reset()
    rocmfx.reset()
    check(nn.Linear(64, 64, dtype=dtype), normal(3, 64, dtype=dtype), **options)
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
    assert "did not finish in 2 s (to try again, start a new process)" in str(rocmfx.report())


def as_in_a_new_process():
    cache._in_memory.clear()
    aiter_probe._passed.clear()


@pytest.mark.parametrize(
    ("transcript", "lasts"),
    [
        (Transcript([], None), False),
        (Transcript([], -signal.SIGKILL), False),
        (Transcript(["Hip error: 'out of memory'"], 1), False),
        (Transcript(["hipBLAS error: 'HIPBLAS_STATUS_INVALID_VALUE'"], 1), True),
    ],
    ids=["timeout", "killed", "full", "fault"],
)
def test_only_a_fault_of_aiters_outlasts_the_process(aiter_with, monkeypatch, transcript, lasts):
    aiter_with()
    runs = []
    monkeypatch.setattr(subprocesses, "run_afresh", lambda *job: runs.append(job) or transcript)
    for dtype in (torch.bfloat16, torch.float16):  # an import that fails is not tried for each
        assert compile_a_layer(dtype) == ["triton.linear"]
    assert len(runs) == 1
    as_in_a_new_process()
    compile_a_layer()
    assert len(runs) == (1 if lasts else 2)


def test_a_verdict_holds_only_for_aiters_switches(aiter_with, forked_probes, monkeypatch):
    aiter_with("import os\nif os.environ.get('AITER_TRITON_ONLY'): del hipb_mm")
    monkeypatch.setenv("AITER_TRITON_ONLY", "1")
    assert compile_a_layer() == ["triton.linear"]
    monkeypatch.delenv("AITER_TRITON_ONLY")
    assert compile_a_layer() == ["aiter.hipb_mm"]


def test_one_failure_turns_off_one_kernel_and_verdicts_are_remembered(
    aiter_with, forked_probes, monkeypatch
):
    aiter_with("def hipb_mm(**given): raise SystemExit(1)")
    for _ in range(2):
        assert compile_a_layer(emulate="gfx942") == ["triton.linear"]
        assert compile_a_layer(emulate="gfx950") == ["aiter.gemm_a16w16_asm"]
        as_in_a_new_process()  # which must not probe again
        monkeypatch.setattr(aiter_probe, "_run", None)


def test_the_unrelated_package_of_the_same_name_is_not_run(tmp_path, install_aiter):
    (tmp_path / "aiter").mkdir()
    (tmp_path / "aiter" / "__init__.py").write_text("raise SystemExit('this must not be imported')")
    install_aiter(tmp_path)
    assert compile_a_layer() == ["triton.linear"]
    assert "is not AMD's: uninstall it" in str(rocmfx.report())


def test_a_clone_that_hides_the_package_is_named(tmp_path, install_aiter):
    (tmp_path / "aiter" / "aiter").mkdir(parents=True)
    install_aiter(tmp_path)
    if importlib.util.find_spec("aiter").origin:
        pytest.skip("an installed aiter comes before a plain folder")
    assert compile_a_layer() == ["triton.linear"]
    assert f"only the folder {tmp_path / 'aiter'}: run from elsewhere" in str(rocmfx.report())


def attention_and_a_layer():
    class Block(nn.Linear):
        def forward(self, x):
            return super().forward(F.scaled_dot_product_attention(x, x, x))

    return Block(64, 64, dtype=torch.bfloat16), normal(1, 2, 24, 64)


def test_a_compile_imports_and_builds_nothing_before_a_probe_has(aiter_with):
    log = aiter_with()
    check(*attention_and_a_layer())
    assert applied("attention") + applied("linear") == ["aiter.flash_attn_func", "aiter.hipb_mm"]
    assert len(log.here()) == 3 and log.unprobed() == []


def test_explain_never_imports_aiter(aiter_with):
    log = aiter_with()
    report = rocmfx.explain(*attention_and_a_layer(), target="gfx942", options={"select": "force"})
    assert applied("attention", report) == ["aiter.flash_attn_func"] and log.events() == []


def test_emulating_beside_a_real_aiter_gives_it_no_cpu_tensors(aiter_with, monkeypatch):
    why_not_on = aiter_library.why_not_on
    log = aiter_with()
    monkeypatch.setattr(aiter_library, "why_not_on", why_not_on)
    monkeypatch.setattr(aiter_library, "torch", SimpleNamespace(version=SimpleNamespace(hip="7.2")))
    assert compile_a_layer() == ["triton.linear"]
    assert "aiter's kernels need tensors on the GPU" in str(rocmfx.report())
    rocmfx.apply_swizzle(nn.Linear(1024, 1024, dtype=torch.bfloat16))(normal(3, 1024))
    assert log.events() == []


def test_importing_aiter_leaves_dynamos_setting_as_the_user_made_it(aiter_with):
    aiter_with()
    with torch._dynamo.config.patch(ignore_logger_methods={print}):
        assert aiter_library.why_missing("hipb_mm") is None
        assert torch._dynamo.config.ignore_logger_methods == {print}
        importlib.reload(sys.modules["aiter"])  # as the stand-in would have left it
        assert print not in torch._dynamo.config.ignore_logger_methods


def test_measuring_lists_no_solutions_before_a_probe_has(aiter_with, forked_probes, stopwatch):
    aiter_with("import os\ndef hipb_findallsols(**given): os._exit(1)")
    layer, x = nn.Linear(1024, 1024, dtype=torch.bfloat16), normal(3, 1024)
    check(layer, x, select="measure", providers="aiter")
    assert "for bf16, a bias, a listed solution: the process exited" in refused("linear")[0]
    assert "aiter" not in sys.modules
    assert compile_a_layer() == ["aiter.hipb_mm"]  # which needs no list


def test_the_probe_runs_a_solution_by_its_index(aiter_with, forked_probes, stopwatch):
    aiter_with("ops.gemm.SOLUTIONS.clear()\ndef hipb_findallsols(**given): return [9]")
    layer, x = nn.Linear(1024, 1024, dtype=torch.bfloat16), normal(3, 1024)
    check(layer, x, select="measure", providers="aiter")
    assert "its probe failed with RuntimeError: the real library does not" in refused("linear")[0]
