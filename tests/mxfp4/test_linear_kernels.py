"""The 4-bit Linear kernels against float64, on poisoned outputs."""

import dataclasses
import math
import random

import pytest
import torch

from rocmfx import accuracy, targets
from rocmfx.kernels.linear_4bit import OPERATION
from rocmfx.kernels.linear_4bit.examples import code_book_weight, mxfp4_weight, single
from rocmfx.problems.linear_4bit import Mxfp4Weight
from tests.mxfp4.support import by_definition, values_of
from tests.support import skip_if_triton_is_too_old, solve

KERNELS = {kernel.name: kernel for kernel in OPERATION.kernels}
DIRECT_TARGETS = ("gfx942", "gfx950", "gfx1100", "gfx1201")
CPU = torch.device("cpu")


@pytest.fixture(
    params=[
        *(("triton.linear_4bit", target) for target in ("gfx942", "gfx950", "gfx1151", "sm_90")),
        *(("gluon.linear_4bit_direct", target) for target in DIRECT_TARGETS),
        ("gluon.linear_4bit", "sm_90"),
        pytest.param(("gluon.linear_4bit_direct", None), marks=pytest.mark.gpu),
        pytest.param(("triton.linear_4bit", None), marks=pytest.mark.gpu),
        pytest.param(("gluon.linear_4bit", None), marks=pytest.mark.gpu),
    ],
    ids=lambda place: f"{place[0]}-{place[1] or 'cuda'}",
)
def product(request):
    """Each kernel that decodes. It gives None for a problem that it refuses."""
    name, target = request.param
    if target is None and name == "gluon.linear_4bit" and torch.version.hip:
        pytest.skip("needs an NVIDIA GPU")
    return lambda problem: _product(name, target, problem)


def _product(name, target, problem):
    if target is None:
        problem, target = problem.map(torch.Tensor.cuda), targets.of_device(torch.device("cuda"))
    else:
        target = targets.named(target)
    skip_if_triton_is_too_old(reason := KERNELS[name].refusal(problem, target))
    if reason:
        return None
    return solve(KERNELS[name], problem, target)[0].cpu()


