"""What runs under Inductor runs under rocmfx: measuring and packs keep to the memory there is."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rocmfx
from rocmfx import accuracy
from rocmfx._torch import inductor
from rocmfx.backend import Backend
from rocmfx.kernels.attention.aten_kernel import Sdpa
from rocmfx.kernels.registry import OPERATIONS
from rocmfx.problems import corners
from rocmfx.problems.attention import Attention
from rocmfx.problems.gradients import Gradients
from rocmfx.runtime import packs
from rocmfx.selection import chooser, memory, samples, truth
from tests.injected import Injected
from tests.support import applied, check, compiled, gluon_or, normal, refused


def attention(q, k, v):
    return torch.matmul(q, k.transpose(-2, -1)).div(8.0).softmax(dim=-1).matmul(v)


def qkv(*shape, **kwargs):
    return [normal(*shape, **kwargs) for _ in "qkv"]


def out_of_memory(*args):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda x: x.problem.__name__)
def test_a_corners_results_are_the_corner_of_the_results(operation):
    rng, smaller = random.Random(0), 0
    problems = list(operation.examples(torch.device("cpu")))
    if issubclass(operation.problem, Gradients):  # a weight's gradient may sum over all the rest
        frozen = [replace(x, wanted=(True, *[False] * (len(x.wanted) - 1))) for x in problems]
        problems += 2 * frozen
    for problem in problems:
        problem = problem.map(accuracy.widened)
        wholes = operation.reference(problem)
        for last in (False, True):
            parts = operation.reference(problem.corner(rng.choice([2, 7, 50, 10**6]), last))
            for whole, part in zip(wholes, parts, strict=True):
                assert (
                    part.numel()
                    and accuracy.error(part, corners.cut(whole, part.shape, last)) < 1e-4
                )
                smaller += part.numel() < whole.numel()
    assert smaller >= len(wholes) * 4


@pytest.mark.parametrize("spoilt", [None, (0, 0, 0), (-1, -1, -1)])
def test_a_site_too_large_to_run_is_checked_at_both_ends(offer, stopwatch, monkeypatch, spoilt):
    def change(y):
        y = y.clone()
        if spoilt:
            y[spoilt] = 9
        return y

    offer(Injected("ours", change), problem=Attention)
    monkeypatch.setattr(memory, "free_bytes", lambda device: 50_000)
    monkeypatch.setattr(truth.Truth, "_from_nodes", lambda self: pytest.fail("it ran them"))
    compiled(attention, select="measure")(*qkv(2, 4, 48, 16))
    assert "failed its check" in refused("attention")[0] if spoilt else applied("attention")


def test_running_out_of_memory_in_the_check_makes_it_smaller(offer, stopwatch, monkeypatch):
    offer(Injected("ours"))
    monkeypatch.setattr(truth.Truth, "_from_nodes", out_of_memory)
    check(nn.Linear(64, 32, dtype=torch.bfloat16), normal(3, 64), select="measure")
    assert applied("linear") == ["triton.ours"]


def test_a_baseline_that_does_not_fit_loses(offer, stopwatch, monkeypatch, tmp_path):
    def compile_aside(*args):
        try:
            out_of_memory()
        except torch.OutOfMemoryError as error:
            raise RuntimeError("as Inductor wraps it") from error

    offer(Injected("wrong", lambda y: -y), Injected("right"), problem=Attention)
    monkeypatch.setattr(inductor, "compile_aside", compile_aside)
    check(attention, *qkv(1, 2, 24, 16), select="measure")
    (decision,) = rocmfx.report().decisions
    assert decision.kernel == "triton.right" and "needs more memory" in decision.reason
    assert all("inductor" not in path.read_text() for path in tmp_path.rglob("*.json"))


def test_with_no_memory_to_measure_attention_is_still_fused(offer, stopwatch, monkeypatch):
    offer(Injected("unchecked"), Sdpa(), problem=Attention)
    monkeypatch.setattr(samples, "samples", out_of_memory)
    check(attention, *qkv(1, 2, 24, 16), select="measure")
    assert applied("attention") == ["aten.sdpa"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_tie_leaves_attention_unfused_only_if_it_cannot_grow(offer, stopwatch, dynamic):
    offer(Sdpa(), problem=Attention)
    stopwatch.times = lambda: 100
    check(attention, *qkv(1, 2, 24, 16), select="measure", dynamic=dynamic)
    assert applied("attention") == ["aten.sdpa"] * dynamic


@pytest.mark.parametrize(("length", "is_fused"), [(512, False), (8192, True)])
@pytest.mark.parametrize("target", ["gfx942", "cpu"])
def test_the_fixed_rules_leave_no_large_scores_stored(target, length, is_fused):
    args = qkv(1, 4, length, 64, dtype=torch.float32, device="meta")
    report = rocmfx.explain(attention, *args, target=target)
    assert applied("attention", report) == ["aten.sdpa"] * is_fused


def test_large_attention_is_fused_whatever_the_providers():
    args = qkv(1, 4, 8192, 64, dtype=torch.float32, device="meta")
    report = rocmfx.explain(attention, *args, options={"providers": "triton"})
    assert applied("attention", report) == ["aten.sdpa"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_with_a_mask_and_a_bias_is_fused_too(dtype):
    def attend(q, k, v, causal, padding):
        scores = torch.where(causal, q @ k.mT / 4, torch.finfo(dtype).min) + padding
        return scores.softmax(-1) @ v

    padding = torch.where(torch.arange(24) < 17, normal(24, dtype=dtype), torch.finfo(dtype).min)
    args = *qkv(2, 3, 24, 16, dtype=dtype), torch.ones(24, 24).tril() > 0, padding
    got = compiled(attend, providers="aten", dynamic=True)(*args)
    assert accuracy.error(got, attend(*args)) < 4 * torch.finfo(dtype).eps
    assert applied("attention") == ["aten.sdpa"]


def test_the_graph_that_is_fallen_back_to_still_fuses_attention(monkeypatch):
    layer, fused, apply = nn.Linear(64, 64, dtype=torch.bfloat16), [], Sdpa.apply
    monkeypatch.setattr(chooser, "_LARGE_BYTES", 100)
    monkeypatch.setattr(packs, "_make", out_of_memory)
    monkeypatch.setattr(Sdpa, "apply", lambda *args: fused.append(True) or apply(*args))
    x = normal(1, 2, 24, 64)
    got = compiled(lambda x: attention(layer(x), x, x))(x)
    assert accuracy.error(got, attention(layer(x), x, x)) < 0.02
    assert refused("attention")[0].startswith(gluon_or("gluon.attention", "triton.attention"))
    assert fused and refused("graph")


def test_attention_that_is_excluded_keeps_inductors_own_fusion():
    class Attend(nn.Module):
        def forward(self, x):
            return attention(x, x, x)

    given = []
    backend = Backend(lambda graph, inputs, settings: given.append(settings) or graph.forward)
    for exclude in ("0", "1"):
        model = nn.Sequential(Attend(), nn.ReLU())
        torch.compile(model, backend=backend, options={"exclude": exclude})(normal(1, 2, 8, 16))
    assert ["joint_custom_pre_pass" in settings for settings in given] == [False, True]


@pytest.mark.parametrize("stacked", [1, 8])
def test_a_weight_that_the_graph_widens_is_never_packed(stacked):
    class Narrow(nn.Module):
        def __init__(self):
            super().__init__()
            self.codes = nn.Buffer(torch.randint(256, (stacked, 32, 32), dtype=torch.uint8))
            self.scale = nn.Parameter(normal(32, 1) / 8)

        def forward(self, x):
            codes = self.codes[0]
            weight = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
            return F.linear(x, weight.to(x.dtype) * self.scale)

    check(Narrow(), normal(3, 64))
    (decision,) = rocmfx.report().decisions
    assert decision.packed_bytes == 0 and "widens its weight" in decision.reason


def test_a_graph_that_runs_out_of_memory_gives_up_its_packs():
    layer, x = nn.Linear(64, 32, dtype=torch.bfloat16), normal(3, 64)
    options = {"emulate": "gfx942", "select": "force"}
    run = torch.compile(layer, backend=Backend(lambda *_: out_of_memory), options=options)
    check(layer, x, run=run)
    assert "ran out of memory" in refused("graph")[0]
    assert not any(pack.recipe.nbytes and not pack.is_captured for pack in packs._packs.values())


def test_a_graph_that_cannot_be_repeated_falls_back_if_its_packs_do_not_fit(monkeypatch):
    layer, x = nn.Linear(64, 32, dtype=torch.bfloat16), torch.zeros(3, 64, dtype=torch.bfloat16)
    monkeypatch.setattr(packs, "_make", out_of_memory)
    got = compiled(lambda x: layer(x.add_(1)))(x)
    assert (x == 1).all() and accuracy.error(got, layer(x)) < 0.01
    assert "ran out of memory" in refused("graph")[0]


@pytest.fixture
def leave_free():
    """A function that lets this process allocate only so many more bytes on the GPU."""

    def limit(nbytes):
        torch.cuda.empty_cache()
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + nbytes) / total)

    yield limit
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("lengths", [[16384], [24, 40, 16384]])
def test_attention_whose_scores_do_not_fit(leave_free, dtype, lengths):
    run = torch.compile(attention, backend="rocmfx")
    leave_free(2**30)
    for length in lengths:
        q, k, v = qkv(1, 8, length, 64, dtype=dtype, device="cuda")
        assert accuracy.error(run(q, k, v), F.scaled_dot_product_attention(q, k, v)) < 0.01


@pytest.mark.gpu
def test_a_weight_larger_than_the_free_memory_is_measured(leave_free):
    layer = nn.Linear(4096, 131072, bias=False, device="cuda", dtype=torch.bfloat16)
    x = normal(1, 4096, device="cuda")
    eager = layer(x)
    leave_free(2**29)
    assert accuracy.error(torch.compile(layer, backend="rocmfx")(x), eager) < 0.01
    assert "triton.linear_in_place" in rocmfx.report().decisions[0].times_us
