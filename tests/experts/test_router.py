"""The router's softmax and top-k in one launch, with the very ids that a GPU's `topk` chooses."""

import math
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch

import rocmfx
from rocmfx import targets
from rocmfx.checks.timing import Timing
from rocmfx.kernels.router import reference
from rocmfx.kernels.router.examples import random_router
from rocmfx.kernels.router.triton_kernel import TritonRouter
from rocmfx.passes.experts import router
from rocmfx.problems.router import Router
from rocmfx.selection.time_site import _Bench
from tests.experts import spellings as s
from tests.experts.spellings import Block, E, H, K, WithRouter, check_block
from tests.experts.test_models import ONLY_EXPERTS, small
from tests.support import applied, assert_as_accurate, compiled, in_float64, normal, refused, solve

CPU, FP32, BF16 = torch.device("cpu"), torch.float32, torch.bfloat16


def with_specials(problem):
    """Ties in every row, and rows with NaN of both signs, infinities and underflow."""
    scores = (problem.scores * 2).round() + 0.0
    scores[0, -1], scores[1, 1:], scores[2], scores[3, 0] = math.nan, -math.inf, 1, math.inf
    scores[4, -1], scores[5, -1] = 300, -math.nan
    return replace(problem, scores=scores)


@pytest.mark.parametrize(
    ("softmax", "choice", "dtype", "fields", "name"),
    [
        ("first", (8, 128), BF16, {}, "sm_90"),
        ("first", (6, 160), FP32, {"epsilon": None, "scale": 2.5}, "gfx942"),
        ("first", (2, 8), BF16, {"ranked": BF16, "epsilon": 0.5}, "gfx1100"),
        ("last", (4, 32), torch.float16, {}, "gfx950"),
        ("last", (3, 3), BF16, {"dtype": FP32}, "sm_90"),
        ("done", (1, 5), FP32, {"epsilon": None}, "gfx942"),
    ],
)
def test_the_kernel_chooses_the_lowest_ids_among_equals(softmax, choice, dtype, fields, name):
    plain = replace(random_router(CPU, 11, choice, softmax, dtype), **fields)
    spread = replace(plain, scores=plain.scores.T.contiguous().T[:7])
    for problem in (spread, with_specials(plain)):
        ids, shares = solve(TritonRouter(), problem, name)
        expected, eager = reference.router(problem)
        ranked = torch.float64 if problem.ranked == FP32 else problem.ranked
        wide = replace(problem.map(in_float64), ranked=ranked, dtype=torch.float64)
        assert torch.equal(ids, expected)
        assert_as_accurate(shares, eager, reference.router(wide)[1])


@pytest.mark.parametrize(("name", "chosen"), [("sm_90", [2, 0]), ("gfx942", [0, 1])])
def test_zeros_of_both_signs_rank_as_each_vendors_topk_has_them(name, chosen):
    problem = Router(torch.tensor([[-0.0, -0.0, 0.0, -1.0]]), 2, "last", FP32, FP32)
    assert solve(TritonRouter(), problem, name)[0].tolist() == [chosen]


@pytest.mark.parametrize(("name", "lanes"), [("sm_90", 32), ("gfx942", 64)])
def test_the_softmax_adds_up_in_the_order_of_pytorchs(name, lanes):
    scores = torch.randn(16, 256)
    powers = torch.from_numpy(np.exp((scores - scores.amax(1, True)).numpy()))
    total = sum(powers.split(lanes, 1))
    while total.shape[1] > 1:
        total = sum(total.chunk(2, 1))
    ids, shares = solve(TritonRouter(), Router(scores, 4, "first", FP32, FP32), name)
    assert torch.equal(shares, (powers / total).gather(1, ids))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, torch.float16, FP32])
@pytest.mark.parametrize("choice", [(2, 8), (4, 60), (8, 128), (10, 512)])
@pytest.mark.parametrize("softmax", ["first", "done", "last"])
@pytest.mark.parametrize("tokens", [6, 4096])
def test_the_ids_are_those_of_this_gpus_topk(tokens, softmax, choice, dtype):
    device = torch.device("cuda")
    plain = replace(random_router(device, tokens, choice, softmax, dtype), epsilon=None)
    problems = {"random": plain, "specials": with_specials(plain)}
    for name, ((_, fill),) in plain.hard_cases().items():
        problems[name] = plain.map(torch.empty_like)
        fill(problems[name].scores, torch.Generator(device).manual_seed(0))
    for name, problem in problems.items():
        ids, shares = solve(TritonRouter(), replace(problem, dtype=FP32), targets.of_device(device))
        scores = problem.scores.softmax(1, FP32) if softmax == "first" else problem.scores
        highest, expected = scores.topk(problem.k)
        assert torch.equal(ids.sort().values, expected.sort().values), name
        if softmax != "last":
            torch.testing.assert_close(shares, highest.float(), rtol=0, atol=0, equal_nan=True)


@pytest.fixture
def gpu_ties(monkeypatch):
    """Makes the CPU's `topk` break ties as a GPU's does."""

    def topk(x, k, dim=-1, largest=True, sorted=True):
        ranked = x.sort(dim=dim, descending=largest, stable=True)
        return tuple(each.narrow(dim, 0, k).contiguous() for each in ranked)

    monkeypatch.setattr(router, "why_ties_differ", lambda scores, options: None)
    with warnings.catch_warnings(), torch.library._scoped_library("aten", "IMPL") as library:
        warnings.filterwarnings("ignore", "(?s).*verriding")
        library.impl("topk", topk, "CPU")
        yield


@pytest.fixture
def checked(gpu_ties, monkeypatch):
    """As if measuring had checked the kernel on this GPU."""
    monkeypatch.setattr(TritonRouter, "why_unverified", lambda *case: None)


