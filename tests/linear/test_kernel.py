import random
from dataclasses import replace

import pytest
import torch

from rocmfx import targets
from rocmfx.kernels.activations import REFERENCES
from rocmfx.kernels.linear.examples import random_linear
from rocmfx.kernels.linear.reference import reference
from rocmfx.kernels.linear.tiles import GemmTile
from rocmfx.kernels.linear.triton_kernel import InPlaceLinear, ShuffledLinear
from tests.support import RDNA_TARGETS, assert_as_accurate, in_float64, solve

TARGETS = ("gfx90a", "gfx942", "gfx950", "gfx1250", *RDNA_TARGETS, "sm_90")
KERNELS = pytest.mark.parametrize(
    "kernel", [ShuffledLinear(), InPlaceLinear()], ids=lambda k: k.name
)


def random_problem(choose, device, scale=1):
    gated = choose.random() < 0.3
    widths = [16 * scale * choose.randint(1, 5) for _ in range(choose.randint(1, 4))]
    problem = random_linear(
        device,
        choose.choice([1, 1, 2, 15, 16, 17, 33, 64, 70]),
        widths[:1] * 2 if gated else widths,
        32 * choose.randint(1, 20 * scale),
        bias=True,
        dtype=choose.choice([torch.float16, torch.bfloat16]),
        activation=choose.choice(list(REFERENCES)),
        gated=gated,
        scale=choose.choice([1.0, 0.5]),
    )
    weights = problem.weights
    if choose.random() < 0.3:
        weights = tuple(w.t().contiguous().t() for w in weights[:1] * len(weights))
        problem = replace(problem, biases=problem.biases[:1] * len(weights))
    return replace(
        problem, weights=weights, biases=tuple(choose.choice([b, None]) for b in problem.biases)
    )


def assert_right(results, problem):
    for triple in zip(results, reference(problem), reference(problem.map(in_float64)), strict=True):
        assert_as_accurate(*triple)


@KERNELS
@pytest.mark.parametrize("seed", range(24))
def test_random_problems_with_each_targets_tiles(kernel, seed):
    choose = random.Random(seed)
    problem = random_problem(choose, "cpu")
    target = targets.named(TARGETS[seed % len(TARGETS)])
    assert_right(
        solve(kernel, problem, target, choose.choice(kernel.tiles(problem, target))), problem
    )


@KERNELS
@pytest.mark.parametrize("seed", range(6))
def test_splitting_k_among_workgroups(kernel, seed):
    problem = random_problem(random.Random(seed), "cpu")
    assert_right(solve(kernel, problem, "gfx942", GemmTile(16, 32, 128, 2, 3, 4, 2)), problem)


@pytest.mark.parametrize("seed", range(6))
def test_outputs_that_do_not_fill_their_tile(seed):
    problem = random_problem(random.Random(seed), "cpu")
    assert_right(
        solve(InPlaceLinear(), problem, "sm_90", GemmTile(16, 24, 64, 1, 1, 4, 2)), problem
    )


@pytest.mark.parametrize(("widths", "outputs"), [([4096, 1024, 1024], 48), ([8448], 64)])
def test_idle_compute_units_get_a_share(widths, outputs):
    problem = random_linear("meta", 16, widths, 4096)
    assert InPlaceLinear().tiles(problem, targets.named("sm_90"))[0].outputs == outputs


@KERNELS
def test_nan_reaches_only_its_own_row_and_column(kernel):
    problem = random_linear("cpu", 3, [48], 96)
    problem.x[1, 95] = problem.weights[0][47, 0] = torch.nan
    (got,) = solve(kernel, problem, "gfx942")
    assert torch.equal(got.isnan(), reference(problem)[0].isnan())


@pytest.mark.gpu
@KERNELS
@pytest.mark.parametrize("seed", range(6))
def test_random_problems_on_the_gpu_give_equal_bits_twice(kernel, seed):
    problem = random_problem(random.Random(seed), "cuda", scale=8)
    target = targets.of_device(problem.x.device)
    for tile in [*kernel.tiles(problem, target), ()]:
        first, second = (solve(kernel, problem, target, tile) for _ in range(2))
        assert_right(first, problem)
        assert all(map(torch.equal, first, second))
