"""Experts under `select="measure"`: samples that are valid, and checks that can fail."""

from dataclasses import replace

import pytest
import torch

from rocmfx.checks.timing import Timing
from rocmfx.kernels.experts.triton_kernel import TritonExperts, TritonRoutedLinear
from rocmfx.problems.experts import Experts, RoutedLinear
from rocmfx.selection import memory
from rocmfx.selection.time_site import _Bench
from tests.experts import spellings as s
from tests.experts.spellings import Block, E, H, WithRouter, check_block, dense, routed
from tests.support import applied, compiled, normal, refused


@pytest.fixture
def winning(stopwatch, monkeypatch):
    """Every kernel is faster than the original, in each round."""
    time_original = _Bench.time_original

    def slow(bench):
        assert isinstance(time_original(bench), Timing)
        return Timing(1000.0, 0.0, 0.0)

    monkeypatch.setattr(_Bench, "time_original", slow)


class Noting(TritonExperts):
    def __init__(self):
        self.seen = []

    def apply(self, problem, *rest):
        if type(problem.ids) is torch.Tensor:
            self.seen.append(problem.ids.clone())
        return super().apply(problem, *rest)


@pytest.mark.parametrize("spelling", [s.with_sentinels, s.by_bmm, s.by_matmul])
def test_even_and_skewed_routing_are_both_tried(winning, offer, spelling):
    offer(kernel := Noting(), problem=Experts)
    check_block(WithRouter(Block(spelling)), normal(20, H), normal(20, E), select="measure")
    assert {len(ids.unique()) for ids in kernel.seen} == {E, s.K}


def test_skipped_experts_are_checked_against_all_of_them(winning):
    compiled(Block(dense(True)), select="measure")(normal(20, H), None, normal(20, E))
    assert applied("experts") == ["triton.experts"] * 2


@pytest.mark.parametrize("has_memory", [True, False])
def test_a_kernel_that_always_uses_expert_0_is_refused(winning, offer, monkeypatch, has_memory):
    class Lazy(TritonExperts):
        def apply(self, problem, *rest):
            return super().apply(replace(problem, ids=problem.ids * 0), *rest)

    if not has_memory:  # the truth then comes from corners
        monkeypatch.setattr(memory, "scratch_bytes", lambda device: 2**14)
    offer(Lazy(), problem=Experts)
    x, ids, shares = routed()
    block = Block(s.by_bmm)
    check_block(block, x, ids * 0, shares, select="measure", kernels=["triton.routed_linear"] * 2)


def test_offsets_that_are_passed_in_are_made_to_fit_each_size(winning, offer):
    seen = []

    class Alone(TritonRoutedLinear):
        def apply(self, problem, *rest):
            if type(problem.x) is torch.Tensor:
                seen.append((len(problem.x), int(problem.ends[-1])))
            return super().apply(problem, *rest)

    offer(Alone(), problem=RoutedLinear)
    x, ends = normal(24, 32), torch.tensor([0, 5, 5, 19], dtype=torch.int32)
    torch._dynamo.mark_dynamic(x, 0)
    run = compiled(lambda x, w, ends: torch._grouped_mm(x, w.mT, ends), select="measure")
    run(x, normal(4, 16, 32), ends)
    assert (applied("experts"), refused("experts")) == (["triton.routed_linear"], [])
    assert len(set(seen)) > 2 and all(rows == last for rows, last in seen)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
@pytest.mark.parametrize("spelling", [s.with_sentinels, s.by_bmm])
def test_default_options_with_changing_shapes(spelling, mode):
    moe = WithRouter(Block(spelling, s.clamped, bias=True, widths=(512, 256))).cuda()
    run = torch.compile(moe, backend="rocmfx", mode=mode)
    for tokens in (1, 33, 2, 200, 33):
        logits = torch.randn(tokens, E, device="cuda")  # in fp32, where there are no ties
        check_block(moe, normal(tokens, 512, device="cuda"), logits, run=run, kernels=())
