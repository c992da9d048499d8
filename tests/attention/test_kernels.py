"""Our kernels against float64: interpreted for each target, and for real where there is a GPU."""

import dataclasses
import math
import random

import pytest
import torch

from rocmfx import accuracy, targets
from rocmfx.kernels.attention import OPERATION, layouts, summary
from rocmfx.kernels.attention.examples import (
    additive,
    hiding,
    paged,
    random_problem,
    visible,
    with_sinks,
)
from rocmfx.kernels.attention.reference import reference
from rocmfx.kernels.base import why_no_matrix_product
from rocmfx.problems.attention import Attention, MaskOp, Term
from tests.attention.agreement import assert_agrees
from tests.support import GLUON_TARGETS, in_float64, normal, skip_if_triton_is_too_old, solve

KERNELS = {kernel.name: kernel for kernel in OPERATION.kernels}
CPU, INF = torch.device("cpu"), math.inf
OURS = ["triton.attention", "gluon.attention", "gluon.attention_hopper"]
EMULATED = [
    *(("triton.attention", target) for target in ("gfx90a", "gfx1151", "sm_90")),
    *(("gluon.attention", target) for target in (*GLUON_TARGETS, "gfx1100", "gfx1201", "sm_90")),
    ("gluon.attention_hopper", "sm_90"),
]
PLACES = [
    *(pytest.param((name, target), id=f"{name}-{target}") for name, target in EMULATED),
    *(pytest.param((name, None), id=f"{name}-gpu", marks=pytest.mark.gpu) for name in OURS),
]


@dataclasses.dataclass
class Place:
    name: str
    target: targets.Target
    device: torch.device

    def solve(self, problem):
        is_paged = problem.table is not None and self.name == "gluon.attention"
        kernel = KERNELS["gluon.paged_attention" if is_paged else self.name]
        if not kernel.is_relevant(problem, self.target):
            pytest.skip(f"{kernel.name} does not serve this on {self.target.name}")
        return solve(kernel, problem, self.target)[0]

    def check(self, problem):
        assert_agrees(self.solve(problem), problem, reference)


def truth_of(problem):
    return reference(problem.map(in_float64))


@pytest.fixture(params=PLACES)
def place(request):
    name, emulated = request.param
    device = CPU if emulated else torch.device("cuda")
    target = targets.named(emulated) if emulated else targets.of_device(device)
    if reason := why_no_matrix_product(target):
        pytest.skip(reason)
    if name == "gluon.attention" and not layouts.exist_for(target):
        pytest.skip(f"{name} does not serve {target.name}")
    return Place(name, target, device)


def strided(rng, shape, dtype, device, is_aligned):
    """Random numbers, with the axes in any order and gaps between rows."""
    order = [*rng.sample(range(3), 3), 3] if is_aligned else rng.sample(range(4), 4)
    gap = rng.choice([0, 8] if is_aligned else [0, 3])
    sizes = [shape[axis] for axis in order]
    whole = normal(*sizes[:3], sizes[3] + gap, dtype=dtype, device=device)
    return whole[..., gap:].permute([order.index(axis) for axis in range(4)])


