"""Convolutions in graphs that need gradients, through `torch.compile`."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo import lookup_backend
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code

from rocmfx import targets
from rocmfx.backend import Backend
from rocmfx.dry_run import dry_run
from tests.support import (
    applied,
    check_gradients,
    compiled,
    normal,
    refused,
    trained,
    with_gradients,
)

MERGED, DEPTHWISE = "triton.grouped_conv_backward", "triton.depthwise_conv_backward"
NHWC, NCHW = torch.channels_last, torch.contiguous_format
OPTIONS = {"emulate": "gfx942", "select": "force", "strict": True}


def leaf(*shape, layout=NCHW, device="cpu"):
    return normal(*shape, device=device).contiguous(memory_format=layout).requires_grad_()


def recording(graphs):
    """A backend that runs the rewritten graph as it is, and notes its ops."""

    def keep(graph, inputs, settings):
        graphs.append(" ".join(str(node.target) for node in graph.graph.nodes))
        return graph.forward

    return Backend(keep)


@pytest.mark.parametrize(("groups", "kernel"), [(4, DEPTHWISE), (2, MERGED)])
def test_a_strided_convolution_trains(groups, kernel):
    def function(x, weight, bias):
        return F.conv2d(x, weight, bias, stride=(2, 3), padding=1, groups=groups)

    check_gradients(function, leaf(2, 4, 6, 6), leaf(8, 4 // groups, 3, 2), leaf(8))
    assert trained("grouped_conv") == [kernel]


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("norm", ["train", "eval", "absent"])
def test_a_batch_norm_and_an_activation_stay_in_the_graph(norm, in_place):
    middle = nn.Identity() if norm == "absent" else nn.BatchNorm2d(4).train(norm == "train")
    conv = nn.Conv2d(4, 4, 2, groups=4, bias=False)
    model = nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), conv, middle, nn.SiLU(in_place)).bfloat16()
    graphs = []
    run = torch.compile(model, backend=recording(graphs), options=OPTIONS)
    check_gradients(model, leaf(2, 4, 5, 4, layout=NHWC), run=run)
    assert trained("grouped_conv") == [DEPTHWISE]
    assert "silu" in graphs[0] and ("batch_norm" in graphs[0]) == (norm != "absent")
    assert "pad" not in graphs[0]


def test_a_causal_filter_is_not_padded_at_its_end():
    def function(x, weight):
        return F.silu(F.conv1d(x, weight, padding=3, groups=4)[..., :16])

    graphs = []
    run = torch.compile(function, backend=recording(graphs), options=OPTIONS)
    check_gradients(function, leaf(2, 4, 16), leaf(4, 1, 4), run=run)
    assert trained("grouped_conv") == [DEPTHWISE] and "slice" not in graphs[0]


def test_autocast_gives_fp32_weights_their_gradients():
    model, x = nn.Conv2d(8, 8, 3, groups=2), torch.randn(2, 8, 5, 4)
    with torch.autocast("cpu", torch.bfloat16):
        ours, eagers = (
            with_gradients(f, [x], model.parameters())[1] for f in (compiled(model), model)
        )
    assert trained("grouped_conv") == [MERGED]
    torch.testing.assert_close(ours, eagers, rtol=2**-6, atol=2**-5)


def test_a_transposed_convolution_is_left_alone():
    check_gradients(nn.ConvTranspose2d(4, 4, 2, groups=2).bfloat16(), leaf(1, 4, 3, 3))
    assert "transposed" in refused("grouped_conv")[0]


@pytest.mark.parametrize(("stride", "layout"), [(1, NCHW), (2, NHWC)])
def test_changing_sizes_need_no_new_graph(stride, layout):
    model = nn.Conv2d(4, 4, 3, stride, 1, groups=4).bfloat16()
    backend = Backend(lambda graph, inputs, settings: lookup_backend("aot_eager")(graph, inputs))
    run = torch.compile(model, backend=backend, dynamic=True, options=OPTIONS)
    before = counters["stats"]["unique_graphs"]
    for batch, height, width in (2, 5, 8), (3, 6, 3):
        check_gradients(model, leaf(batch, 4, height, width, layout=layout), run=run)
    assert counters["stats"]["unique_graphs"] == before + 1
    assert trained("grouped_conv") == [DEPTHWISE]


@pytest.mark.parametrize(
    ("groups", "target", "kernel"),
    [(256, "mi300x", DEPTHWISE), (32, "mi300x", MERGED), (8, "h200", "aten.conv_backward")],
)
def test_the_backward_that_fixed_rules_pick(groups, target, kernel):
    with torch.device("meta"):
        conv = nn.Conv2d(256, 256, 3, groups=groups).bfloat16()
        x = torch.empty((64, 256, 28, 28), dtype=torch.bfloat16, memory_format=NHWC)
    report = dry_run(conv, (x,), {}, targets.named(target), {"strict": True}, trains=True)
    assert trained("grouped_conv", report) == [kernel]


def network(width):
    return nn.Sequential(
        nn.Conv2d(8, width, 1, bias=False),
        nn.Conv2d(width, width, 3, 2, 1, groups=width // 8, bias=False),
        nn.Conv2d(width, width, 3, 1, 1, groups=width),
        nn.Conv2d(width, 8, 1, bias=False),
    ).bfloat16()


def test_nothing_is_copied_between_the_convolutions_of_a_channels_last_network():
    model, x = network(16).to(memory_format=NHWC), leaf(2, 8, 6, 5, layout=NHWC)
    run = compiled(model, with_inductor=True)
    _, codes = run_and_get_code(lambda: check_gradients(model, x, run=run))
    assert trained("grouped_conv") == [MERGED, DEPTHWISE]
    for code in codes:  # of the two directions
        assert not re.search(r"empty_strided_cpu\(\(2, 16, ", code)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [NHWC, NCHW])
def test_default_options_with_changing_sizes(layout):
    model = network(64).cuda().to(memory_format=layout)
    run = torch.compile(model, backend="rocmfx", options={"strict": True})
    for batch, side in (32, 56), (24, 49), (9, 64):
        check_gradients(model, leaf(batch, 8, side, side, layout=layout, device="cuda"), run=run)
    assert applied("grouped_conv")


def test_a_sliced_input_whose_length_varies_trains_under_inductor():
    def function(x, weight):
        return F.conv1d(x[..., :-1], weight, groups=8)

    run = compiled(function, with_inductor=True, dynamic=True)
    for length in (20, 11):
        check_gradients(function, leaf(2, 8, length), leaf(8, 1, 4), run=run)
    assert trained("grouped_conv") == [DEPTHWISE]
