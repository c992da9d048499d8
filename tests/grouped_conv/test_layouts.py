"""Inductor runs NCHW networks channels last, and our kernels must not undo that."""

import copy
import re

import torch
from torch import nn
from torch._inductor.utils import run_and_get_code

from rocmfx import layouts
from tests.support import applied, assert_as_accurate, compiled


def test_relayout_copies_only_what_is_not_in_that_order():
    x = torch.randn(2, 3, 4, 5)
    assert layouts.relayout(x, layouts.CONTIGUOUS) is x
    y = layouts.relayout(x, layouts.CHANNELS_LAST)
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
