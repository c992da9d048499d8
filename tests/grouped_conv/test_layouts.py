"""Inductor runs NCHW networks channels last, and our kernels must not undo that."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.utils import run_and_get_code

from rocmfx import strided
from tests.support import applied, assert_as_accurate, check, compiled, normal


def test_relayout_copies_only_what_is_not_in_that_order():
    x = torch.randn(2, 3, 4, 5)
    assert strided.relayout(x, strided.CONTIGUOUS) is x
    y = strided.relayout(x, strided.CHANNELS_LAST)
    assert torch.equal(x, y) and y.is_contiguous(memory_format=torch.channels_last)


def test_nothing_is_copied_between_neighbouring_convolutions_of_an_nchw_network():
    model = nn.Sequential(
        nn.Conv2d(4, 16, 1, bias=False),
        nn.Conv2d(16, 16, 3, groups=4),
        nn.ReLU(),
        nn.Conv2d(16, 16, 3, groups=16),
        nn.Conv2d(16, 4, 1, bias=False),
    ).bfloat16()
    x = torch.randn(2, 4, 9, 8).bfloat16()
    with torch._inductor.config.patch(layout_optimization=True):
        got, (code,) = run_and_get_code(compiled(model, with_inductor=True), x)
    assert_as_accurate(got, model(x), copy.deepcopy(model).double()(x.double()))
    assert applied("grouped_conv") == ["triton.grouped_conv", "triton.depthwise_conv"]
    calls = re.findall(r"^ +(?:\w+ = )?(cpp_fused|extern_kernels|torch\.ops\.rocmfx)", code, re.M)
    first = calls.index("extern_kernels")
    assert calls[first : first + 4] == [
        "extern_kernels",
        *["torch.ops.rocmfx"] * 2,
        "extern_kernels",
    ]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dynamic", [False, True])
def test_results_keep_eagers_strides_when_inductor_drops_the_copies(dynamic, device):
    def function(x, hidden, wide, taps):
        moved = F.conv2d(x, wide.contiguous(memory_format=torch.channels_last), groups=2)
        sliced = F.conv2d(x[:, 8:24], taps[:, None, None], groups=16)
        causal = F.conv1d(hidden.mT, taps[:, None], padding=3, groups=16)
        return moved, sliced, causal, F.conv2d(x, wide, groups=2).view(len(x), -1) + 1

    shapes = (2, 32, 6, 7), (2, 11, 16), (32, 16, 3, 3), (16, 4)
    args = [normal(*shape, device=device) for shape in shapes]
    check(function, *args, dynamic=dynamic, with_inductor=True)
    assert len(applied("grouped_conv")) == 4
