"""Our FP8 GEMM for many rows on Hopper, against float64."""

import random
from dataclasses import replace

import pytest
import torch

from rocmfx import targets
from rocmfx.kernels.linear_8bit.examples import (
    BLOCKS,
    E4M3,
    INT8,
    ROWS,
    TENSOR,
    random_codes,
    random_linear_8bit,
)
from rocmfx.kernels.linear_8bit.hopper_kernel import HopperLinear8bit
from rocmfx.kernels.linear_8bit.reference import reference
from rocmfx.problems.quant_8bit import WHOLE
from tests.linear_8bit.test_kernels import CPU, assert_solved, place
from tests.support import skip_if_triton_is_too_old, solve

KERNEL, HOPPER = HopperLinear8bit(), targets.named("sm_90")
PLACES = ["sm_90", pytest.param("cuda", marks=pytest.mark.gpu)]


def on_hopper(where):
    device, target = place(where)
    if not target.warpgroups:
        pytest.skip("needs a Hopper GPU")
    skip_if_triton_is_too_old(KERNEL.refusal(fp8(CPU, 70, [16], 128), target))
    return device, target


def fp8(device, rows, widths, depth, **settings):
    return random_linear_8bit(device, rows, widths, depth, x_format=E4M3, **settings)


@pytest.mark.parametrize("where", PLACES)
def test_random_problems(where):
    """With few compute units, each takes several tiles, and its ring comes round."""
    rng, (device, target) = random.Random(where), on_hopper(where)
    for _ in range(12 if where == "cuda" else 8):
        gated, widths = rng.random() < 0.3, [rng.randint(1, 300) for _ in range(rng.randint(1, 2))]
        rows, depth = rng.randint(65, 300), 16 * rng.randint(1, 40)
        problem = fp8(
            device,
            rows,
            widths[:1] * 2 if gated else widths,
            depth,
            block=rng.choice([ROWS, TENSOR, BLOCKS, (256, 256), (16, WHOLE)]),
            bias=rng.random() < 0.5,
            dtype=rng.choice([torch.bfloat16, torch.float16]),
            activation=rng.choice(["none", "silu", "gelu_tanh"]),
            gated=gated,
        )
        x = random_codes(device, (rows, depth), E4M3, rng.choice([ROWS, TENSOR, (1, 128)]))
        problem = replace(problem, x=x)
        assert_solved(problem, solve(KERNEL, problem, replace(target, compute_units=2)))


@pytest.mark.parametrize("where", PLACES)
def test_nan_codes_reach_their_row_and_column_alone(where):
    device, target = on_hopper(where)
    problem = fp8(device, 130, [130], 144, block=BLOCKS)
    problem.x.codes[129, 143] = problem.weights[0].codes[5, 0] = torch.nan
    (got,) = solve(KERNEL, problem, target)
    assert torch.equal(got.isnan(), reference(problem)[0].isnan()) and got.isnan().sum() == 259


@pytest.mark.parametrize("where", PLACES)
def test_an_input_off_the_copy_engines_boundaries(where):
    device, target = on_hopper(where)
    problem, wide = fp8(device, 70, [32], 64), random_codes(device, (70, 72), E4M3, ROWS)
    problem = replace(problem, x=replace(wide, codes=wide.codes[:, 3:67]))
    assert_solved(problem, solve(KERNEL, problem, target))


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize("rows", [0, 3, 70])
def test_a_graph_for_any_size_takes_few_rows_too(rows, where):
    device, target = on_hopper(where)
    problem = fp8(device, rows, [48], 256, block=BLOCKS)
    assert_solved(problem, KERNEL.apply(problem, (), target, ()))


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        (lambda: fp8(CPU, 64, [16], 128), "over 64 rows"),
        (lambda: random_linear_8bit(CPU, 70, [16], 128), "an input in FP8"),
        (lambda: random_linear_8bit(CPU, 70, [16], 128, INT8, x_format=INT8), "e4m3fn by e4m3fn"),
        (lambda: fp8(CPU, 70, [16], 136), "K=136 is not a multiple of 16"),
        (lambda: fp8(CPU, 70, [16], 128, block=(128, 64)), "every 64 along K"),
        (lambda: fp8(CPU, 70, [16], 128, block=(64, 128)), "64 high"),
        (lambda: fp8(CPU, 70, [16], 128).map(lambda x: x.T.contiguous().T), "strides (1, 16)"),
    ],
)
def test_refusals(problem, reason):
    on_hopper("sm_90")
    assert reason in KERNEL.refusal(problem(), HOPPER)
