"""Our backward kernels against float64: interpreted for each target, and for real on a GPU."""

import dataclasses
import math
import random

import pytest
import torch

from rocmfx import accuracy, targets
from rocmfx.kernels.attention import OPERATION, summary
from rocmfx.kernels.attention.backward import routes
from rocmfx.kernels.attention.backward.examples import gradients_of
from rocmfx.kernels.attention.examples import (
    additive,
    hiding,
    paged,
    random_problem,
    visible,
    with_sinks,
)
from rocmfx.kernels.attention.reference import log_sums
from rocmfx.problems.attention import Attention, AttentionGradients, MaskOp, Term
from rocmfx.problems.corners import cut
from tests.attention.test_kernels import EMULATED, KERNELS, OURS, random_term, strided
from tests.support import in_float64, normal, poisoned, skip_if_triton_is_too_old, solve

BACKWARD = OPERATION.backward
TRITON, HOPPER = "triton.attention_backward", "gluon.attention_backward_hopper"
BY_NAME = {kernel.name: kernel for kernel in BACKWARD.kernels}
CPU, INF = torch.device("cpu"), math.inf
ON_GPU = [pytest.param((x, None), id=f"{x}-gpu", marks=pytest.mark.gpu) for x in (TRITON, HOPPER)]


def places(*emulated):
    chosen = [*(pytest.param(pair, id="-".join(pair)) for pair in emulated), *ON_GPU]
    return pytest.mark.parametrize("place", chosen, indirect=True)


both_kernels = places((TRITON, "sm_90"), (HOPPER, "sm_90"))


@dataclasses.dataclass
class Place:
    name: str
    target: targets.Target
    device: torch.device

    def solve(self, problem):
        if not BY_NAME[self.name].is_relevant(problem, self.target):
            pytest.skip(f"{self.name} does not serve this on {self.target.name}")
        return solve(BY_NAME[self.name], problem, self.target)

    def check(self, problem):
        assert_agree(gradients := self.solve(problem), problem)
        return gradients


@pytest.fixture
def place(request):
    name, emulated = request.param
    device = CPU if emulated else torch.device("cuda")
    return Place(name, targets.named(emulated) if emulated else targets.of_device(device), device)


def assert_agree(gradients, problem):
    eagers, truths = BACKWARD.reference(problem), BACKWARD.reference(problem.map(in_float64))
    for got, eager, truth in zip(gradients, eagers, truths, strict=True):
        assert (got.shape, got.dtype) == (eager.shape, eager.dtype)
        rounding = torch.finfo(problem.forward.q.dtype).eps
        # Eager rounds its masked scores to 16 bits, which in a hidden row leaves nothing of them.
        allowed = max(2 * min(accuracy.error(eager, truth), 0.02), rounding)
        # A sum of a few numbers may cancel by luck, in the truth or in eager's error.
        if got.numel() < 16 or truth.abs().max() < 1e-9:
            scale = problem.upstream[0].double().norm().item()
            torch.testing.assert_close(got.double(), truth, rtol=allowed, atol=2 * rounding * scale)
        else:
            assert accuracy.error(got, truth) <= allowed


def random_case(rng, place):
    is_hopper, device = place.name == HOPPER, place.device
    is_aligned = is_hopper or rng.random() < 0.5
    dtype = rng.choice([torch.bfloat16, torch.float16])
    batch, kv_heads, group = rng.choice([(1, 1, 3), (2, 1, 1), (1, 2, 1), (1, 2, 2)])
    is_large = place.target.vendor == "nvidia"  # the interpreter is slow with AMD's small tiles
    n_queries = rng.choice([17, 64, 150] if is_hopper else [1, 11, 64, 150 if is_large else 70])
    n_keys = rng.choice([50, 128, 300] if is_large else [1, 50, 96, 130])
    sizes = [8, 40, 64, 72, 128, 160, 256] if is_aligned else [2, 20, 65]
    size, size_v = rng.choice(sizes), rng.choice(sizes)
    shape = batch, kv_heads * group, n_queries, n_keys
    terms = [random_term(rng, shape, dtype, device) for _ in range(rng.choice([0, 1, 1, 2]))]
    if len(terms) == 2:  # two of the lowest finite values have a finite sum only in float64
        terms[1] = Term(MaskOp.KEEP, terms[1].tensor.bool(), rng.choice([-INF, -3.0]))

    def by_row(chance):
        sizes = [rng.choice([1, size]) for size in shape[:3]]
        return normal(*sizes, 1, dtype=dtype, device=device) if rng.random() < chance else None

    forward = Attention(
        strided(rng, (*shape[:3], size), dtype, device, is_aligned),
        strided(rng, (batch, kv_heads, n_keys, size), dtype, device, is_aligned),
        strided(rng, (batch, kv_heads, n_keys, size_v), dtype, device, is_aligned),
        scale=rng.choice([None, 0.1, -0.1]),
        factor=by_row(0 if is_hopper else 0.3),
        softcap=rng.choice([None, None, 3.0]),
        terms=tuple(terms),
        causal=rng.random() < 0.3,
        sinks=by_row(0.3),
    )
    wanted = [x.is_floating_point() and rng.random() < 0.8 for x in forward.tensors()]
    wanted[rng.randrange(3)] = True
    upstream = strided(rng, (*shape[:3], size_v), dtype, device, rng.random() < 0.7)
    return AttentionGradients(forward, tuple(wanted), (upstream,), gradients_of(forward).kept)


