"""Unmodified library models."""

import copy

import pytest
import torch
from torch import nn

import rocmfx
from tests.support import applied, assert_as_accurate, compiled, refused

timm = pytest.importorskip("timm")


def grouped_layers(model):
    return sum(isinstance(layer, nn.Conv2d) and layer.groups > 1 for layer in model.modules())


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("resnext50_32x4d", "triton.grouped_conv"),
        ("regnetx_016", "triton.grouped_conv"),
        ("regnetx_040", "triton.grouped_conv"),
        ("mobilenetv3_large_100", "triton.depthwise_conv"),
        ("convnext_tiny", "triton.depthwise_conv"),
    ],
)
def test_every_grouped_convolution_is_taken(name, kernel):
    with torch.device("meta"):
        model = timm.create_model(name).eval().bfloat16().to(memory_format=torch.channels_last)
        x = torch.empty(64, 3, 224, 224).bfloat16().to(memory_format=torch.channels_last)
    report = rocmfx.explain(model, x, target="gfx942", options={"select": "force", "strict": True})
    assert applied("grouped_conv", report) == [kernel] * grouped_layers(model)
    assert not refused("grouped_conv", report)


SMALL = {
    "resnext": lambda: timm.create_model(
        "resnext50_32x4d", layers=(1, 1, 1, 1), cardinality=4, channels=(16, 32, 64, 64)
    ),
    "regnet": lambda: timm.create_model("regnetx_002").s2,
    "mobilenet": lambda: timm.create_model("tf_mobilenetv3_small_075").blocks[:3],
    "convnext": lambda: timm.create_model(
        "convnext_atto", depths=(1, 1, 1, 1), dims=(8, 16, 24, 32), ls_init_value=1.0
    ),
}
CHANNELS = {"resnext": 3, "regnet": 24, "mobilenet": 16, "convnext": 3}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("family", SMALL)
def test_small_members_of_each_family_match_eager(family, layout):
    model = SMALL[family]().eval().bfloat16().to(memory_format=layout)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):  # some start at zero, which would hide their branch
            layer.weight.uniform_(0.5, 1.5)
    x = torch.randn(2, CHANNELS[family], 32, 32).bfloat16().to(memory_format=layout)
    got = compiled(model, linear=False)(x)
    assert_as_accurate(got, model(x), copy.deepcopy(model).double()(x.double()))
    assert len(applied("grouped_conv")) == grouped_layers(model) > 0
