"""Whole models through torch.compile, with our kernels' source running on the CPU."""

import collections
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rocmfx
from rocmfx import _triton, accuracy
from tests.support import (
    GLUON_TARGETS,
    applied,
    assert_as_accurate,
    check,
    compiled,
    normal,
    refused,
)

FOUR_PASSES = ("linear", "attention", "grouped_conv", "mxfp4_quant")


class FourPatterns(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.qkv = nn.Conv2d(32, 32, 3, padding=1, groups=8), nn.Linear(32, 192)

    def forward(self, images, mask, other):
        tokens = self.conv(images).flatten(2).transpose(1, 2)
        q, k, v = self.qkv(tokens).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, mask), rocmfx.quantize_mxfp4(other)


def run_four_patterns(dtype=torch.bfloat16, device="cpu", **options):
    model = FourPatterns().to(device, dtype)
    images, other = (
        normal(*shape, dtype=dtype, device=device) for shape in ((2, 32, 5, 6), (7, 64))
    )
    mask = (torch.arange(30) < torch.tensor([30, 11]).view(2, 1, 1, 1)).to(device)
    got, codes = compiled(model, fullgraph=True, **options)(images, mask, other)
    eager, expected_codes = model(images, mask, other)
    assert_as_accurate(got, eager, model.double()(images.double(), mask, other)[0])
    assert all(map(torch.equal, codes, expected_codes))


@pytest.mark.parametrize(
    ("target", "dtype"), list(zip(GLUON_TARGETS, [torch.bfloat16, torch.float16] * 2))
)
def test_four_patterns_reach_our_four_kernels(target, dtype, monkeypatch):
    if target == "gfx1250" and _triton.VERSION < (3, 8):
        pytest.skip("most kernels decline gfx1250 before Triton 3.8")
    launched, launch = set(), _triton.launch

    def noting(kernel, *args, **kwargs):
        launched.add(kernel.fn.__module__.split(".")[2])
        launch(kernel, *args, **kwargs)

    monkeypatch.setattr(_triton, "launch", noting)
    run_four_patterns(dtype, emulate=target, with_inductor=True)
    assert launched == set(FOUR_PASSES)
    for name in FOUR_PASSES:
        assert applied(name) in ([f"triton.{name}"], [f"gluon.{name}"])


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_four_patterns_on_the_gpu(mode):
    run_four_patterns(device="cuda", with_inductor=True, mode=mode)
    assert all(map(applied, FOUR_PASSES))


@pytest.mark.parametrize("off", FOUR_PASSES)
@pytest.mark.parametrize("by_environment", [False, True])
def test_one_flag_stops_that_pass_alone(off, by_environment, monkeypatch):
    if by_environment:
        monkeypatch.setenv(f"ROCMFX_{off.upper()}", "0")
    run_four_patterns(providers="triton", **({} if by_environment else {off: False}))
    for name in FOUR_PASSES:
        assert applied(name) == ([] if name == off else [f"triton.{name}"])
    assert f"the {off} pass is turned off" in str(rocmfx.report())


def rewrites():
    return collections.Counter(d.pass_name for d in rocmfx.report().decisions if d.applied)


class Calling(nn.Module):
    """A library's model, called with keywords, giving its first output."""

    def __init__(self, model, *names, **constants):
        super().__init__()
        self.model, self.names, self.constants = model.bfloat16().eval(), names, constants

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs)), **self.constants)[0]


def test_llama_on_a_padded_batch():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 192, "vocab_size": 96}
    config = LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
    model = Calling(LlamaForCausalLM(config), "input_ids", "attention_mask", use_cache=False)
    mask = (torch.arange(19) < torch.tensor([[19], [6]])).long()
    check(model, torch.randint(96, (2, 19)), mask, with_inductor=True)
    assert rewrites() == {"attention": 2, "merge_linears": 2 * 5, "linear": 2 * 2 + 1}


def test_vit():
    from transformers import ViTConfig, ViTModel

    sizes = {"hidden_size": 64, "intermediate_size": 96, "image_size": 32, "patch_size": 8}
    config = ViTConfig(**sizes, num_hidden_layers=2, num_attention_heads=2)
    model = Calling(ViTModel(config, add_pooling_layer=False), "pixel_values")
    check(model, normal(2, 3, 32, 32), emulate="gfx950", with_inductor=True)
    assert rewrites() == {"attention": 2, "merge_linears": 2 * 3, "linear": 2 * 3}


def test_resnext():
    from torchvision.models.resnet import Bottleneck, ResNet

    model = ResNet(Bottleneck, [1, 1, 1, 1], num_classes=16, groups=32, width_per_group=4)
    check(model.bfloat16().eval(), normal(1, 3, 32, 32), with_inductor=True)
    assert rewrites() == {"grouped_conv": 4, "linear": 1}


def test_diffusers_transformer():
    from diffusers import DiTTransformer2DModel

    sizes = {"num_attention_heads": 2, "attention_head_dim": 32, "sample_size": 8}
    model = DiTTransformer2DModel(**sizes, num_layers=2, num_embeds_ada_norm=10)
    inputs = normal(2, 4, 8, 8), torch.tensor([3, 7]), torch.tensor([1, 2])
    model = Calling(model, "hidden_states", "timestep", "class_labels")
    target = "gfx1250" if _triton.VERSION >= (3, 8) else "gfx950"
    check(model, *inputs, emulate=target, with_inductor=True)
    # Each block has six other Linear layers, and the head has two and runs two of a block's again.
    products = {"attention": 2, "merge_linears": 2 * 3, "linear": 2 * 6 + 4}
    assert rewrites() == products | {"fusions": 3}  # each adds a class's embedding to the time's


def test_pretrained_classifier_on_real_sentences():
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    try:
        model = AutoModelForSequenceClassification.from_pretrained(name).bfloat16().eval()
    except OSError as error:
        pytest.skip(f"the model hub cannot be reached: {error}")
    sentences = ["A warm, funny and quietly moving film.", "Dull.", "I wanted my money back."]
    batch = AutoTokenizer.from_pretrained(name)(sentences, padding=True, return_tensors="pt")
    inputs = batch["input_ids"], batch["attention_mask"]
    got = compiled(model, with_inductor=True)(*inputs, output_hidden_states=True)
    eager, truth = (
        x(*inputs, output_hidden_states=True) for x in (model, copy.deepcopy(model).double())
    )
    assert_as_accurate(*(x.hidden_states[-1] for x in (got, eager, truth)))
    assert (
        got.logits.argmax(-1).tolist() == [1, 0, 0]
        and accuracy.error(got.logits, eager.logits) < 0.02
    )
    assert rewrites() == {"attention": 6, "merge_linears": 6 * 3, "linear": 6 * 3 + 2}
    assert not refused("linear")
