"""Each way to write an 8-bit product: it is taken, it is right, and its near miss is left alone."""

import random

import pytest
import torch
import torch.nn.functional as F

import rocmfx
from rocmfx import accuracy
from rocmfx.kernels import codes
from rocmfx.kernels.linear_8bit.examples import BLOCKS, E4M3, INT8, ROWS, TENSOR, random_codes
from rocmfx.problems.linear_8bit import Weight8bit
from tests.support import (
    applied,
    assert_as_accurate,
    compiled,
    normal,
    poisoned,
    refused,
    skip_without_row_scales,
)

CPU, BF16, OURS = torch.device("cpu"), torch.bfloat16, "triton.linear_8bit"
GROUPS = (1, 128)


def coded(rows, depth, block=ROWS, format=E4M3):
    return random_codes(CPU, (rows, depth), format, block)


def exact(matrix):
    return (
        codes.dequantize(matrix, torch.float64)
        if isinstance(matrix, Weight8bit)
        else matrix.double()
    )


def check(function, args, truth, count=1, eager=None, **options):
    with poisoned():
        got = compiled(function, **{"emulate": "gfx950"} | options)(*args)
    assert applied("linear_8bit") == [OURS] * count, refused("linear_8bit")
    assert_as_accurate(got, function(*args) if eager is None else eager, truth)


def left_alone(function, args, reason):
    got = compiled(function, emulate="gfx950", linear=False)(*args)
    assert not applied("linear_8bit") and reason in refused("linear_8bit")[0]
    torch.testing.assert_close(got.float(), function(*args).float(), rtol=0, atol=0)


def by_repeats(w, s):
    wide = s.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return (w.float() * wide[: w.shape[0], : w.shape[1]]).to(BF16)


def by_reshaping(w, s):
    blocks = w.view(len(s), 128, -1, 128).to(BF16) * s[:, None, :, None]
    return blocks.reshape(w.shape).to(BF16)


def by_padding(w, s):
    (n, k), (rows, columns) = w.shape, s.shape
    padded = F.pad(w.float(), (0, columns * 128 - k, 0, rows * 128 - n))
    blocks = padded.view(rows, 128, columns, 128).transpose(1, 2) * s[..., None, None]
    return blocks.transpose(1, 2).reshape(rows * 128, -1)[:n, :k].to(BF16)


def by_expanding(w, s):
    wide = s[:, None, :, None].expand(-1, 128, -1, 128).reshape(w.shape)
    return (wide * w.to(torch.float32)).bfloat16()


@pytest.mark.parametrize(
    ("weight_of", "shape", "block", "format"),
    [
        (lambda w, s: w.to(BF16) * s.to(BF16), (48, 96), ROWS, E4M3),
        (lambda w, s: (s.squeeze() * w.float()).to(BF16), (48, 96), TENSOR, torch.float8_e5m2),
        (lambda w, s: (w * s).to(BF16), (48, 96), ROWS, INT8),
        (lambda w, s: (w.T.float() / (1 / s.T)).T.bfloat16(), (48, 96), ROWS, E4M3),
        (by_repeats, (200, 288), BLOCKS, E4M3),
        (by_reshaping, (256, 384), BLOCKS, torch.float8_e4m3fnuz),
        (by_padding, (200, 288), BLOCKS, E4M3),
        (by_expanding, (256, 256), BLOCKS, INT8),
    ],
)
def test_a_weight_that_the_graph_dequantises(weight_of, shape, block, format, taken):
    weight, x, bias = coded(*shape, block, format), normal(2, 3, shape[1]), normal(shape[0])
    truth = F.gelu(F.linear(x.double(), exact(weight), bias.double()))
    args = x, *weight.tensors(), bias
    check(lambda x, w, s, b: F.gelu(F.linear(x, weight_of(w, s), b)), args, truth)
    assert taken[0].activation == "gelu" and not rocmfx.report().decisions[0].packed_bytes


@pytest.mark.parametrize(
    "product",
    [
        lambda x, w, s: x @ (w.to(BF16) * s.to(BF16)).T,
        lambda x, w, s: torch.einsum("nk,btk->btn", (w.float() * s).to(BF16), x),
        lambda x, w, s: ((w.float() * s).to(BF16) @ x.mT).mT,
        lambda x, w, s: (F.linear(x, w.to(BF16)) * s.flatten()).to(BF16),
        lambda x, w, s: (x.flatten(0, 1) @ w.T.to(BF16)).mul_(s.T).view(2, 3, -1),
    ],
)
def test_spellings_of_the_product(product):
    weight, x = coded(48, 96), normal(2, 3, 96)
    w, s = (torch.nn.Parameter(each, requires_grad=False) for each in weight.tensors())
    check(product, (x, w, s), F.linear(x.double(), exact(weight)))