@pytest.mark.parametrize("seed", range(8))
@places((TRITON, "gfx942"), (TRITON, "sm_90"), (HOPPER, "sm_90"))
def test_random_problems(place, seed):
    torch.manual_seed(seed)
    place.check(random_case(random.Random(f"{seed} {place.name} {place.target.name}"), place))


@places(*((TRITON, target) for target in ("gfx950", "gfx1250", "gfx1100", "gfx1201")))
def test_the_tiles_of_other_targets(place):
    term = hiding(visible(place.device, 76, [76], window=40))
    problem = random_problem(place.device, 1, (2, 1), (76, 76), 72, terms=(term,))
    place.check(gradients_of(problem))


@pytest.mark.parametrize(
    ("name", "target"),
    [*EMULATED[2:], *(pytest.param(name, None, marks=pytest.mark.gpu) for name in OURS)],
)
@pytest.mark.parametrize("n_queries", [2, 40])
def test_forward_kernels_keep_the_log_sum_exp(name, target, n_queries, launches):
    device = CPU if target else torch.device("cuda")
    kernel, target = KERNELS[name], targets.named(target) if target else targets.of_device(device)
    term = additive(visible(device, 520, [520, 0])[:, :, -n_queries:])
    problem = random_problem(device, 2, (2, 1), (n_queries, 520), 16, terms=(term,))
    problem = with_sinks(problem) if target.name in ("sm_90", "gfx942") else problem
    if reason := kernel.refusal(problem, target):
        pytest.skip(reason)
    with poisoned():
        (out,), (kept, sums) = kernel.apply_keeping(problem, (), (), target, ())
    assert kept is out and torch.equal(out, solve(kernel, problem, target)[0])
    assert ("_merge" in launches) == (n_queries == 2)
    truth = log_sums(problem).double()
    is_held = sums.isfinite().all(-1)  # else the sink has taken all the weight, and the result is 0
    assert is_held[0].all() and not out[~is_held].any()
    assert ((sums - truth).sum(-1)[is_held].abs() < 1e-4).all()


@both_kernels
def test_empty_rows_and_low_log_sums_beside_a_ragged_last_tile(place):
    bias = torch.full((1, 1, 24, 40), -120.0, dtype=torch.bfloat16, device=place.device)
    bias[:, :, 0] = bias[..., 33:] = -INF
    fields = {"terms": (Term(MaskOp.ADD, bias, 1.0),), "zero_empty_rows": False}
    forward = random_problem(place.device, 2, (2, 2), (24, 40), 64, **fields)
    dq, dk, dv, of_bias = place.check(gradients_of(forward, bias))
    assert not (dq[:, :, 0].any() or dk[:, :, 33:].any() or dv[:, :, 33:].any())
    assert not of_bias[bias.isinf()].any()


@pytest.mark.parametrize("spell", [additive, lambda mask: Term(MaskOp.KEEP, mask, -1e30)])
@both_kernels
def test_rows_filled_with_a_huge_value_average_every_key(place, spell):
    mask = visible(place.device, 270, [270]) & (torch.arange(270, device=place.device) >= 70)
    place.check(
        gradients_of(random_problem(place.device, 1, (1, 1), (270, 270), 16, terms=(spell(mask),)))
    )


@both_kernels
def test_hidden_tiles_are_not_read(place):
    document = torch.arange(384, device=place.device) // 128
    mask = visible(place.device, 384, [384]) & (document[:, None] == document)
    problem = gradients_of(
        random_problem(place.device, 1, (2, 1), (384, 384), 16, terms=(hiding(mask),))
    )
    clean = place.check(problem)
    for tensor in (*problem.forward.tensors()[:3], *problem.upstream):
        tensor[:, :, 128:256] = math.nan
    for got, before in zip(place.solve(problem), clean):
        assert torch.equal(got[:, :, document != 1], before[:, :, document != 1])