def truth(problem):
    x, (weight,), (bias,) = problem.x.double(), problem.weights, problem.biases
    if problem.input_scale_mode:
        x = values_of(*by_definition(x, problem.input_scale_mode))
    if isinstance(weight, Mxfp4Weight):
        w = values_of(weight.codes, weight.plain_scales())
    else:
        codes = torch.stack([weight.codes >> 4, weight.codes & 15], -1).flatten().long()
        blocks = torch.arange(len(codes)) // weight.block
        absmax = weight.absmax[blocks]
        if weight.absmax_book is not None:
            absmax = (
                weight.absmax_book[absmax.long()].double() * weight.absmax_scales[blocks // 256]
            )
            absmax += weight.absmax_offset
        w = (torch.tensor(weight.code_book).double()[codes] * absmax).view(len(weight.codes), -1)
    return x @ w.T + (0 if bias is None else bias.double())


def assert_right(got, problem):
    """MXFP4 is rounded once, at the end. A code book's entry, absmax and product are too."""
    roundings = 1 if isinstance(problem.weights[0], Mxfp4Weight) else 2
    assert got.dtype == problem.x.dtype and got.is_contiguous()
    assert accuracy.error(got, truth(problem)) <= roundings * torch.finfo(got.dtype).eps / 2


@pytest.mark.parametrize("m", [1, 30])
def test_a_long_k_is_split_among_workgroups(product, m):
    weight = mxfp4_weight(24, 4224, CPU)
    problem = single(torch.randn(m, 4224).bfloat16(), weight, torch.randn(24).bfloat16())
    assert_right(product(problem), problem)


def _random_problem(draw, multiple, batches):
    m, n = draw.choice(batches), draw.choice([1, 24, 65, 130])
    k, dtype = multiple * draw.choice([1, 3, 5, 9]), draw.choice([torch.float16, torch.bfloat16])
    x = torch.randn(k, m).to(dtype).T if draw.random() < 0.3 else torch.randn(m, k).to(dtype)
    bias = torch.randn(2 * n).to(dtype)[::2] if draw.random() < 0.5 else None
    if draw.random() < 0.5:
        weight = mxfp4_weight(n, k, CPU, swizzled=draw.random() < 0.5)
        return single(x, weight, bias, draw.choice([None, None, "floor"]))
    block = 64 if multiple == 256 else draw.choice([32, 64, 128, 512])
    if k % block:
        x = x.repeat(1, block // 32)[:, : (k := k // block * block + block)]
    return single(x, code_book_weight(n, k, CPU, draw.random() < 0.5, block), bias)


@pytest.mark.parametrize("seed", range(6))
def test_random_problems_off_the_tiles(product, seed):
    draw = random.Random(seed)
    problems = _random_problem(draw, 256, [1, 2, 9, 17]), _random_problem(draw, 32, [3, 40, 70])
    assert_right(product(problems[0]), problems[0])
    if (got := product(problems[1])) is not None:
        assert_right(got, problems[1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("largest", [128, 252])
def test_every_code_under_every_scale_decodes_exactly(product, dtype, largest):
    """Scales above 128 take the Gluon kernel's slower path."""
    low, high = (0, largest) if dtype == torch.bfloat16 else (104, min(largest, 140))
    scales = torch.arange(low, high + 1, dtype=torch.uint8)[:, None].repeat(1, 4)
    codes = torch.randperm(256).byte().view(4, 64).repeat(len(scales) // 4 + 1, 1)[: len(scales)]
    weight = Mxfp4Weight(codes, scales)
    got = torch.cat([product(single(x, weight)) for x in torch.eye(128, dtype=dtype).split(32)])
    assert torch.equal(got.double(), values_of(codes, scales).T)


def test_nan_reaches_only_its_own_row_and_column(product):
    problem = single(torch.randn(3, 256).bfloat16(), mxfp4_weight(20, 256, CPU))
    problem.x[2, 9], problem.weights[0].scales[19, 7] = math.nan, 255
    spoilt = torch.zeros(3, 20, dtype=torch.bool)
    spoilt[2], spoilt[:, 19] = True, True
    assert torch.equal(product(problem).isnan(), spoilt)


def test_operands_that_start_at_odd_addresses(product):
    def shifted(tensor):
        room = tensor.new_empty(tensor.numel() + 1)
        return room[1:].view(tensor.shape).copy_(tensor)

    problem = single(torch.randn(3, 256).half(), mxfp4_weight(20, 256, CPU))
    assert torch.equal(product(problem.map(shifted)), product(problem))


def test_no_rows_give_an_empty_result(product):
    for mode in (None, "even"):
        problem = single(torch.randn(0, 4096).half(), mxfp4_weight(20, 4096, CPU), None, mode)
        got = product(problem)
        assert (got is None and mode) or got.shape == (0, 20)


@pytest.mark.parametrize("target", ["gfx950", "gfx1250", pytest.param(None, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("m", "n", "k", "swizzled"), [(132, 48, 96, False), (3, 130, 4256, True), (40, 600, 256, False)]
)
def test_w4a4_on_fp4_matrix_units(target, m, n, k, swizzled):
    weight = mxfp4_weight(n, k, CPU, swizzled)
    problem = single(torch.randn(m, k).half(), weight, torch.randn(n).half(), "even")
    if (got := _product("triton.linear_w4a4", target, problem)) is None and target is None:
        pytest.skip("needs gfx950 or gfx1250")
    assert_right(got, problem)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"x": torch.ones(2, 128)}, "the dtype is fp32"),
        ({"weights": (mxfp4_weight(8, 256, CPU).map(lambda x: x[:, ::2]),)}, "not contiguous"),
    ],
)
def test_refusals_say_why(change, reason):
    problem = single(torch.ones(2, 128).half(), mxfp4_weight(8, 128, CPU))
    changed = dataclasses.replace(problem, **change)
    assert reason in KERNELS["triton.linear_4bit"].refusal(changed, targets.named("gfx942"))
