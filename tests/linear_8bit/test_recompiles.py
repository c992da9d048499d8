"""Sizes and numbers that change between calls cost no more graphs than they do under Inductor."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters

import rocmfx
from rocmfx import accuracy
from rocmfx.problems.linear_8bit import QUANTIZE_ROWS
from tests.linear_8bit.test_spellings import BF16, OURS, coded
from tests.quant_8bit.spellings import FN, by_hand
from tests.support import applied, compiled, normal, refused


def check_one_graph(function, calls, **options):
    counters.clear()
    run = compiled(function, dynamic=True, **options)
    for args in calls:
        for got, eager in zip(run(*args), function(*args), strict=True):
            assert got.shape == eager.shape and accuracy.error(got.float(), eager.float()) < 0.02
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w, n: F.linear(x.to(BF16), w.to(BF16)) * n, None),
        (lambda x, w, n: F.linear(x.to(BF16), w.to(BF16)) * len(x) ** -0.5, None),
        (lambda x, w, n: F.linear(x.to(BF16) * n, w.to(BF16)), None),
        (lambda x, w, n: F.linear(x.to(BF16), w.to(BF16) * n), "may change"),
    ],
)
def test_a_number_that_changes_is_no_scale(function, reason):
    weight = nn.Parameter(coded(16, 32).codes, requires_grad=False)
    calls = [(coded(rows, 32).codes, weight, rows / 4) for rows in (3, 5)]
    check_one_graph(lambda *args: [function(*args)], calls, linear=False)
    assert reason in refused("linear_8bit")[0] if reason else applied("linear_8bit") == [OURS]


def test_the_filled_part_of_a_buffer():
    cache = nn.Module()
    cache.codes, cache.scales = map(nn.Buffer, coded(16, 32).tensors())

    def product(x):
        filled = slice(x.shape[1])
        return [x @ (cache.codes[filled].float() * cache.scales[filled]).to(BF16)]

    check_one_graph(product, [(normal(2, length),) for length in (3, 5)], linear=False)
    assert "may change size" in refused("linear_8bit")[0]


@pytest.mark.parametrize(
    "quantise",
    [by_hand, lambda x: QUANTIZE_ROWS(x, FN, 448.0), lambda x: rocmfx.quantize_mxfp4(x)],
)
def test_a_batch_of_sequences_that_was_flattened(quantise):
    def function(x):
        rows = F.silu(x.flatten(0, 1))
        return [each.view(torch.uint8) for each in quantise(rows.view(x.shape))]

    check_one_graph(function, [(normal(*shape, 64),) for shape in ((2, 3), (4, 5))])
    assert [x.applied for x in rocmfx.report().decisions] == [True]


def test_a_sequence_as_long_as_the_norm_is_wide():
    weight = nn.Parameter(normal(8), requires_grad=False)
    calls = [(normal(length, 8),) for length in (3, 8)]
    check_one_graph(lambda x: by_hand(weight * F.rms_norm(x, [8])), calls)
    assert applied("linear_8bit")


def test_blocks_whose_length_changes():
    calls = [(normal(3, length),) for length in (64, 24)]
    check_one_graph(lambda x: by_hand(x.view(len(x), 2, -1)), calls)
    assert "their length may change" in refused("linear_8bit")[0]


@pytest.mark.parametrize(
    "sample",
    [
        lambda x, k, t: x.softmax(-1).topk(k),
        lambda x, k, t: x.softmax(-1).topk(1),
        lambda x, k, t: ((top := x.topk(2))[0] / t, top[1]),
    ],
)
def test_a_topk_that_is_no_router(sample):
    calls = [(torch.randn(2, 3 * k), k, k / 8) for k in (3, 5)]
    check_one_graph(sample, calls, emulate=None)
