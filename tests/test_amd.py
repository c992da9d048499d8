"""The gate on AMD machine code, for each kernel's default tiles. `rocmfx kernels` sweeps all."""

import itertools
import json
import random
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from rocmfx import _triton, targets
from rocmfx.checks import machine_code, verify
from rocmfx.cli import kernels
from rocmfx.kernels import sweep
from rocmfx.kernels.attention.examples import random_problem as random_attention
from rocmfx.kernels.attention.form import Tile
from rocmfx.kernels.attention.gluon_kernel import GluonAttention
from rocmfx.kernels.attention.triton_kernel import TritonAttention
from rocmfx.kernels.grouped_conv.examples import random_problem as random_conv
from rocmfx.kernels.linear.examples import random_linear
from rocmfx.kernels.linear.tiles import GemmTile
from rocmfx.kernels.linear.triton_kernel import InPlaceLinear
from rocmfx.kernels.linear_4bit.examples import mxfp4_weight
from rocmfx.problems.attention import Edit, Term
from rocmfx.problems.grouped_conv import GroupedConv
from rocmfx.problems.linear_4bit import Linear4bit
from rocmfx.problems.mxfp4_quant import Mxfp4Quant

ROOT = Path(__file__).parents[1]
AMD = [name for name, target in targets.TARGETS.items() if target.vendor == "amd"]
WIDE_LOAD = r"load\w*_(dwordx4|b128)|tensor_load"
AITERS_COUNTS = {  # causal: the main loop's matrix, vector and LDS instructions, and registers
    ("gfx942", 128): (64, 394, 60, 256),
    ("gfx942", 64): (32, 342, 35, 239),
    ("gfx950", 128): (32, 213, 56, 256),
    ("gfx950", 64): (16, 186, 24, 177),
}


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
    assert using("^v_wmma" if target == "gfx1250" else "^v_mfma") >= names - on_vector_unit
    assert using(WIDE_LOAD) == names  # some have no loop, and so none for the command to check
    excused = {x["function"] for x in records if x["why_narrow"]}
    assert all(name == "_route" or name.endswith("_conv") for name in excused)
    if target == "gfx950":
        assert "triton.linear_w4a4" in using("^v_mfma_scale_.*f8f6f4")
    if target == "gfx1250":
        assert "gluon.mxfp4_quant" in using("^tensor_load")
        assert "gluon.attention" in using("^tensor_load") or _triton.VERSION < (3, 8)


@pytest.mark.parametrize("target", AMD)
def test_each_kernels_source_runs_on_the_cpu(target, monkeypatch):
    def with_one_image(*arguments, examples=verify.legal_examples):  # the interpreter is slow
        for x in examples(*arguments):
            yield replace(x, x=x.x[:1]) if isinstance(x, GroupedConv) else x

    monkeypatch.setattr(verify, "legal_examples", with_one_image)
    names = {kernel.name for kernel, _, _ in kernels.cases(targets.named(target), True)}
    assert all(
        verify.verify(x, targets.named(target), torch.device("cpu"), quick=True) for x in names
    )


def causal_attention(size):
    return random_attention("meta", 1, (4, 2), (512, 512), size, causal=True)


@pytest.mark.skipif(_triton.VERSION != (3, 8), reason="aiter's counts are from Triton 3.8")
@pytest.mark.parametrize(("name", "size"), AITERS_COUNTS)
def test_attention_has_no_higher_counts_than_aiters(name, size):
    target, problem = targets.named(name), causal_attention(size)
    matrix, vector, lds, vgprs = AITERS_COUNTS[name, size]
    cases = [
        (x, problem, x.tiles(problem, target)[0]) for x in (GluonAttention(), TritonAttention())
    ]
    records, _ = kernels.compile_all(cases, target)
    assert len(records) == 2
    for record in records:
        loop = machine_code.by_kind(record["main_loop"])
        assert has(record["main_loop"], "^v_mfma_f32_32x32x" + ("16" if name == "gfx950" else "8"))
        assert loop["vector"] * matrix <= vector * loop["matrix"]
        assert loop["lds"] * matrix <= lds * loop["matrix"]
        assert record["vgprs"] <= vgprs and not record["faults"]


def test_the_gate_fails_a_tile_that_spills():
    case = TritonAttention(), causal_attention(128), Tile(128, 128, 4, 1)
    (record,), failures = kernels.compile_all([case], targets.named("gfx942"))
    assert not failures and record["spills"] and record["faults"][0].startswith("spills ")


def test_the_gate_fails_a_main_loop_whose_loads_are_narrow():
    problem = random_linear("meta", 16, [512], 512)
    unaligned = torch.empty(512, 514, dtype=torch.bfloat16, device="meta")[:, :512]
    tile = GemmTile(16, 64, 128, 1, 1, 4, 2)
    cases = [(InPlaceLinear(), x, tile) for x in (problem, replace(problem, weights=(unaligned,)))]
    (wide, narrow), _ = kernels.compile_all(cases, targets.named("gfx942"))
    assert not wide["faults"] and has(narrow["main_loop"], WIDE_LOAD)  # those of x
    assert narrow["faults"] == ["loads 20% of its main loop's bytes in 128 bits"]


def problems_of_any_size(rng):
    def size(most, step=1):
        return step * round((most / step) ** rng.random())

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    lengths, group = (size(4096), size(4096)), size(8)
    dtypes = rng.choices([torch.bfloat16, torch.float32], k=rng.randrange(3))
    terms = tuple(Term(Edit.ADD, empty(1, 1, *lengths, dtype=x), 1.0) for x in dtypes)
    yield random_attention("meta", 1, (group, 1), lengths, size(256, 8), terms=terms)
    gate = rng.choice([{}, {"gated": True, "activation": "silu"}])
    yield random_linear(
        "meta", size(256), [size(2**16, 16)] * (1 + bool(gate)), size(2**14, 32), **gate
    )
    x = empty(size(512), size(2**14, 128))
    yield Linear4bit(
        x, mxfp4_weight(size(2**14, 16), x.shape[1], "meta"), None, rng.choice([None, "even"])
    )
    yield Mxfp4Quant(x, x.shape[1], x.dtype, eps=rng.choice([None, 1e-5]))
    groups, flat = size(128), rng.random() < 0.3
    shape = 2, groups * rng.choice([1, size(80)]), 1 if flat else size(64), size(64)
    taps, stride = (1, size(64)) if flat else (size(7),) * 2, (size(2),) * 2
    yield random_conv("meta", shape, groups, taps, stride=stride, channels_last=rng.random() < 0.6)


@pytest.mark.parametrize("name", AMD)
def test_the_sweep_has_the_tiles_for_any_size(name):
    target, rng = targets.named(name), random.Random(name)
    swept = {(kernel, sweep.essence(tile)) for kernel, _, tile in kernels.cases(target, False)}
    chosen = {
        (kernel, sweep.essence(tile))
        for problem in itertools.chain(*(problems_of_any_size(rng) for _ in range(2000)))
        for operation, kernel in verify.all_kernels()
        if kernel.provider in ("gluon", "triton") and isinstance(problem, operation.problem)
        if kernel.refusal(problem, target) is None
        for tile in kernel.tiles(problem, target)
    }
    assert sorted((kernel.name, tuple(tile)) for kernel, tile in chosen - swept) == []


def test_the_manuals_table_of_evidence_is_the_generated_one():
    table = subprocess.check_output([sys.executable, ROOT / "scripts" / "evidence.py"], text=True)
    assert table in (ROOT / "docs" / "amd.md").read_text() or _triton.VERSION < (3, 8)
