"""The gate on AMD machine code, for each kernel's default tiles. `rocmfx kernels` sweeps all."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rocmfx import _triton, targets, verify
from rocmfx.cli import kernels
from rocmfx.kernels.linear.examples import random_linear
from rocmfx.kernels.linear.tiles import GemmTile
from rocmfx.kernels.linear.triton_kernel import InPlaceLinear

ROOT = Path(__file__).parents[1]
AMD = [name for name, target in targets.TARGETS.items() if target.vendor == "amd"]
WIDE_LOAD = r"load\w*_(dwordx4|b128)|tensor_load"


def has(instructions, pattern):
    return any(re.search(pattern, mnemonic) for mnemonic in instructions)


@pytest.mark.parametrize("target", AMD)
def test_machine_code(target):
    command = sys.executable, "-m", "rocmfx", "kernels", "--target", target, "--defaults", "--json"
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    records = json.loads(done.stdout)
    assert all(
        x["spills"] == 0 and x["lds_bytes"] <= targets.named(target).shared_bytes for x in records
    )

    def using(pattern):
        return {x["kernel"] for x in records if has(x["instructions"], pattern)}

    names = {x["kernel"] for x in records}
    on_vector_unit = {x for x in names if x.endswith(("_quant", "depthwise_conv", "planar_conv"))}
    if target != "gfx1250" or _triton.VERSION >= (3, 8):  # 3.6 has no WMMA for `tl.dot`
        assert using("^v_wmma" if target == "gfx1250" else "^v_mfma") >= names - on_vector_unit
    assert using(WIDE_LOAD) == names
    if target == "gfx950":
        assert "triton.linear_w4a4" in using("^v_mfma_scale_.*f8f6f4")
    if target == "gfx1250":
        assert using("^tensor_load") >= {"gluon.mxfp4_quant", "gluon.attention"}


@pytest.mark.parametrize("target", AMD)
def test_each_kernels_source_runs_on_the_cpu(target):
    names = {kernel.name for kernel, _, _ in kernels.cases(targets.named(target), True)}
    assert all(
        verify.verify(x, targets.named(target), torch.device("cpu"), quick=True) for x in names
    )


def test_the_gate_fails_a_tile_that_spills():
    case = (
        InPlaceLinear(),
        random_linear("meta", 512, [512], 512),
        GemmTile(256, 128, 32, 1, 1, 1, 1),
    )
    (record,), failures = kernels.compile_all([case], targets.named("gfx942"))
    assert not failures and record["spills"] and record["faults"][0].startswith("spills ")


def test_the_manuals_table_of_evidence_is_the_generated_one():
    table = subprocess.check_output([sys.executable, ROOT / "scripts" / "evidence.py"], text=True)
    assert table in (ROOT / "docs" / "amd.md").read_text() or _triton.VERSION < (3, 8)