@pytest.mark.parametrize(
    ("weight_of", "block", "is_taken"),
    [
        (lambda w, s: w.float() * s, ROWS, True),
        (lambda w, s: w.float() * s, TENSOR, True),
        (lambda w, s: (w.T.float() * s.T).T, ROWS, False),
    ],
)
def test_a_matrix_that_grows_costs_no_more_graphs(weight_of, block, is_taken):
    run = compiled(lambda x, w, s: x @ weight_of(w, s).to(BF16).T, dynamic=True, linear=False)
    for length in (16, 24, 40):
        x, weight = normal(2, 32), coded(length, 32, block)
        assert accuracy.error(run(x, *weight.tensors()), x.double() @ exact(weight).T) < 2**-7
    assert applied("linear_8bit") == [OURS] * is_taken
    assert ["may change size" in why for why in refused("linear_8bit")] == [True] * (not is_taken)


@pytest.mark.parametrize(
    ("weight_of", "reason"),
    [
        (lambda w, s: (w.float() - 3) * s, "zero point"),
        (lambda w, s: w.float() * s + 1, "zero point"),
        (lambda w, s: (w.float() * s).abs(), "passes through abs"),
        (lambda w, s: w.float() * s * s, "passes through mul"),
        (lambda w, s: w.float() * s.flatten().repeat(2), "every 1 along K"),
        (lambda w, s: (w.float().view(96, 48) * s.flatten()).view(48, 96), "scales are not one"),
        (lambda w, s: w.float().T.reshape(48, 96) * s, "reordered"),
        (lambda w, s: w.view(torch.float8_e5m2fnuz).float().nan_to_num() * s, "passes through"),
    ],
)
def test_near_misses_of_a_dequantised_weight(weight_of, reason):
    args = normal(3, 96), *coded(48, 96).tensors()
    left_alone(lambda x, w, s: F.linear(x, weight_of(w, s).to(BF16)), args, reason)


def test_a_wide_input_is_never_rounded():
    args = torch.randn(3, 96), *coded(48, 96).tensors()
    left_alone(lambda x, w, s: F.linear(x, w.float() * s), args, "fp32")


@pytest.mark.parametrize(
    "input_of",
    [
        lambda q, s: q.float() * s.repeat_interleave(128, -1),
        lambda q, s: (q.unflatten(-1, (-1, 128)).float() * s[..., None]).flatten(-2),
        lambda q, s: s[..., None].expand(*s.shape, 128).reshape(q.shape) * q.float(),
    ],
)
def test_an_input_that_the_graph_dequantises_stays_codes_for_any_rows(input_of, taken):
    def product(q, qs, w, s):
        return F.linear(input_of(q, qs).to(BF16), by_repeats(w, s))

    run, weight = compiled(product, emulate="gfx950", dynamic=None), coded(128, 256, BLOCKS)
    for rows in (3, 5, 4):
        x = coded(2 * rows, 256, GROUPS)
        args = *(each.unflatten(0, (2, rows)) for each in x.tensors()), *weight.tensors()
        truth = F.linear(exact(x), exact(weight)).unflatten(0, (2, rows))
        assert_as_accurate(run(*args), product(*args), truth)
    assert applied("linear_8bit") == [OURS] * 2 and taken[1].x.block == GROUPS


@pytest.mark.parametrize(
    ("x_block", "block"), [(TENSOR, TENSOR), (ROWS, ROWS), (GROUPS, BLOCKS), (GROUPS, GROUPS)]
)
@pytest.mark.parametrize("has_recipes", [False, True])
def test_scaled_mm(x_block, block, has_recipes):
    x, weight, bias = coded(16, 384, x_block), coded(256, 384, block), normal(256)
    scales = weight.scales.T
    if has_recipes:
        skip_without_row_scales()
    if has_recipes and block[1]:
        scales = weight.scales if block == GROUPS else F.pad(weight.scales, (0, 1), value=9).T

    def product(q, qs, w, s, b):
        if not has_recipes:
            return torch._scaled_mm(q, w.T, qs, s, b, out_dtype=BF16)
        kinds = F.ScalingType
        recipes = {TENSOR: kinds.TensorWise, ROWS: kinds.RowWise, GROUPS: kinds.BlockWise1x128}
        recipe = recipes.get(block, kinds.BlockWise128x128)
        return F.scaled_mm(q, w.T, qs, recipes[x_block], s, recipe, bias=b)

    truth = F.linear(exact(x), exact(weight), bias.double())
    check(product, (*x.tensors(), weight.codes, scales, bias), truth, eager=truth.to(BF16))
    assert rocmfx.report().flops == 2 * 16 * 256 * 384


def test_scaled_mm_to_fp8_is_left_alone():
    def product(q, qs, w, s):
        return torch._scaled_mm(q, w.T, qs, s, out_dtype=E4M3)

    args = *coded(16, 32, TENSOR).tensors(), *coded(16, 32, TENSOR).tensors()
    left_alone(product, args, "quantised again, to")


@pytest.mark.parametrize(("target", "is_taken"), [("gfx942", 1), ("gfx90a", 1), ("gfx950", 0)])
def test_a_product_that_pytorch_lacks_is_taken_whatever_its_size(target, is_taken):
    def product(q, qs, w, s):
        return torch._scaled_mm(q, w.T, qs, s.T, out_dtype=BF16)

    skip_without_row_scales()
    x, weight = coded(80, 32), coded(16, 32)
    got = compiled(product, emulate=target, select="heuristic")(*x.tensors(), *weight.tensors())
    assert accuracy.error(got, F.linear(exact(x), exact(weight))) < 2**-8
    assert applied("linear_8bit") == [OURS] * is_taken
    assert ("PyTorch has no product of" in rocmfx.report().decisions[0].reason) == is_taken


