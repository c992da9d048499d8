"""The gate on AMD machine code, for each kernel's default tiles. `rocmfx kernels` sweeps all."""

import json
import random
import re
import subprocess
import sys
import types
from dataclasses import replace

import pytest
import torch

from rocmfx import _triton, targets
from rocmfx._triton import barriers
from rocmfx.checks import gate, machine_code, verify
from rocmfx.kernels.attention.examples import random_problem as random_attention
from rocmfx.kernels.attention.gluon_kernel import GluonAttention
from rocmfx.kernels.attention.specialisation import Tile
from rocmfx.kernels.attention.triton_kernel import TritonAttention
from rocmfx.kernels.base import why_not_gpu
from rocmfx.kernels.linear.examples import random_linear
from rocmfx.kernels.linear.tiles import GemmTile
from rocmfx.kernels.linear.triton_kernel import InPlaceLinear
from rocmfx.kernels.registry import OPERATIONS
from rocmfx.problems.grouped_conv import GroupedConv
from tests.support import RDNA_TARGETS, skip_if_triton_is_too_old

AMD = [name for name, target in targets.TARGETS.items() if target.vendor == "amd"]
WIDE_LOAD = r"load\w*_(dwordx4|b128)|tensor_load"
AITERS_COUNTS = {  # causal: the main loop's matrix, vector and LDS instructions, and registers
    ("gfx942", 128): (64, 394, 60, 256),
    ("gfx942", 64): (32, 342, 35, 239),
    ("gfx950", 128): (32, 213, 56, 256),
    ("gfx950", 64): (16, 186, 24, 177),
}


def test_seven_targets_are_gated():
    assert ["gfx90a", "gfx942", "gfx950", "gfx1250", *RDNA_TARGETS] == AMD


def has(instructions, pattern):
    return any(re.search(pattern, mnemonic) for mnemonic in instructions)


@pytest.mark.parametrize("target", AMD)
def test_machine_code(target, request):
    if _triton.VERSION < _triton.OLDEST_GLUON:
        pytest.skip("tiles are chosen for the code that Triton 3.6 and later make")
    if _triton.VERSION >= (3, 9) and target in ("gfx1100", "gfx1151"):
        request.applymarker(pytest.mark.xfail(reason="attention spills: docs/machine_code.md"))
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
    multiplying = {kernel.name for _, kernel in verify.all_kernels() if kernel.uses_matrix_unit}
    assert using(f"^v_{targets.named(target).matrix_unit}") == names & multiplying
    assert using(WIDE_LOAD) == names  # some have no loop, and so none for the command to check
    excused = {x["function"] for x in records if x["why_narrow"]}
    assert all(
        name in ("_route", "_transpose", "rocmfx_sort_slots") or name.endswith("_conv")
        for name in excused
    )
    if target == "gfx950":
        assert "triton.linear_w4a4" in using("^v_mfma_scale_.*f8f6f4")
    if target in RDNA_TARGETS:
        assert {"gluon.attention", "gluon.linear_4bit_direct", "triton.linear"} <= using("^v_wmma")
    if target == "gfx1250":
        assert "gluon.mxfp4_quant" in using("^tensor_load")
        assert "gluon.attention" in using("^tensor_load") or _triton.VERSION < (3, 8)


@pytest.mark.parametrize("target", AMD)
def test_each_kernels_source_runs_on_the_cpu(target, monkeypatch):
    def with_one_image(*arguments, examples=verify.legal_examples):  # the interpreter is slow
        for x in examples(*arguments):
            yield replace(x, x=x.x[:1]) if isinstance(x, GroupedConv) else x

    skip_if_triton_is_too_old(why_not_gpu(targets.named(target)))
    monkeypatch.setattr(verify, "legal_examples", with_one_image)
    names = {kernel.name for kernel, _, _ in gate.cases(targets.named(target), True)}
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
    records, _ = gate.compile_all(cases, target)
    assert len(records) == 2
    for record in records:
        loop = machine_code.by_kind(record["main_loop"])
        assert has(record["main_loop"], "^v_mfma_f32_32x32x" + ("16" if name == "gfx950" else "8"))
        assert loop["vector"] * matrix <= vector * loop["matrix"]
        assert loop["lds"] * matrix <= lds * loop["matrix"]
        assert record["vgprs"] <= vgprs and not record["faults"]


