"""The 16-bit GEMM with parts."""

import random
from dataclasses import replace

import pytest
import torch

from rocmfx import _triton, targets
from rocmfx._torch.observing import Observer
from rocmfx.kernels.linear import OPERATION
from rocmfx.kernels.linear.examples import random_linear, with_parts
from rocmfx.kernels.linear.reference import reference
from rocmfx.kernels.linear.triton_kernel import InPlaceLinear, ShuffledLinear
from rocmfx.kernels.parts import flat
from tests.support import assert_as_accurate, in_float64, solve

TARGETS = "gfx942", "gfx950", "gfx1250", "gfx1100", "sm_90"
NORMS = None, "rms", "offset", "layer"


def random_problem(choose, device, step, scale=1):
    gated = choose.random() < 0.3
    widths = [step * choose.randint(1, 48 * scale // step) for _ in range(choose.randint(1, 3))]
    widths = widths[:1] * 2 if gated else widths
    problem = random_linear(
        device,
        choose.choice([1, 1, 2, 7, 16]),
        widths,
        32 * choose.randint(1, 20 * scale),
        bias=choose.random() < 0.5,
        dtype=choose.choice([torch.float16, torch.bfloat16]),
        activation=choose.choice(["none", "silu"]),
        gated=gated,
        scale=choose.choice([1.0, 0.5]),
    )
    return with_parts(
        problem,
        norm=choose.choice(NORMS),
        branch=choose.choice([None, None, "plain", *NORMS]),
        ranks=[choose.choice([0, 1, 3]) for _ in widths] if choose.random() < 0.4 else (),
        residuals=choose.randint(0, 2) if gated or len(widths) == 1 else 0,
    )


def assert_right(results, problem):
    for triple in zip(results, reference(problem), reference(problem.map(in_float64)), strict=True):
        assert_as_accurate(*triple)


@pytest.mark.parametrize("seed", range(40))
def test_random_parts_with_each_targets_tiles(seed):
    choose, kernel = random.Random(seed), InPlaceLinear() if seed % 4 else ShuffledLinear()
    problem = random_problem(choose, "cpu", 16 if kernel.shuffled else 1)
    target = targets.named(TARGETS[seed % len(TARGETS)])
    tile = choose.choice(kernel.tiles(problem, target))
    assert_right(solve(kernel, problem, target, tile), problem)


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("norm", ["rms", "layer"])
def test_fp16_rows_near_the_end_of_its_range_and_far_from_zero(rows, norm):
    problem = with_parts(random_linear("cpu", rows, [16], 256, dtype=torch.float16), norm=norm)
    problem.x.mul_(100).add_(60000)
    assert_right(solve(InPlaceLinear(), problem, "sm_90"), problem)


def test_nan_stays_in_its_row():
    problem = with_parts(random_linear("cpu", 3, [16], 96), norm="rms", branch="layer", ranks=[2])
    problem.x[1, 95] = torch.nan
    for got in solve(InPlaceLinear(), problem, "gfx942"):
        assert got.isnan().any(1).tolist() == [False, True, False]


def test_strided_parts():
    problem = with_parts(random_linear("cpu", 3, [16], 64), branch="rms", ranks=[4], residuals=1)
    spread = problem.joined.map(lambda x: torch.stack([x, -x], -1)[..., 0])
    assert_right(solve(InPlaceLinear(), replace(problem, joined=spread), "gfx942"), problem)


@pytest.mark.parametrize("seed", range(8))
def test_parts_survive_their_flat_form(seed):
    joined = random_problem(random.Random(seed), "cpu", 1).joined
    assert repr(flat.restored(*flat.flattened(joined)).map(id)) == repr(joined.map(id))


def test_a_call_with_parts_only_allocates_and_launches_so_can_be_repeated(monkeypatch):
    problem = random_linear("cpu", 2, [16, 8, 8], 64)
    problem = with_parts(problem, norm="rms", branch="plain", ranks=[2, 0, 3])
    monkeypatch.setattr(_triton, "launch", lambda *args, **options: None)
    monkeypatch.setattr(_triton, "is_recording", lambda: True)
    with Observer() as observer:
        InPlaceLinear().apply(problem, (), targets.named("sm_90"), ())
    assert observer.allocations and not observer.computes


def test_a_kernel_refuses_a_part_that_it_does_not_know():
    problem = with_parts(random_linear("meta", 1, [64, 64], 64), norm="rms")
    target = targets.named("gfx942")
    others = [x for x in OPERATION.kernels if x.provider != "triton"]
    assert {x.why_illegal(problem, target) for x in others} == {"it cannot include the norm"}


@pytest.mark.skipif(_triton.VERSION < (3, 6), reason="slow to build")
def test_the_fullest_tile_fits_hoppers_shared_memory():
    problem = random_linear("meta", 16, [3072, 3072], 4096, activation="silu", gated=True)
    problem, target = with_parts(problem, branch="offset", norm="offset"), targets.named("sm_90")
    kernel = InPlaceLinear()
    tile = max(kernel.tiles(problem, target), key=lambda x: x.outputs * x.depth * x.stages)
    with _triton.cross_compiling(target) as built:
        kernel.apply(problem, (), target, tile)
    assert built[0].metadata.shared <= target.shared_bytes


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_random_parts_on_the_gpu_give_equal_bits_twice(seed):
    problem = random_problem(random.Random(seed), "cuda", 1, scale=8)
    kernel, target = InPlaceLinear(), targets.of_device(problem.x.device)
    for tile in kernel.tiles(problem, target):
        first, second = (solve(kernel, problem, target, tile) for _ in range(2))
        assert_right(first, problem)
        assert all(map(torch.equal, first, second))
