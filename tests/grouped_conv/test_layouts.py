"""Inductor runs NCHW networks channels last, and our kernels must not undo that."""

import copy
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.utils import run_and_get_code

import rocmfx
from rocmfx import strided
from rocmfx.kernels.grouped_conv.triton_kernel import DepthwiseConv
from tests.support import applied, assert_as_accurate, check, compiled, normal


@pytest.fixture(autouse=True)
def _forgetting_the_choice():
    """Undoing a patch sets the old value again, which would count as the user's choice."""
    yield
    del torch._inductor.config.layout_optimization
    torch._inductor.config._config["layout_optimization"].hide = False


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


def nchw_network():
    return nn.Sequential(nn.Conv2d(4, 8, 1), nn.Conv2d(8, 8, 3, padding=1, groups=8)).bfloat16()


def explained_for(target, **options):
    with torch.device("meta"):
        model, x = nchw_network(), torch.empty(64, 4, 64, 64, dtype=torch.bfloat16)
    return applied("grouped_conv", rocmfx.explain(model, x, target=target, options=options))


@pytest.mark.parametrize("target", ["mi300x", "rx7900xtx"])
def test_an_absent_amd_target_keeps_nchw_as_rocm_does(target):
    compiled(nchw_network(), with_inductor=True, emulate=None)(normal(1, 4, 8, 8))  # sets nothing
    assert explained_for(target) == ["triton.planar_conv"]


@pytest.mark.skipif(torch.version.hip is not None, reason="ROCm's default is this machine's")
def test_an_nvidia_target_runs_channels_last():
    assert explained_for("h200") == ["triton.depthwise_conv"]


def test_emulation_keeps_nchw_too(monkeypatch):
    seen, apply = [], DepthwiseConv.apply
    monkeypatch.setattr(DepthwiseConv, "apply", lambda *xs: seen.append(xs[1].x) or apply(*xs))
    check(nchw_network(), normal(1, 4, 8, 8), emulate="gfx942")
    assert seen and not any(map(strided.has_channels_last, seen))


def test_the_users_own_choice_of_layouts_wins():
    last = ["triton.depthwise_conv"]
    assert explained_for("mi300x", inductor={"layout_optimization": True}) == last
    assert explained_for("h200", inductor={"layout_optimization": False}) == ["triton.planar_conv"]


@pytest.mark.parametrize(
    "choice",
    [
        "os.environ['TORCHINDUCTOR_LAYOUT_OPTIMIZATION'] = '1'",
        "import torch._inductor.config as config; config.layout_optimization = True",
    ],
)
def test_a_choice_made_for_the_whole_process_wins(choice):
    code = f"""import os; {choice}
from rocmfx._torch import inductor
assert inductor.chooses_channels_last(inductor.with_rocm_layouts({{}}))"""
    subprocess.run([sys.executable, "-c", code], check=True)
