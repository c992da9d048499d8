"""Measured choice where later calls differ from the first: in their sizes, or in their masks."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rocmfx
from rocmfx._torch import surely
from rocmfx.checks import timing
from rocmfx.kernels.base import DynamicSizes
from rocmfx.problems.attention import Attention
from rocmfx.selection import time_site
from tests.injected import Injected
from tests.support import applied, check, compiled, normal, refused


@pytest.fixture
def price(stopwatch, monkeypatch):
    """Takes `time(kernel's name, problem)`, for problems of real tensors. Inductor takes 100."""

    def price(time):
        def check_and_time(bench, trial):
            stopwatch.count += 1
            took = time(trial.kernel.name, bench.site.describe(bench.copies[0]))
            return took if isinstance(took, str) else timing.Timing(took, 0, 0)

        monkeypatch.setattr(time_site._Bench, "check_and_time", check_and_time)
        monkeypatch.setattr(time_site._Bench, "time_original", lambda _: timing.Timing(100, 0, 0))

    return price


@pytest.fixture
def layer():
    return nn.Linear(64, 32, dtype=torch.bfloat16)


@pytest.mark.parametrize("first", [5, 700])
def test_one_graph_gives_each_size_to_the_kernel_that_won_near_it(offer, price, layer, first):
    ran = []
    offer(*(Injected(x, lambda y, x=x: ran.append(x) or y) for x in ("few", "many")))
    price(lambda name, p: 50 if (name == "triton.few") == (len(p.x) <= 64) else 300)
    run = compiled(layer, select="measure", dynamic=True, with_inductor=True)
    for rows in (first, 2, 40, 600, 3000):
        check(layer, normal(rows, 64), run=run)
        assert ran[-1] == ("few" if rows <= 64 else "many")
    (decision,) = rocmfx.report().decisions
    assert "by size, triton.few, then triton.many" in decision.reason


def test_a_kernel_that_loses_at_another_size_is_refused(offer, price, layer):
    offer(Injected("few"))
    price(lambda name, p: 50 if len(p.x) <= 64 else 300)
    check(layer, normal(5, 64), select="measure", dynamic=True)
    (reason,) = refused("linear")
    assert "1024" in reason and reason.endswith("compile with dynamic=False")


def test_a_tie_at_the_first_size_does_not_hide_a_gain_at_another(offer, price, layer):
    offer(Injected("many"))
    price(lambda name, p: 100 if len(p.x) <= 64 else 50)
    check(layer, normal(5, 64), select="measure", dynamic=True)
    assert applied("linear") == ["triton.many"]


def test_a_first_call_with_many_rows_keeps_our_gemm_for_few(price, layer):
    price(lambda name, p: 50 if len(p.x) <= 64 else 100)
    check(layer, normal(72, 64), select="measure", dynamic=True)
    (decision,) = rocmfx.report().decisions
    assert decision.kernel == "triton.linear_in_place" and "at bf16[4, 64]" in decision.reason


def test_sizes_that_the_models_guards_rule_out_are_not_timed(offer, price, layer):
    offer(Injected("few"))
    price(lambda name, p: 50 if len(p.x) <= 100 else 300)
    compiled(lambda x: layer(x) if len(x) < 100 else x, select="measure", dynamic=True)(
        normal(5, 64)
    )
    assert applied("linear") == ["triton.few"]


def test_a_kernel_that_is_wrong_at_one_size_is_used_at_none(offer, price, layer):
    offer(Injected("flawed", lambda y: -y), Injected("sound"))
    flawed = {True: 20, False: "it failed its check"}
    price(lambda name, p: flawed[len(p.x) <= 64] if name == "triton.flawed" else 50)
    run = compiled(layer, select="measure", dynamic=True)
    for rows in (5, 100):
        check(layer, normal(rows, 64), run=run)
    assert applied("linear") == ["triton.sound"]


@pytest.mark.parametrize("flaw", ["failed its check", "was never checked"])
def test_a_shape_that_its_kernel_refuses_goes_to_no_suspect(offer, price, layer, flaw):
    few, many, suspect = Injected("few"), Injected("many"), Injected("suspect", lambda y: -y)
    few.refusal = many.refusal = lambda p, _: "seven" if surely(p.x.shape[0] == 7) else None
    if flaw == "was never checked":
        suspect.why_unverified = suspect.why_not_timed = lambda *_: flaw
        suspect.dynamic_sizes = lambda _: DynamicSizes.LARGE_GO_TO_VENDOR
    offer(suspect, few, many)
    times = {"triton.few": (50, 80), "triton.many": (80, 50), "triton.suspect": (flaw, flaw)}
    price(lambda name, p: times[name][len(p.x) > 64])
    run = compiled(layer, select="measure", dynamic=True)
    for rows in (5, 7):
        check(layer, normal(rows, 64), run=run)
    assert "by size" in rocmfx.report().decisions[0].reason


def test_a_problem_with_a_size_among_its_constants_keeps_one_kernel(price):
    price(lambda name, p: 50 if name.startswith("gluon") == (p.x.numel() < 10_000) else 80)
    run = compiled(lambda x: rocmfx.quantize_mxfp4(x), select="measure", dynamic=True)
    for x in (normal(5, 64), normal(9, 96)):
        assert all(map(torch.equal, run(x), rocmfx.quantize_mxfp4(x)))
    assert len(applied("mxfp4_quant")) == 1


def attend(q, mask):
    return F.scaled_dot_product_attention(q, q, q, mask)


def first_keys(count):
    return (torch.arange(32) < count).expand(1, 1, 32, 32).contiguous()


@pytest.mark.parametrize(("worst", "is_kept"), [(101, True), (130, False)])
def test_a_gain_from_a_sparse_mask_counts_only_if_no_mask_loses(offer, price, worst, is_kept):
    offer(Injected("skips"), problem=Attention)
    price(lambda name, p: worst if p.terms[0].tensor[..., 16:].any() else 30)
    check(attend, normal(1, 2, 32, 16), first_keys(8), select="measure")
    (decision,) = rocmfx.report().decisions
    assert decision.applied == is_kept != ("with a mask that saves no work" in decision.reason)


def test_it_is_the_length_that_is_varied_even_where_there_are_more_heads(offer, price):
    seen = set()
    offer(Injected("any"), problem=Attention)
    price(lambda name, p: seen.add(tuple(p.q.shape[1:3])) or 50)
    compiled(attend, select="measure", dynamic=True)(normal(1, 12, 9, 8), None)
    assert (12, 1024) in seen and max(heads for heads, _ in seen) == 12


def test_masks_of_one_shape_and_another_density_are_measured_apart(offer, price):
    offer(Injected("skips"), problem=Attention)
    price(lambda name, p: 100 if p.terms[0].tensor[..., 16:].any() else 30)
    for count in (32, 8):
        check(attend, normal(1, 2, 32, 16), first_keys(count), select="measure")
    assert [x.applied for x in rocmfx.report().decisions] == [False, True]
