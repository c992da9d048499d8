"""Our 8-bit GEMM by itself, against float64."""

import random
from dataclasses import replace

import pytest
import torch

from rocmfx import targets
from rocmfx.kernels import codes
from rocmfx.kernels.linear_8bit import OPERATION
from rocmfx.kernels.linear_8bit.examples import (
    BLOCKS,
    E4M3,
    FNUZ,
    INT8,
    ROWS,
    TENSOR,
    random_linear_8bit,
)
from rocmfx.kernels.linear_8bit.reference import reference
from rocmfx.kernels.linear_8bit.triton_kernel import TritonLinear8bit
from rocmfx.problems import corners
from rocmfx.problems.linear_8bit import FORMATS, Linear8bit, Weight8bit
from tests.support import assert_as_accurate, in_float64, solve

KERNEL = TritonLinear8bit()
TARGETS = [
    "gfx90a",
    "gfx942",
    "gfx950",
    "gfx1250",
    "gfx1100",
    "gfx1151",
    "gfx1201",
    "sm_80",
    "sm_90",
]
PLACES = [*TARGETS, pytest.param("cuda", marks=pytest.mark.gpu)]
CPU = torch.device("cpu")


def place(name):
    device = torch.device("cuda") if name == "cuda" else CPU
    return device, targets.of_device(device) if name == "cuda" else targets.named(name)


def verify(problem, target, tile=None):
    assert_solved(problem, solve(KERNEL, problem, target, tile))


def assert_solved(problem, results):
    truths = reference(problem.map(in_float64))
    for triple in zip(results, reference(problem), truths, strict=True):
        assert_as_accurate(*triple)


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize("format", FORMATS, ids=codes.format_name)
def test_all_256_codes(format, where):
    """As weights and as inputs, on the vector and matrix units, and in each byte of a word."""
    device, target = place(where)
    raw = torch.zeros(256, 32, dtype=torch.uint8, device=device)
    every = torch.arange(256, device=device)
    raw[every, every % 7] = every.to(torch.uint8)
    half = torch.full((1, 1), 0.5, device=device)
    matrix = Weight8bit(raw.view(format), half, TENSOR)
    wanted = every.to(torch.uint8).view(format).float() / 2

    def product(x, weight):
        problem = Linear8bit(x, (weight,), (None,), torch.float32)
        tile = KERNEL.tiles(problem, target)[0]  # the interpreter's time goes by workgroups
        return solve(KERNEL, problem, target, tile if x is matrix else tile._replace(outputs=128))

    for rows in (1, 2):
        ones = torch.ones(rows, 32, device=device)
        coded_ones = Weight8bit((ones * 2).to(format), half, TENSOR)
        for x in (ones.bfloat16(), ones.half(), coded_ones):
            (got,) = product(x, matrix)
            torch.testing.assert_close(got[-1], wanted, rtol=0, atol=0, equal_nan=True)
    (got,) = product(matrix, coded_ones)
    torch.testing.assert_close(got[:, 0], wanted, rtol=0, atol=0, equal_nan=True)


def test_e4m3fn_becomes_e4m3fnuz_with_nothing_lost():
    every = torch.arange(256).to(torch.uint8).view(E4M3).view(16, 16)
    weight = Weight8bit(every, torch.rand(16, 1), ROWS)
    converted = codes.as_fnuz(weight)
    assert converted.codes.dtype == FNUZ
    pair = (codes.dequantize(x, torch.float64) for x in (converted, weight))
    torch.testing.assert_close(*pair, rtol=0, atol=0, equal_nan=True)


def test_quantize_gives_the_same_numbers_in_either_format():
    x = torch.randn(64, 96) * torch.logspace(-30, 30, 64)[:, None] * torch.logspace(-6, 0, 96)
    x[3] = 0
    pair = (codes.quantized(x, targets.named(name)) for name in ("gfx942", "gfx950"))
    first, second = (codes.dequantize(each, torch.float64) for each in pair)
    assert torch.equal(first, second) and not first[3].any()


