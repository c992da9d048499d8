"""What rocmfx does for aiter only on a GPU: CUDA graphs, and hipBLASLt's workspace."""

import copy

import pytest
import torch
from torch import nn

import rocmfx
from rocmfx import targets
from rocmfx.kernels.attention.aiter_kernel import AiterAttention
from rocmfx.kernels.attention.examples import random_problem
from rocmfx.kernels.linear import aiter_hipblaslt
from rocmfx.selection import aiter_probe
from tests.rocm.pretend import DEVICE
from tests.support import check, compiled, normal

MIB = 2**20


@pytest.fixture
def layer(forked_probes, rocm):
    """The probes' forks may use the GPU, as the new interpreter of a real probe may."""
    rocm.open = lambda: 0
    return nn.Linear(1024, 1024, dtype=torch.bfloat16)


def swizzled(layer):
    return rocmfx.apply_swizzle(copy.deepcopy(layer))


def spoiling(function, when):
    return f"""
from tests.rocm import pretend
right = {function}
def {function}(**given):
    result = right(**given)
    return result.mul_(2) if pretend.gpu.{when} else result
"""


@pytest.mark.parametrize("architecture", ["gfx942", "gfx950"])
def test_apply_swizzle_imports_aiter_only_after_its_probe(layer, rocm, aiter_with, architecture):
    log, rocm.architecture = aiter_with(), architecture
    run = swizzled(layer)
    assert log.events() == []
    check(layer, normal(3, 1024), run=run)
    assert len(log.here()) == 2 and log.unprobed() == []


def test_a_gemm_that_goes_wrong_in_a_later_replay_is_never_used(layer, rocm, aiter_with):
    log, rocm.architecture = aiter_with(spoiling("gemm_a16w16_asm", "replay == 2")), "gfx950"
    with pytest.warns(UserWarning, match="WrongResult.* in a replayed CUDA graph"):
        check(layer, normal(3, 1024), run=swizzled(layer))
    assert log.here() == []


def test_attention_is_probed_in_a_graph_too(layer, aiter_with, tmp_path):
    aiter_with(spoiling("flash_attn_func", "replay and given['causal']"))

    def trouble(causal):
        problem = random_problem(
            DEVICE, batch=1, heads=(2, 2), lengths=(24, 24), size=32, causal=causal
        )
        where = {"device": DEVICE, "cache_dir": tmp_path, "is_tuned": False}
        return aiter_probe.why_unusable(
            AiterAttention(), problem, targets.of_device(DEVICE), **where
        )

    assert "in a replayed CUDA graph" in trouble(causal=True).reason
    assert trouble(causal=False) is None


def test_nothing_is_probed_during_a_capture(layer, aiter_with):
    log = aiter_with()
    with (
        pytest.warns(UserWarning, match="warm the model up"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        swizzled(layer)(normal(3, 1024))
    assert log.events() == []


@pytest.mark.parametrize(("free", "cached", "emptied"), [(1024, 1024, 0), (100, 1024, 1)])
def test_torchs_cache_is_emptied_only_if_the_workspace_needs_it(
    layer, rocm, aiter, free, cached, emptied
):
    rocm.free_bytes, rocm.cached_bytes = free * MIB, cached * MIB
    check(layer, normal(3, 1024), run=swizzled(layer))
    assert aiter.calls == ["hipb_create_extension", "hipb_mm"] and rocm.times_emptied == emptied


def test_with_no_room_for_the_workspace_hipblaslt_waits_until_there_is(layer, rocm, aiter):
    rocm.free_bytes, run = 100 * MIB, swizzled(layer)
    with pytest.warns(UserWarning, match="needs 512 MiB of free GPU memory"):
        for _ in range(3):
            check(layer, normal(3, 1024), run=run)
    assert aiter.calls == [] and rocm.times_emptied == 1
    rocm.free_bytes = 1024 * MIB
    check(layer, normal(3, 1024), run=run)
    assert aiter.calls == ["hipb_create_extension", "hipb_mm"]


def test_the_workspace_is_never_made_during_a_capture(rocm, aiter):
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        assert "while a CUDA graph is captured" in aiter_hipblaslt.extension.why_unavailable(DEVICE)
    assert aiter.calls == []


def test_the_workspace_serves_one_device(rocm, aiter):
    assert aiter_hipblaslt.extension.why_unavailable(DEVICE) is None
    reason = aiter_hipblaslt.extension.why_unavailable(torch.device("cuda", 1))
    assert "is on cuda:0, not cuda:1" in reason and aiter.calls == ["hipb_create_extension"]


def test_a_compiled_call_that_finds_no_workspace_goes_to_our_kernel(aiter, monkeypatch):
    layer = nn.Linear(64, 64, dtype=torch.bfloat16)
    check(layer, normal(3, 64), run=(run := compiled(layer)))
    monkeypatch.setattr(aiter_hipblaslt.extension, "why_unavailable", lambda device: "no room")
    check(layer, normal(3, 64), run=run)
    assert aiter.calls.count("hipb_mm") == 1