@pytest.mark.parametrize(
    ("scaling", "x_block", "block"),
    [
        (lambda y, qs, s: y * qs * s.T, ROWS, ROWS),
        (lambda y, qs, s: s.flatten() * (qs * y.float()), ROWS, ROWS),
        (lambda y, qs, s: y * (qs * s.T), ROWS, ROWS),
        (lambda y, qs, s: y.float().mul_(s).mul_(qs.expand(y.shape)), ROWS, TENSOR),
        (lambda y, qs, s: y * qs.squeeze() * s.T, TENSOR, ROWS),
        (lambda y, qs, s: y * s * qs, TENSOR, TENSOR),
    ],
)
def test_int_mm_with_its_scales(scaling, x_block, block, taken):
    def product(q, qs, w, s, b):
        return (scaling(torch._int_mm(q, w.T), qs, s) + b).to(BF16)

    x, weight, bias = coded(24, 64, x_block, INT8), coded(24, 64, block, INT8), normal(24)
    truth = F.linear(exact(x), exact(weight), bias.double())
    check(product, (*x.tensors(), *weight.tensors(), bias), truth)
    assert taken[0].biases[0] is not None


@pytest.mark.parametrize(
    "rest",
    [lambda y, s: y, lambda y, s: (y + 1) * s, lambda y, s: y * s.double(), lambda y, s: y * 3],
)
def test_integer_sums_that_are_wanted_as_they_are(rest):
    args = coded(24, 64, format=INT8).codes, *coded(24, 64, format=INT8).tensors()
    left_alone(lambda q, w, s: rest(torch._int_mm(q, w.T), s), args, "integer sums")


_STEPS = [
    lambda y, given: y * given["columns"],
    lambda y, given: given["rows"].view(*y.shape[:-1], 1) * y,
    lambda y, given: y * given["rows"].flatten(),  # as many as the columns
    lambda y, given: y + given["columns"],
    lambda y, given: y.add_(given["columns"], alpha=2),
    lambda y, given: y.mul_(0.75),
    lambda y, given: y * y,
    lambda y, given: y.view(2, -1, y.shape[-1]),
    lambda y, given: y.flatten(0, -2).T.contiguous(),
    lambda y, given: y.float(),
    lambda y, given: F.silu(y),
]


@pytest.mark.parametrize("seed", range(8))
def test_whatever_follows_the_product(seed):
    chance, size = random.Random(seed), 16
    chains = [chance.choices(_STEPS, k=chance.randint(1, 4)) for _ in range(6)]
    weights = [coded(size, 32, format=INT8).codes for _ in chains]

    def program(x, weights, given, dtype=BF16):
        results = []
        for weight, chain in zip(weights, chains):
            y = F.linear(x if x.is_floating_point() else x.to(dtype), weight.to(dtype))
            for step in chain:
                y = step(y, given)
            results.append(y)
        return results

    x = coded(size, 32, format=INT8).codes if seed % 2 else normal(size, 32)
    given = {"rows": normal(size, 1), "columns": normal(size)}
    wide = {name: each.double() for name, each in given.items()}
    truths = program(x if seed % 2 else x.double(), weights, wide, torch.float64)
    results = compiled(program)(x, weights, given)
    for got, eager, truth in zip(results, program(x, weights, given), truths):
        assert (got.shape, got.dtype) == (eager.shape, eager.dtype)
        assert accuracy.error(got, truth) <= max(2 * accuracy.error(eager, truth), 2**-7)
    assert applied("linear_8bit") == [OURS] * len(chains)


def test_a_result_that_is_widened_is_rounded_first():
    weight, x = coded(48, 96), normal(3, 96)
    got = compiled(lambda x, w, s: F.linear(x, (w.float() * s).to(BF16)).float())(
        x, *weight.tensors()
    )
    assert applied("linear_8bit") == [OURS] and torch.equal(got, got.bfloat16().float())


def test_a_write_between_the_product_and_its_scale_is_respected():
    def program(x, w, s):
        y = F.linear(x, w.to(BF16))
        scaled = y * s.flatten().to(BF16)
        s.mul_(2)
        return scaled + F.linear(x, w.to(BF16)) * s.flatten().to(BF16)

    weight, x = coded(48, 96), normal(3, 96)
    truth = 3 * F.linear(x.double(), exact(weight))
    assert accuracy.error(compiled(program)(x, *weight.tensors()), truth) < 2**-7
    assert applied("linear_8bit") == [OURS] * 2


def test_a_write_to_the_input_after_the_product_only_shortens_the_layer():
    def program(x, w):
        y = F.linear(x, w.to(BF16))
        x.zero_()
        return y.view(1, 3, -1)

    weight, x = coded(48, 96).codes, normal(3, 96)
    truth = F.linear(x.double(), weight.double())[None]
    check(program, (x, weight), truth, eager=truth.to(BF16))
