"""The 8-bit quantiser by itself, against PyTorch's own casts."""

import re

import pytest
import torch

from rocmfx import _triton, targets
from rocmfx.kernels.quant_8bit import OPERATION
from rocmfx.kernels.quant_8bit.examples import INT8_RULE
from rocmfx.problems.linear_8bit import FP8
from rocmfx.problems.quant_8bit import Quant8bit, Rule, Step, our_rule
from tests.quant_8bit.spellings import FN, assert_same_bits, hard_rows
from tests.support import normal, skip_if_triton_is_too_old, solve

(KERNEL,) = OPERATION.kernels
BF16, CPU = torch.bfloat16, torch.device("cpu")


def around_every_code(dtype):
    """Each code, each tie between two, the fp32 numbers beside those, and sizes out of range."""
    codes = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    codes = codes[codes.isfinite()].unique()
    beyond = 2 * codes[-1] - codes[-2]
    codes = torch.cat([-beyond[None], codes, beyond[None]])
    points = torch.cat([codes, (codes[1:] + codes[:-1]) / 2])
    beside = [points.nextafter(torch.tensor(end)) for end in (-torch.inf, torch.inf)]
    far = torch.tensor([1e-30, 1e6, 3e38, torch.inf] if dtype in FP8 else [])
    return torch.cat([points, *beside, far, -far, torch.tensor([0.0, -0.0])])


@pytest.mark.parametrize("clamps", [True, False])
@pytest.mark.parametrize("dtype", [*FP8, torch.int8], ids=str)
def test_every_code_and_tie_is_encoded_as_torch_casts_it(dtype, clamps):
    limits = torch.finfo(dtype) if dtype in FP8 else torch.iinfo(dtype)
    x = around_every_code(dtype)[None]
    bounds = (Step("at_least", float(limits.min)), Step("at_most", float(limits.max)))
    to_one = Step("at_least", 1.0), Step("at_most", 1.0)
    problem = Quant8bit(x, x.dtype, dtype, Rule((), to_one, bounds if clamps else ()))
    wanted = x.clamp(limits.min, limits.max) if clamps else x
    wanted = (wanted if dtype in FP8 else wanted.round()).to(dtype)
    for target in ("gfx90a", "gfx942", "gfx950"):  # no FP8 unit, e4m3fnuz and e4m3fn
        assert_same_bits(solve(KERNEL, problem, target)[:1], [wanted])


@pytest.mark.parametrize("block", [0, 128])
@pytest.mark.parametrize("dtype", [*FP8, torch.int8], ids=str)
def test_zeros_infinity_and_nan_give_the_references_bits(dtype, block):
    rule = our_rule(torch.finfo(dtype).max, CPU) if dtype in FP8 else INT8_RULE
    problem = Quant8bit(hard_rows(384).T.contiguous().T, BF16, dtype, rule, block)
    assert_same_bits(solve(KERNEL, problem, "gfx1100"), OPERATION.reference(problem))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [FN, torch.int8], ids=str)
def test_quotients_beside_ties_are_rounded_as_a_division_rounds_them(dtype, device):
    """At every size of divisor, for some of which the quick way would overflow or underflow."""
    points = around_every_code(dtype)
    points = points[points.abs() <= 64].to(device)
    divisors = (torch.rand(96, 1, device=device) + 1) * torch.logspace(-36, 36, 96)[:, None].to(
        device
    )
    scale = (Step("times", 1 / 64),)
    problem = Quant8bit(points * divisors, torch.float32, dtype, Rule(scale, scale, ()))
    target = targets.of_device(problem.x.device) if device == "cuda" else "sm_90"
    tile = 1, 1 << len(points).bit_length(), 4
    assert_same_bits(solve(KERNEL, problem, target, tile), OPERATION.reference(problem))


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_each_example_is_right_with_each_tile(target):
    for problem in OPERATION.examples(CPU):
        expected = OPERATION.expected(problem)
        for tile in KERNEL.tiles(problem, targets.named(target)):
            results = solve(KERNEL, problem, target, tile)
            assert not any(x.miss(result) for x, result in zip(expected, results, strict=True))


def test_no_rows_give_no_codes():
    problem = Quant8bit(normal(0, 64), BF16, FN, our_rule(448.0, CPU))
    assert [x.shape for x in solve(KERNEL, problem, "gfx942")] == [(0, 64), (0,)]


def test_hopper_divides_exactly_and_rounds_to_fp8_once():
    target, problem = targets.named("sm_90"), next(OPERATION.examples(torch.device("meta")))
    skip_if_triton_is_too_old(KERNEL.refusal(problem, target))
    with _triton.cross_compiling(target) as compiled:
        KERNEL.apply(problem, (), target, ())
    ptx = compiled[0].asm["ptx"]
    assert "div.rn.f32" in ptx
    assert set(re.findall(r"cvt\S*e4m3\S*", ptx)) == {"cvt.rn.satfinite.e4m3x2.f32"}
