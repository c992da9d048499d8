"""`aiter.fused_moe`, against the stand-in."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import rocmfx
from rocmfx import targets
from rocmfx.checks import verify
from rocmfx.kernels.experts import aiter_kernel, reference
from rocmfx.kernels.experts.aiter_kernel import AiterFusedMoe
from rocmfx.kernels.experts.examples import CLAMPED_SWIGLU, random_experts
from rocmfx.problems.experts import Gating
from tests.experts import spellings as s
from tests.experts.spellings import Block, E, WithRouter, check_block
from tests.support import assert_as_accurate, compiled, in_float64, normal

AITERS, OURS = ["aiter.fused_moe"] * 2, ["triton.experts"] * 2
WIDTHS, GFX942 = (128, 64), targets.named("gfx942")


def model(spelling=s.by_sorting, *args, **named):
    return WithRouter(Block(spelling, *args, widths=WIDTHS, **named))


def inputs(tokens=5):
    return normal(tokens, WIDTHS[0]), normal(tokens, E)


def interleaved_gelu(y):
    return F.gelu(y[..., ::2]) * y[..., 1::2]


@pytest.mark.parametrize(("target", "spelling"), [("gfx942", s.by_sorting), ("gfx950", s.by_bmm)])
def test_it_is_taken_when_forced_and_follows_its_weights(aiter, target, spelling):
    moe = model(spelling, interleaved_gelu, transposed=True)
    run = compiled(moe, emulate=target)
    check_block(moe, *inputs(), run=run, kernels=AITERS)
    moe.block.w1.mul_(-2)
    check_block(moe, *inputs(), run=run, kernels=AITERS)
    assert aiter.calls == ["fused_moe"] * 2
    assert rocmfx.report().decisions[0].packed_bytes == moe.block.w1.nbytes + moe.block.w2.nbytes


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"select": "heuristic"}, "second copy"), ({"max_packed_bytes": 1000}, "does not fit")],
)
def test_ours_is_the_default_and_needs_no_memory(aiter, options, reason):
    check_block(model(), *inputs(), kernels=OURS, **options)
    assert reason in rocmfx.report().decisions[0].reason and not aiter.calls


def test_ids_from_outside_the_graph_may_repeat_so_are_not_given_to_it(aiter):
    x, ids, shares = s.routed(width=WIDTHS[0])
    check_block(model().block, x, ids * 0, shares, kernels=OURS)
    assert "not straight from a topk" in rocmfx.report().decisions[0].reason


def problem(device="meta", tokens=5, choice=(2, 4), widths=WIDTHS, *args, **named):
    return random_experts(device, tokens, choice, widths, *args, **named)


@pytest.mark.parametrize(
    ("named", "reason"),
    [
        ({"bias": True}, "drop the biases"),
        ({"gating": CLAMPED_SWIGLU}, "no clamp"),
        ({"gating": Gating("gelu_tanh")}, "exact GELU"),
        ({"has_up": False}, "gates"),
        ({"layout": "mxfp4"}, "round the activations"),
        ({"layout": "nk_8bit"}, "with 8-bit weights it would round the activations"),
        ({"widths": (192, 64)}, "multiples of 128"),
        ({"widths": (128, 320)}, "multiples of 128"),
        ({"choice": (256, 300)}, "over 255"),
        ({"choice": (8, 256), "widths": (7168, 2048)}, "4 GiB"),
        ({"shares_scale_input": True}, "scale the input"),
        ({"is_result_wide": True}, "fp32"),
        ({"dtype": torch.float32}, "not bf16"),
    ],
)
def test_what_the_real_library_would_get_wrong_is_refused(named, reason):
    assert reason in AiterFusedMoe().refusal(problem(**named), GFX942)


def test_it_is_refused_elsewhere_and_in_deterministic_mode(monkeypatch):
    assert AiterFusedMoe().refusal(problem(), GFX942) is None
    assert "not gfx1250" in AiterFusedMoe().refusal(problem(), targets.named("gfx1250"))
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert "deterministic" in AiterFusedMoe().refusal(problem(), GFX942)


def solved(given):
    kernel = AiterFusedMoe()
    return kernel.apply(given, kernel.pack(given, GFX942), GFX942, ())[0]


@pytest.mark.parametrize(("tokens", "calls"), [(0, 0), (4, 1), (9, 3)])
def test_no_tokens_are_skipped_and_many_are_split(aiter, monkeypatch, tokens, calls):
    monkeypatch.setattr(aiter_kernel, "_MOST_TOKENS", 4)
    given = problem("cpu", tokens, (1, 4), shares_scale_input=True)
    given = replace(given, shares=normal(tokens, 1), x=normal(WIDTHS[0], tokens).T)
    truth = reference.experts(given.map(in_float64))[0]
    assert_as_accurate(solved(given), reference.experts(given)[0], truth)
    assert len(aiter.calls) == calls


def test_its_probe_reaches_the_sites_own_kernel(aiter):
    kernel, given = AiterFusedMoe(), problem("cpu", tokens=5)
    (variant,) = kernel.variants(given, GFX942, is_tuned=False)
    verify.verify_variant(kernel, variant, GFX942, torch.device("cpu"))
    probed = set(aiter.jit.built)
    solved(given)
    assert aiter.jit.built == probed != set()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"topk_ids": torch.tensor([[0, 1]])}, "says nothing"),
        ({"topk_ids": torch.tensor([[1, 1]], dtype=torch.int32)}, "lose a slot"),
        ({"topk_ids": torch.tensor([[-1, 1]], dtype=torch.int32)}, "as an index"),
        ({"topk_weight": torch.ones(1, 2).bfloat16()}, "aborts"),
        ({"bias2": torch.ones(4, 128)}, "drops biases"),
        ({"w2": torch.ones(4, 128, 64).bfloat16()}, "shuffle is assumed"),
    ],
)
def test_the_stand_in_refuses_silent_mistakes(aiter, change, message):
    w1, w2 = normal(4, 128, 128), normal(4, 128, 64)
    w1.is_shuffled = w2.is_shuffled = True
    routing = {"topk_ids": torch.tensor([[0, 1]]).int(), "topk_weight": torch.ones(1, 2)}
    given = {"hidden_states": normal(1, 128), "w1": w1, "w2": w2} | routing
    assert aiter.fused_moe.fused_moe(**given).shape == (1, 128)
    with pytest.raises(RuntimeError, match=message):
        aiter.fused_moe.fused_moe(**given | change)
