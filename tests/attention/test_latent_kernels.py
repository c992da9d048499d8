"""The kernels of latent attention against float64, and against the expansion that they replace."""

import dataclasses
import math
import random

import pytest
import torch

from rocmfx import accuracy, targets
from rocmfx.kernels.attention.examples import additive, hiding, visible
from rocmfx.kernels.latent_attention import AtenLatentAttention, TritonLatentAttention
from rocmfx.kernels.latent_attention.examples import Sizes, random_problem
from rocmfx.kernels.latent_attention.reference import reference
from tests.attention.agreement import assert_agrees
from tests.attention.test_kernels import random_term
from tests.support import in_float64, skip_if_triton_is_too_old, solve

ATEN, TRITON = AtenLatentAttention(), TritonLatentAttention()
SMALL = Sizes(64, 16, 16, 24)
PLACES = [
    *(pytest.param((TRITON, x), id=f"triton-{x}") for x in ("gfx942", "gfx1100", "sm_90")),
    pytest.param((ATEN, "cpu"), id="aten-cpu"),
    *(
        pytest.param((x, None), id=f"{x.provider}-gpu", marks=pytest.mark.gpu)
        for x in (TRITON, ATEN)
    ),
]


@dataclasses.dataclass
class Place:
    kernel: object
    target: targets.Target
    device: torch.device

    def solve(self, problem, tile=None):
        return solve(self.kernel, problem, self.target, tile)[0]

    def check(self, problem, tile=None):
        assert_agrees(self.solve(problem, tile), problem, reference)


def truth_of(problem):
    return reference(problem.map(in_float64))


@pytest.fixture(params=PLACES)
def place(request):
    kernel, emulated = request.param
    device = torch.device("cpu" if emulated else "cuda")
    return Place(kernel, targets.named(emulated) if emulated else targets.of_device(device), device)


def spread(rng, tensor):
    """The same values, perhaps with gaps between rows or with the columns outermost."""
    gap = tensor.new_zeros(*tensor.shape[:-1], rng.choice([0, 3, 8]))
    padded = torch.cat([gap, tensor], -1)[..., gap.shape[-1] :]
    return rng.choice([padded, padded, tensor.mT.contiguous().mT])


@pytest.mark.parametrize("seed", range(4))
def test_random_problems(place, seed):
    rng = random.Random(f"{seed} {place.target.name}")
    dtype = rng.choice([torch.bfloat16, torch.float16])
    batch, heads, n_queries = rng.choice([(1, 3, 1), (2, 16, 1), (1, 5, 7), (2, 2, 20), (1, 20, 2)])
    shape = batch, heads, n_queries, rng.choice([1, 50, 128, 200])
    sizes = Sizes(rng.choice([20, 64, 96, 256, 512, 600]), rng.choice([0, 6, 64, 136]), 16, 24)
    problem = random_problem(place.device, batch, heads, shape[2:], sizes, dtype)
    problem = dataclasses.replace(
        problem.map(lambda x: spread(rng, x)),
        scale=rng.choice([0.1, -0.1]),
        terms=tuple(random_term(rng, shape, dtype, place.device) for _ in range(rng.randrange(2))),
        causal=rng.random() < 0.2,
        zero_empty_rows=rng.random() < 0.5,
    )
    place.check(problem, rng.choice(place.kernel.tiles(problem, place.target)))


@pytest.mark.parametrize("zero_empty_rows", [True, False])
def test_sequences_that_are_hidden_throughout(place, zero_empty_rows):
    term = additive(visible(place.device, 260, [100, 0, 0])[:, :, -1:])
    term.tensor[1] = -math.inf
    fields = {"terms": (term,), "zero_empty_rows": zero_empty_rows}
    problem = random_problem(place.device, 3, 2, (1, 260), SMALL, **fields)
    place.check(problem)


def test_hidden_tiles_are_not_read_and_the_rest_are_split(launches):
    mask = visible("cpu", 512, [128])[:, :, -2:]
    problem = random_problem("cpu", 1, 20, (2, 512), SMALL, terms=(hiding(mask),))
    (truth,) = truth_of(problem)
    problem.latents[:, 128:], problem.k_rotary[:, 128:] = math.nan, math.nan
    assert accuracy.error(solve(TRITON, problem, "gfx950")[0], truth) < 0.01
    assert launches == ["_survey", "_route", "_latent_attention", "_merge"]


def test_a_cache_with_offsets_past_32_bits(place):
    problem = random_problem(place.device, 1, 2, (1, 17), SMALL)
    memory = torch.empty(2**31 + 64, dtype=torch.bfloat16, device=place.device)
    latents = memory.as_strided((1, 17, 64), (0, 2**27, 1)).copy_(problem.latents)
    got = place.solve(dataclasses.replace(problem, latents=latents))
    assert accuracy.error(got, truth_of(problem)[0]) < 0.01


def test_no_keys_give_zeros(place):
    got = place.solve(random_problem(place.device, 2, 2, (1, 0), SMALL))
    assert got.shape == (2, 2, 1, SMALL.value) and not got.any()


def test_the_reference_is_the_formula():
    p = random_problem("cpu", 1, 3, (2, 9), SMALL, torch.float64)
    for head in range(3):
        k, v = (p.latents[0] @ x[head].T for x in (p.key_weight, p.value_weight))
        scores = p.q[0, head] @ k.T + p.q_rotary[0, head] @ p.k_rotary[0].T
        torch.testing.assert_close(reference(p)[0][0, head], (scores * p.scale).softmax(-1) @ v)


@pytest.mark.parametrize(
    ("target", "n_queries", "dtype", "reason"),
    [
        ("cpu", 1, torch.bfloat16, "not on a GPU"),
        ("gfx942", 1, torch.float32, "the dtype is fp32"),
        ("gfx942", 65, torch.bfloat16, "up to 64 queries, not 65"),
    ],
)
def test_refusals(target, n_queries, dtype, reason):
    problem = random_problem("meta", 1, 2, (n_queries, 99), SMALL, dtype)
    skip_if_triton_is_too_old(given := TRITON.refusal(problem, targets.named(target)))
    assert reason in given