class Routed(WithRouter):
    def __init__(self, route, spelling=s.by_bmm):
        super().__init__(Block(spelling))
        self.route = route

    def routed(self, x, logits):
        shares, ids = self.route(logits)
        return x, ids, shares


def renormalised(logits):
    shares, ids = logits.softmax(-1, FP32).topk(K)
    shares /= shares.sum(-1, keepdim=True)
    return shares.to(logits.dtype), ids


def scaled(logits):
    shares, ids = logits.float().softmax(1).topk(K, sorted=False)
    return shares / (shares.sum(1, True) + 0.25) * 2.5, ids


def softmax_last(logits):
    highest, ids = logits.topk(K)
    return highest.softmax(1), ids


def rounded(logits):
    return logits.softmax(1).topk(K)


def tied(tokens=6):
    return normal(tokens, H), normal(tokens, E).round() + 0.0


def left_in(moe, *args, **options):
    """Checks the result, and gives the ops of the rewritten graph."""
    from rocmfx.backend import Backend

    ops = []

    def note(graph, inputs, settings):
        ops.extend(str(node.target) for node in graph.graph.nodes if node.op == "call_function")
        return graph.forward

    options = {"emulate": "gfx942", "select": "force", "strict": True} | options
    check_block(moe, *args, run=torch.compile(moe, backend=Backend(note), options=options))
    return {op.split(".")[1] for op in ops if op.startswith("aten.")} - {"reshape", "view"}


@pytest.mark.parametrize(
    ("route", "spelling"),
    [
        (renormalised, s.by_sorting),
        (scaled, s.by_bmm),
        (softmax_last, s.by_sorting),
        (rounded, s.by_einsum),
    ],
)
def test_the_whole_router_is_one_launch(checked, route, spelling):
    left = left_in(Routed(route, spelling), *tied())
    assert applied("fusions") == ["triton.router"]
    assert not left & {"softmax", "topk", "sum", "div", "div_", "mul", "add"}


def test_unchecked_the_softmax_stays_in_the_graph(gpu_ties):
    left = left_in(Routed(renormalised), *tied())
    assert "softmax" in left and not left & {"topk", "sum", "div_"}
    assert 'joins only where select="measure"' in rocmfx.report().decisions[-1].reason


def test_one_graph_serves_any_number_of_tokens_under_inductor(checked):
    moe = Routed(renormalised, s.by_sorting)
    run = compiled(moe, dynamic=True, with_inductor=True)
    for tokens in (5, 9):
        check_block(moe, *tied(tokens), run=run)
    assert applied("fusions") == ["triton.router"]


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3"])
def test_the_routers_of_transformers(checked, name):
    moe, x = small(name).model.layers[0].mlp, normal(1, 5, 64)
    torch.testing.assert_close(compiled(moe, **ONLY_EXPERTS)(x), moe(x), rtol=0.02, atol=0.1)
    assert applied("fusions") == ["triton.router"] * (name != "deepseek_v3")


def by_position(logits):
    shares, ids = renormalised(logits)
    return shares * torch.arange(K), ids


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda moe, x, logits: renormalised(logits), "its ids are returned"),
        (lambda moe, x, logits: softmax_last(logits)[0] * 2, None),
        (lambda moe, x, y: (moe(x, (r := scaled(y))[1], r[0]), r[0]), "its shares are returned"),
        (lambda moe, x, y: moe(x, *by_position(y)[::-1]), "its ids are used by another kernel"),
        (lambda moe, x, logits: logits.softmax(0).topk(K), None),
        (lambda moe, x, logits: logits.softmax(1).topk(K, largest=False), None),
        (lambda moe, x, logits: logits.repeat(1, 200).softmax(1).topk(1), "among 800"),
    ],
)
def test_near_misses_are_left_alone(checked, function, reason):
    args = Block(s.by_bmm), *tied()
    torch.testing.assert_close(compiled(function)(*args), function(*args), rtol=0.02, atol=0.05)
    assert not applied("fusions")
    assert [reason in each for each in refused("fusions")] == [True] * bool(reason)


def test_one_id_has_no_order_and_a_softmax_that_is_returned_stays(checked):
    def function(logits):
        probabilities = logits.softmax(-1)
        return probabilities, *probabilities.topk(1)

    logits = normal(2, 3, E).round()
    assert all(map(torch.equal, compiled(function)(logits), function(logits)))
    assert "its result is also returned" in rocmfx.report().decisions[0].reason
    assert applied("fusions") == ["triton.router"]


def test_the_option_turns_it_off(checked):
    assert "topk" in left_in(Routed(renormalised), *tied(), fusions=False)


def test_a_cpu_keeps_its_own_topk():
    check_block(Routed(renormalised), *tied())
    assert "a CPU's topk chooses other ids" in refused("fusions")[0]


@pytest.mark.parametrize("is_right", [True, False])
def test_measuring_checks_the_ids_on_ties(gpu_ties, stopwatch, offer, monkeypatch, is_right):
    class HighestIds(TritonRouter):
        def apply(self, problem, *rest):
            ids, shares = super().apply(problem.map(lambda x: x.flip(1)), *rest)
            return problem.scores.shape[1] - 1 - ids, shares

    monkeypatch.setattr(_Bench, "time_original", lambda bench: Timing(1000.0, 0.0, 0.0))
    offer(TritonRouter() if is_right else HighestIds(), problem=Router)
    check_block(Routed(softmax_last), normal(3, H), torch.randn(3, E), select="measure")
    assert applied("fusions") == ["triton.router"] * is_right
    assert is_right or refused("fusions")[0].startswith("with tied scores, ")