def test_the_gate_fails_a_tile_that_spills():
    case = TritonAttention(), causal_attention(128), Tile(128, 128, 4, 1)
    (record,), failures = gate.compile_all([case], targets.named("gfx942"))
    assert not failures and record["spills"] and record["faults"][0].startswith("spills ")


@pytest.mark.parametrize(
    ("name", "pairs", "kib", "waves"),
    [("gfx942", 0, 40, 1), ("gfx1100", 1, 40, 3), ("gfx1100", 0, 40, 2), ("gfx1100", 1, 8, 5)],
)
def test_lds_limits_the_waves_by_what_a_workgroup_runs_on(name, pairs, kib, waves):
    """That is four SIMDs and 64 KiB on CDNA. On RDNA it is twice that LDS, unless in CU mode."""
    text = f"""; Occupancy: 5 .vgpr_count: 200 .vgpr_spill_count: 0
        .private_segment_fixed_size: 0 .workgroup_processor_mode: {pairs}"""
    metadata = types.SimpleNamespace(shared=kib * 1024, num_warps=4)
    compiled = types.SimpleNamespace(name="kernel", asm={"amdgcn": text}, metadata=metadata)
    assert machine_code.read(compiled, targets.named(name)).waves_per_simd == waves


@pytest.mark.parametrize(
    ("ending", "count"),
    [
        ("s_waitcnt vmcnt(0)", 1),
        ("s_waitcnt vmcnt(1) lgkmcnt(0)", 0),
        ("ds_read_b32 v1, v2 | s_waitcnt lgkmcnt(1)", 0),
        ("ds_read_b32 v1, v2 | s_waitcnt lgkmcnt(2)", 1),
        ("s_wait_loadcnt_dscnt 0x100", 0),
        ("s_wait_dscnt 0x1", 1),
        ("s_cbranch_execz .LBB0_2 | s_waitcnt lgkmcnt(0)", 1),
        ("s_branch .LBB0_3", 0),
    ],
)
def test_a_write_to_lds_is_followed_round_its_loop_to_the_barrier(ending, count):
    loop = (
        f".LBB0_1: | s_barrier | ds_write_b32 v0, v1 | {ending} |.LBB0_2: | s_cbranch_scc1 .LBB0_1"
    )
    assembly = f"{loop} |.LBB0_3: | s_endpgm".replace("|", "\n")
    assert len(barriers.unwaited(assembly)) == count
    mended = barriers.with_waits(assembly)
    assert not barriers.unwaited(mended)
    assert mended.replace("s_waitcnt lgkmcnt(0)\n\ts_barrier", "s_barrier") == assembly
    assert (mended != assembly) == bool(count)


def test_a_case_that_does_not_compile_takes_no_other_with_it():
    problem, kernel = random_linear("meta", 16, [512], 512), InPlaceLinear()
    tiles = [GemmTile(16, 64, depth, 1, 1, 4, 2) for depth in (128, 100, 128)]
    records, (failure,) = gate.compile_all(
        [(kernel, problem, x) for x in tiles], targets.named("gfx942")
    )
    assert len(records) == 2 and "depth=100" in failure


def test_the_gate_fails_a_main_loop_whose_loads_are_narrow():
    problem = random_linear("meta", 16, [512], 512)
    unaligned = torch.empty(512, 514, dtype=torch.bfloat16, device="meta")[:, :512]
    tile = GemmTile(16, 64, 128, 1, 1, 4, 2)
    cases = [(InPlaceLinear(), x, tile) for x in (problem, replace(problem, weights=(unaligned,)))]
    (wide, narrow), _ = gate.compile_all(cases, targets.named("gfx942"))
    assert not wide["faults"] and has(narrow["main_loop"], WIDE_LOAD)  # those of x
    assert narrow["faults"] == ["loads 20% of its main loop's bytes in 128 bits"]


@pytest.mark.parametrize("name", AMD)
@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda x: x.problem.__name__)
def test_the_sweep_has_the_tiles_for_any_size(operation, name):
    target, rng, rules = targets.named(name), random.Random(name), operation.gate
    ours = [x for x in operation.kernels if x.provider in ("gluon", "triton")]
    cases = gate.cases(target, False, [operation])
    swept = {(kernel.name, rules.tile_class(tile)) for kernel, _, tile in cases}
    chosen = {
        (kernel.name, rules.tile_class(tile))
        for problem in (rules.random_problem(rng) for _ in range(2000))
        for kernel in ours
        if kernel.refusal(problem, target) is None
        for tile in kernel.tiles(problem, target)
    }
    assert sorted(chosen - swept) == []