def _random_case(rng, device):
    format = rng.choice(FORMATS)
    x_format = rng.choice([None, format, format, E4M3])
    gated = rng.random() < 0.3
    widths = [rng.randint(1, 200) for _ in range(rng.choice([1, 1, 3]))]
    problem = random_linear_8bit(
        device,
        rng.choice([1, 1, 2, 17, 40, 70, 140]),
        widths[:1] * 2 if gated else widths,
        rng.choice([rng.randint(1, 300), 128, 512, 2100]),
        format,
        rng.choice([ROWS, TENSOR, BLOCKS, BLOCKS, (1, 32), (48, 96), (16, 0)]),
        x_format,
        bias=rng.random() < 0.5,
        dtype=rng.choice([torch.bfloat16, torch.float16]),
        activation=rng.choice(["none", "silu", "gelu_tanh"]),
        gated=gated,
    )
    if len(widths) == 1 and rng.random() < 0.3:  # stored as [K, N]
        problem = problem.map(lambda x: x.T.contiguous().T if x.dim() == 2 else x)
    return problem


@pytest.mark.parametrize("where", PLACES)
def test_random_problems_with_any_of_their_tiles(where):
    rng, (device, target) = random.Random(where), place(where)
    for _ in range(40 if where == "cuda" else 6):
        problem = _random_case(rng, device)
        verify(problem, target, rng.choice(KERNEL.tiles(problem, target)))


def test_more_rows_than_one_band_of_tiles():
    problem = random_linear_8bit(CPU, 128 * 9 + 5, [130, 20], 32, x_format=E4M3)
    verify(problem, targets.named("sm_90"))


@pytest.mark.parametrize("where", ["gfx942", "sm_90", PLACES[-1]])
@pytest.mark.parametrize("block", [ROWS, TENSOR, BLOCKS, (1, 32)])
@pytest.mark.parametrize("is_x_coded", [False, True])
def test_calls_of_any_size_pick_a_tile_or_go_to_the_vendor(is_x_coded, block, where):
    device, target = place(where)
    format = codes.own_format(target)
    for rows, epilogue in ((0, {}), (3, {}), (260, {}), (260, {"gated": True})):
        x_format = format if is_x_coded else None
        problem = random_linear_8bit(
            device, rows, [144, 144], 160, format, block, x_format, bias=True, **epilogue
        )
        verify(problem, target, ())


def test_int8_sums_are_exact():
    full = Weight8bit(torch.full((16, 4096), -128, dtype=INT8), torch.ones(1, 1), TENSOR)
    full.codes[:, 0] = 1
    (got,) = solve(KERNEL, Linear8bit(full, (full,), (None,), torch.float32), "gfx942")
    assert (got == torch.tensor(4095 * 128**2 + 1).float()).all()


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("block", [ROWS, TENSOR, BLOCKS])
def test_a_corner_is_a_corner_of_the_whole(block, last):
    problem = random_linear_8bit(CPU, 9, [600, 130], 200, block=block, x_format=E4M3, bias=True)
    problem = problem.map(in_float64)
    for part, whole in zip(OPERATION.reference(problem.corner(4, last)), reference(problem)):
        torch.testing.assert_close(part, corners.cut(whole, part.shape, last))
    assert problem.corner(4, last).widths[0] < 300


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda p: replace(p, x=p.x.float()), "the dtype is fp32"),
        (lambda p: random_linear_8bit(CPU, 2, [16], 64, block=(1, 16)), "every 16 along K"),
        (lambda p: random_linear_8bit(CPU, 2, [0], 64), "the weight is empty"),
        (lambda p: random_linear_8bit(CPU, 1, [1], 2**17, INT8, x_format=INT8), "is over 131071"),
    ],
)
def test_refusals(change, reason):
    problem = change(random_linear_8bit(CPU, 2, [16], 64))
    assert reason in KERNEL.refusal(problem, targets.named("gfx942"))