@both_kernels
def test_heads_of_a_group_with_masks_of_their_own(place):
    masks = [visible(place.device, 270, [270], window)[:, :, 120:] for window in (270, 20)]
    term = hiding(torch.cat(masks, 1))
    place.check(
        gradients_of(random_problem(place.device, 1, (2, 1), (150, 270), 16, terms=(term,)))
    )


@pytest.mark.parametrize("shared", [(), (0,), (1, 2), (0, 1), (0, 3), (0, 1, 2), (2, 3)])
@places((TRITON, "sm_90"))
def test_a_learned_bias_with_each_broadcast(place, shared):
    shape = [1 if axis in shared else n for axis, n in enumerate((2, 4, 70, 80))]
    bias = Term(MaskOp.ADD, normal(*shape, dtype=torch.float32, device=place.device), 0.5)
    filled = Term(MaskOp.DROP, torch.rand(1, 1, 70, 80, device=place.device) < 0.2, 1.0)
    forward = random_problem(place.device, 2, (4, 2), (70, 80), 16, terms=(bias, filled))
    only = tuple(x is bias.tensor for x in forward.tensors())
    place.check(dataclasses.replace(gradients_of(forward), wanted=only))


@both_kernels
def test_extreme_sinks(place):
    sinks = torch.tensor([2, -INF, 3e38, -3e38, 200], device=place.device).view(1, 5, 1, 1)
    term = hiding(visible(place.device, 20, [20, 0]))
    forward = random_problem(place.device, 2, (5, 1), (20, 20), 16, terms=(term,), sinks=sinks)
    kept = KERNELS["triton.attention"].apply_keeping(forward, (), (), place.target, ())[1]
    place.check(dataclasses.replace(gradients_of(forward, sinks), kept=kept))


@both_kernels
def test_an_upstream_of_one_number_and_more_keys_than_causal_queries(place):
    problem = gradients_of(random_problem(place.device, 1, (2, 2), (40, 270), 16, causal=True))
    ones = problem.forward.q.new_ones(()).expand_as(problem.kept[0])
    gradients = place.check(dataclasses.replace(problem, upstream=(ones,)))
    assert [x.stride()[1:] for x in gradients] == [x.stride()[1:] for x in problem.wanted_tensors()]


@both_kernels
def test_few_long_jobs_and_many_short_ones(place):
    if place.device == CPU:
        place.target = dataclasses.replace(place.target, compute_units=3)
    for lengths in ((520, 20), (20, 1030)):
        problem = gradients_of(random_problem(place.device, 1, (2, 1), lengths, 16))
        first = place.check(problem)
        assert place.device == CPU or all(map(torch.equal, first, place.solve(problem)))


def test_unwanted_gradients_cost_no_launch(launches):
    problem = gradients_of(random_problem(CPU, 1, (1, 1), (20, 20), 16))
    Place(TRITON, targets.named("gfx942"), CPU).check(
        dataclasses.replace(problem, wanted=(False, False, True))
    )
    assert launches == ["_note", "_sweep"]


def test_transposed_summary_of_a_window():
    given = summary.summarise([visible(CPU, 64, [64], 32)], [1], [-INF], False, 64, 64, 1e8, 16, 16)
    tiles = routes.transpose(given, 1, 4, 4).view(4, 6).tolist()
    visits = [(rest[:plain], rest[plain:count]) for plain, count, *rest in tiles]
    assert visits == [([1], [0, 2]), ([2], [1, 3]), ([3], [2]), ([], [3])]


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("learns_sinks", [False, True])
def test_a_corner_has_a_stretch_of_each_gradient(learns_sinks, last):
    forward = with_sinks(random_problem(CPU, 2, (4, 2), (8, 8), 8, torch.float64, causal=True))
    problem = gradients_of(forward, forward.sinks if learns_sinks else None)
    corner = problem.corner(4, last)
    assert corner.kept[1].shape[:2] == (2 if learns_sinks else 1, 2)
    for part, whole in zip(BACKWARD.reference(corner), BACKWARD.reference(problem), strict=True):
        torch.testing.assert_close(part, cut(whole, part.shape, last))


def test_pages_are_refused():
    problem, target = random_problem(CPU, 1, (1, 1), (32, 32), 16), targets.named("gfx942")
    gradients = dataclasses.replace(gradients_of(problem), forward=paged(problem, 16))
    skip_if_triton_is_too_old(reason := BY_NAME[TRITON].refusal(gradients, target))
    assert reason == KERNELS["triton.attention"].why_not_trained(gradients.forward, target)
    assert "pages" in reason
