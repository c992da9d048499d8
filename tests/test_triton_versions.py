"""With an older Triton, the kernels that it cannot build decline, and the rest still work."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from rocmfx import _triton, targets
from rocmfx._triton.absent import ABSENT
from rocmfx.checks import gate

# The installed Triton, under an older number and without the modules that such a one lacks.
SCRIPT = """
import json, sys, torch, torch._dynamo, triton
import torch.nn.functional as F
triton.__version__, *missing = sys.argv[1:]
sys.modules.update(dict.fromkeys(missing))
import rocmfx
from rocmfx import targets
from rocmfx.checks import verify
from tests.support import check, normal

with torch.no_grad():
    q = normal(1, 2, 20, 32)
    check(lambda q: F.scaled_dot_product_attention(q, q, q), q, providers=["gluon", "triton"])
    codes, _ = rocmfx.quantize_mxfp4(q)
(decision,) = rocmfx.report().decisions
refusals = {
    kernel.name: [
        kernel.refusal(problem, target)
        for problem in operation.examples(torch.device("meta"))
        for target in targets.TARGETS.values()
    ]
    for operation, kernel in verify.all_kernels()
    if kernel.provider in ("gluon", "triton")
}
print(json.dumps([decision.kernel, decision.reason, refusals]))
"""


def run_with(version, *missing):
    done = subprocess.run([sys.executable, "-c", SCRIPT, version, *missing], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


def asks_for(version, reasons):
    return all(reasons) and any(f"needs Triton {version}, and" in reason for reason in reasons)


@pytest.mark.skipif(_triton.VERSION < (3, 5), reason="it interprets a kernel")
def test_triton_3_5_runs_all_but_gluon_and_experts():
    kernel, reason, refusals = run_with("3.5.1")
    assert kernel == "triton.attention"
    assert "needs Triton 3.6, and this is 3.5.1: update Triton" in reason
    for name, reasons in refusals.items():
        declines = name.startswith(("gluon", "triton.experts", "triton.route"))
        assert asks_for("3.6", reasons) if declines else None in reasons, name


def test_an_older_triton_runs_none():
    missing = (
        "triton.experimental.gluon",
        "triton.language.extra.cuda",
        "triton.runtime.interpreter",
    )
    kernel, reason, refusals = run_with("3.2.0", *missing)
    assert kernel is None and "needs Triton 3.5, and this is 3.2.0: update Triton" in reason
    assert all(asks_for("3.5", x) or asks_for("3.6", x) for x in refusals.values())


def test_kernels_import_triton_only_through_the_modules_that_allow_for_its_age():
    files = list((Path(__file__).parents[1] / "rocmfx" / "kernels").rglob("*.py"))
    direct = [x.name for x in files if re.search(r"^(import|from) triton", x.read_text(), re.M)]
    assert files and direct == []


def test_multiplies_and_adds_fuse_whatever_tritons_default_is(monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    target = targets.named("gfx942")
    kernel, problem, tile = next(x for x in gate.cases(target, True) if "route" in x[0].name)
    with _triton.cross_compiling(target) as compiled:
        kernel.apply(problem, (), target, tile)
    assert compiled and all(x.metadata.enable_fp_fusion for x in compiled)


def test_launching_with_an_older_triton_says_so(monkeypatch):
    monkeypatch.setattr(_triton, "VERSION", (3, 2))
    with pytest.raises(RuntimeError, match=r"launching a kernel needs Triton 3\.5"):
        _triton.launch(ABSENT, (1,))
