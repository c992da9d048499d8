"""Which kernel the fixed rules pick, and what its machine code must keep."""

import re

import pytest
import torch
from torch import nn

import rocmfx
from rocmfx import _triton, targets
from rocmfx.kernels.grouped_conv.examples import random_problem
from rocmfx.kernels.grouped_conv.triton_kernel import MergedConv
from tests.support import applied, refused

NHWC, NCHW = torch.channels_last, torch.contiguous_format


def explained(shape, groups, taps, layout, stride=1, target="gfx942"):
    with torch.device("meta"):
        conv = nn.Conv2d(shape[1], shape[1], taps, stride, groups=groups).bfloat16()
        x = torch.empty(shape, dtype=torch.bfloat16, memory_format=layout)
    return rocmfx.explain(conv, x, target=target, options={"strict": True})


@pytest.mark.parametrize(
    ("layer", "kernel"),
    [
        (((64, 128, 56, 56), 32, 3, NHWC), "triton.grouped_conv"),
        (((64, 128, 56, 56), 32, 3, NCHW), "triton.grouped_conv"),
        (((64, 240, 28, 28), 6, 3, NHWC), "triton.grouped_conv"),
        (((64, 240, 56, 56), 6, 3, NHWC, 2), "triton.streamed_conv"),
        (((8, 768, 1, 500), 16, (1, 128), NCHW), "triton.streamed_conv"),
        (((64, 96, 56, 56), 96, 7, NHWC), "triton.depthwise_conv"),
        (((64, 240, 28, 28), 240, 3, NCHW), "triton.depthwise_conv"),
        (((4, 4096, 1, 2048), 4096, (1, 4), NCHW), "triton.planar_conv"),
        (((64, 128, 56, 56), 128, 31, NHWC), "triton.planar_conv"),
    ],
)
def test_the_kernel_that_fixed_rules_pick(layer, kernel):
    assert applied("grouped_conv", explained(*layer)) == [kernel]


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (((64, 512, 14, 14), 2, 3, NHWC), "groups of 256 channels already fill"),
        (((1, 32, 10, 10), 8, 3, NHWC), "2048 outputs are too few"),
    ],
)
def test_fixed_rules_decline_where_the_library_does_well(layer, reason):
    (given,) = refused("grouped_conv", explained(*layer))
    assert reason in given


def test_a_filter_too_large_for_a_small_gpus_shared_memory_is_refused():
    problem = random_problem("meta", (8, 128, 14, 14), 2)
    assert MergedConv().refusal(problem, targets.named("sm_90")) is None
    assert "72 of 64 KiB" in MergedConv().refusal(problem, targets.named("sm_86"))


@pytest.mark.parametrize("group", [4, 8])
def test_blocks_are_the_slowest_axis_of_shared_memory(group):
    """Any other order has bank conflicts that triple the time, and Triton picks it silently."""
    problem, target = random_problem("meta", (8, 128, 14, 14), 128 // group), targets.named("sm_90")
    with _triton.cross_compiling(target) as kernels:
        MergedConv().apply(problem, (), target, ())
    orders = re.findall(r"swizzled_shared<.*order = \[\d, \d, (\d)\]", kernels[0].asm["ttgir"])
    assert set(orders) == {"0"}