def random_term(rng, shape, dtype, device):
    batch, heads, n_queries, n_keys = (rng.choice([1, size]) for size in shape)
    n_queries, n_keys = rng.choice([n_queries, shape[2]]), shape[3]
    query, key = torch.arange(n_queries)[:, None], torch.arange(n_keys)
    ends = torch.randint(n_keys + 1, (batch, heads, 1, 1))
    mask = rng.choice(
        [
            lambda: (key < ends) | (query < 0),
            lambda: (key >= ends) & (key <= query + n_keys - n_queries),
            lambda: ((key - query).abs() < 90) | (key < ends // 16),
            lambda: (key // 64 + query // 64 + ends) % 3 == 0,
            lambda: torch.rand(batch, heads, n_queries, n_keys) < 0.5,
        ]
    )().to(device)
    low = rng.choice([-INF, torch.finfo(dtype).min if dtype == torch.bfloat16 else -INF, -30.0])
    return rng.choice(
        [
            Term(MaskOp.KEEP, mask, low),
            Term(MaskOp.DROP, ~mask, low),
            Term(MaskOp.ADD, torch.where(mask, 0, low).to(dtype), 1.0),
            Term(MaskOp.ADD, normal(*mask.shape, dtype=torch.float32, device=device), -0.5),
        ]
    )


def random_case(rng, place):
    is_aligned = place.name != "triton.attention" or rng.random() < 0.5
    is_hopper, device = place.name.endswith("hopper"), place.device
    dtype = rng.choice([torch.bfloat16, torch.float16])
    batch, kv_heads, group = rng.choice([(1, 1, 3), (2, 1, 1), (1, 2, 2), (2, 1, 2)])
    n_queries = rng.choice([17, 64, 150] if is_hopper else [1, 3, 11, 17, 64, 150])
    n_keys = rng.choice([1, 50, 128, 300, 384])
    sizes = [8, 40, 64, 72, 80, 96, 128, 160, 256] if is_aligned else [1, 20, 65]
    size, size_v = rng.choice(sizes), rng.choice(sizes)
    shape = batch, kv_heads * group, n_queries, n_keys
    terms = [random_term(rng, shape, dtype, device) for _ in range(rng.choice([0, 1, 1, 2]))]
    if len(terms) == 2:  # two of the lowest finite values have a finite sum only in float64
        terms[1] = Term(MaskOp.KEEP, terms[1].tensor.bool(), -INF)
    has_factor = not is_hopper and rng.random() < 0.2
    return Attention(
        strided(rng, (*shape[:3], size), dtype, device, is_aligned),
        strided(rng, (batch, kv_heads, n_keys, size), dtype, device, is_aligned),
        strided(rng, (batch, kv_heads, n_keys, size_v), dtype, device, is_aligned),
        scale=rng.choice([None, 0.1, -0.1]),
        factor=normal(1, shape[1], 1, 1, dtype=dtype, device=device) if has_factor else None,
        softcap=rng.choice([None, None, 3.0]),
        terms=tuple(terms),
        causal=rng.random() < 0.3,
        zero_empty_rows=rng.random() < 0.5,
        heads_inner=rng.random() < 0.5,
    )


@pytest.mark.parametrize("seed", range(12))
def test_random_problems(place, seed):
    place.check(random_case(random.Random(f"{seed} {place.name} {place.target.name}"), place))


def test_a_random_problem_with_sinks(place):
    rng = random.Random(f"sinks {place.name} {place.target.name}")
    problem = random_case(rng, place)
    shape = [rng.choice([1, size]) for size in problem.q.shape[:3]]
    dtype = rng.choice([problem.q.dtype, torch.float32])
    sinks = normal(*shape, 2, dtype=dtype, device=place.device)[..., 1:] * 2 + 3
    place.check(dataclasses.replace(problem, sinks=sinks))


@pytest.mark.parametrize("n_queries", [1, 20])
def test_extreme_sinks_beside_rows_that_are_hidden_throughout(place, n_queries, launches):
    """The batch holds a window, a row of minus infinity, and a row of the lowest finite value."""
    if place.device == CPU and place.target.name != "sm_90":
        pytest.skip("every target adds its sinks by the same steps")
    lowest = torch.finfo(torch.bfloat16).min
    term = additive(visible(place.device, 512, [512, 0, 0], window=150)[:, :, -n_queries:])
    term.tensor[1] = -INF
    sinks = torch.tensor([5, -INF, 3e38, lowest / 2, 200, INF, math.nan], device=place.device)
    fields = {"terms": (term,), "sinks": sinks.view(1, 7, 1, 1), "zero_empty_rows": False}
    problem = random_problem(place.device, 3, (7, 1), (n_queries, 512), 16, **fields)
    got, (truth,) = place.solve(problem), truth_of(problem)
    torch.testing.assert_close(got.double(), truth, atol=0.004, rtol=0.008, equal_nan=True)
    assert got[1, 1].isnan().all() and not got[1:, 0].any() and not got[:, 2].any()
    assert ("_merge" in launches) == (n_queries == 1) and "_route" in launches


def test_a_sink_counts_once_among_split_keys_and_pages(place, launches):
    problem = with_sinks(random_problem(place.device, 1, (4, 2), (2, 768), 32))
    place.check(paged(problem, 16))
    assert "_merge" in launches


def test_left_padding_with_the_lowest_finite_value_averages_every_key(place):
    mask = visible(place.device, 300, [300]) & (torch.arange(300, device=place.device) >= 170)
    problem = random_problem(place.device, 1, (1, 1), (300, 300), 32, terms=(additive(mask),))
    place.check(problem)
    assert accuracy.error(place.solve(problem)[0, 0, 0], problem.v[0, 0].double().mean(0)) < 0.005


def test_hidden_tiles_are_not_read(place):
    mask = visible(place.device, 512, [100])[:, :, -40:]
    problem = random_problem(place.device, 1, (1, 1), (40, 512), 32, terms=(additive(mask),))
    (truth,) = truth_of(problem)
    problem.k[:, :, 128:], problem.v[:, :, 128:] = math.nan, math.nan
    assert accuracy.error(place.solve(problem), truth) < 0.005


def test_nan_in_a_mask_or_a_query_reaches_its_row_alone(place):
    term = additive(visible(place.device, 384, [100])[:, :, -40:])
    problem = random_problem(place.device, 1, (1, 1), (40, 384), 32, terms=(term,))
    term.tensor[0, 0, 3, 380], problem.q[0, 0, 5, 0] = math.nan, math.nan
    rows = place.solve(problem)[0, 0].isnan()
    assert rows.all(1).nonzero().flatten().tolist() == rows.any(1).nonzero().flatten().tolist()
    assert rows.all(1).nonzero().flatten().tolist() == [3, 5]


def test_operands_off_a_boundary_and_shared_by_the_batch(place):
    problem = random_problem(place.device, 2, (2, 2), (20, 70), 32)
    k = normal(2 * 70 * 32 + 1, device=place.device)[1:].view(1, 2, 70, 32)
    place.check(
        dataclasses.replace(
            problem, k=k.expand(2, -1, -1, -1), v=problem.v[:1].expand_as(problem.v)
        )
    )


def test_offsets_past_32_bits(place):
    problem = random_problem(place.device, 1, (1, 1), (17, 3), 64)
    spread = torch.empty(2**31 + 64, dtype=torch.bfloat16, device=place.device)
    q = spread.as_strided((1, 1, 17, 64), (0, 0, 2**27, 1)).copy_(problem.q)
    got = place.solve(dataclasses.replace(problem, q=q))
    assert accuracy.error(got, truth_of(problem)[0]) < 0.005


@pytest.mark.parametrize(("n_queries", "page"), [(1, 16), (2, 128), (40, 24)])
def test_pages(place, n_queries, page):
    mask = visible(place.device, 384, [384, 50])[:, :, -n_queries:]
    problem = random_problem(place.device, 2, (4, 2), (n_queries, 384), 72, terms=(hiding(mask),))
    assert torch.equal(reference(paged(problem, page))[0], reference(problem)[0])
    place.check(paged(problem, page))


def test_more_jobs_than_workgroups(place):
    length = 300 if place.device == CPU else 4096
    if place.device == CPU:
        place.target = dataclasses.replace(place.target, compute_units=2)
    place.check(
        random_problem(
            place.device,
            1,
            (3, 1) if place.device == CPU else (18, 3),
            (length, length),
            16,
            causal=True,
        )
    )


@pytest.mark.parametrize(("batch", "heads"), [(1, 8), (2, 9), (1, 3), (4, 10)])
def test_six_chiplets_leave_no_head_out(batch, heads):
    problem = random_problem(CPU, batch, (heads, heads), (17, 20), 16)
    Place("triton.attention", targets.named("mi300a"), CPU).check(problem)


def visits(*terms, causal=False):
    """The plain tiles and the edited tiles of each block of 16 queries, in tiles of 16 keys."""
    given = [x.tensor for x in terms], [x.edit for x in terms], [x.number for x in terms]
    blocks = summary.summarise(*given, causal, 64, 64, 1e8, 16, 16).view(4, 6).tolist()
    return [(rest[:plain], rest[plain:count]) for plain, count, *rest in blocks]


@pytest.mark.parametrize("spell", [hiding, additive])
def test_summary_of_a_window(spell):
    expected = [([], [0]), ([0], [1]), ([1], [0, 2]), ([2], [1, 3])]
    assert visits(spell(visible(CPU, 64, [64], window=32))) == expected


def test_summary_judges_masks_together():
    causal, unpadded = visible(CPU, 64, [64]), (torch.arange(64) >= 20).view(1, 1, 1, 64)
    lowest = Term(MaskOp.KEEP, unpadded, torch.finfo(torch.bfloat16).min)
    everything = [], [0, 1, 2, 3]  # a row before 20 has all its keys at the lowest value
    assert visits(additive(causal), lowest)[:3] == [everything, everything, ([], [1, 2])]


def test_summary_keeps_tiles_that_a_mild_mask_only_dims():
    assert visits(Term(MaskOp.DROP, ~visible(CPU, 64, [64]), -1e4))[0] == ([], [0, 1, 2, 3])
    assert visits(Term(MaskOp.KEEP, visible(CPU, 64, [64]), 0.0))[1] == ([0], [1, 2, 3])


@pytest.mark.parametrize(
    ("name", "target", "size", "reason"),
    [
        ("gluon.attention", "gfx90a", 64, "no layouts for gfx90a"),
        ("gluon.attention", "gfx942", 20, "20, is not a multiple of 8"),
        ("triton.attention", "gfx942", 264, "264, outside 1 to 256"),
        ("triton.attention", "cpu", 64, "not on a GPU"),
    ],
)
def test_refusals(name, target, size, reason):
    problem = random_problem(CPU, 1, (1, 1), (32, 32), size)
    skip_if_triton_is_too_old(given := KERNELS[name].refusal(problem, targets.named(target)))
    assert reason in given


@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float16, 1e4), (torch.bfloat16, 1e4), (torch.bfloat16, 1e15)]
)
@pytest.mark.parametrize("form", ["plain", "causal", "all negative", "all equal", "decoding"])
def test_huge_finite_scores_pick_the_largest(place, form, dtype, size):
    lengths = 1 if form == "decoding" else 130, 256
    problem = random_problem(place.device, 1, (2, 1), lengths, 32, dtype, causal=form == "causal")
    q, k = problem.q * size, problem.k * size
    if form == "all negative":
        q, k = q.abs(), -k.abs()
    if form == "all equal":  # with one feature, so that no order of summing breaks the tie
        k = torch.zeros_like(k).index_fill(3, torch.tensor([0], device=k.device), size)
    problem = dataclasses.replace(problem, q=q, k=k)
    assert accuracy.error(place.solve(problem), truth_of(problem)[0]) < 0.01
