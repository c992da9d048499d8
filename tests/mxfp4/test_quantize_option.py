"""The `quantize` option."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from rocmfx import _triton, accuracy
from tests.mxfp4.support import BF16, Block, assert_rounded_once, random, rounded
from tests.support import OUR_PROVIDERS, applied, compiled, needs_gluon, refused


def _quantised(layer, x, scheme):
    x = rounded(x) if scheme == "mxfp4_w4a4" else x.double()
    return F.linear(x, rounded(layer.weight), layer.bias.double())


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("scheme", ["mxfp4_w4a16", "mxfp4_w4a4"])
@pytest.mark.parametrize(
    ("target", "select"),
    [
        *(
            (None, "measure"),
            ("gfx90a", "heuristic"),
            ("gfx950", "force"),
            ("gfx1250", "measure"),
            ("sm_90", "heuristic"),
        ),
        pytest.param("cuda", "measure", marks=pytest.mark.gpu),
    ],
)
def test_quantize_means_the_same_everywhere(target, select, scheme, dtype):
    layer, x = nn.Linear(128, 40, dtype=dtype), random(2, 3, 128, dtype=dtype)
    truth, before = _quantised(layer, x, scheme), layer.weight.clone()
    if target == "cuda":
        layer, x, target = layer.cuda(), x.cuda(), None
    got = compiled(layer, quantize=scheme, emulate=target, select=select)(x)
    assert got.dtype == dtype and len(applied("linear_4bit")) == 1
    assert_rounded_once(got.cpu(), truth)
    assert torch.equal(layer.weight.cpu(), before)


@pytest.mark.parametrize("target", [None, "gfx942", "gfx950"])
def test_w4a4_keeps_an_fp16_input_that_rounds_up_past_its_range(target):
    layer, x = nn.Linear(32, 8, dtype=torch.float16), torch.full((1, 32), 60000.0).half()
    layer.weight.mul_(0.01)
    got = compiled(layer, quantize="mxfp4_w4a4", emulate=target)(x)
    assert_rounded_once(got, _quantised(layer, x, "mxfp4_w4a4"))


def test_quantize_follows_its_weight_and_serves_any_batch():
    layer = nn.Linear(64, 32, dtype=BF16)
    run = compiled(layer, quantize="mxfp4_w4a16", dynamic=True)
    for rows in (3, 70):
        x = random(rows, 64)
        assert_rounded_once(run(x), _quantised(layer, x, "mxfp4_w4a16"))
        layer.weight.data.normal_()
    assert len(applied("linear_4bit")) == 1


def test_quantize_honours_exclude_and_shares_one_fused_quantiser(quantisations):
    model, x = Block().to(BF16), random(2, 5, 128)
    options = {"emulate": "gfx1250", "providers": OUR_PROVIDERS, "exclude": ["k"]}
    q, k, v = compiled(model, quantize="mxfp4_w4a4", **options)(x)
    assert torch.equal(k, model(x)[1]) and "excluded" in refused("linear_4bit")[0]
    assert_rounded_once(q, _quantised(model.q, model.norm(x), "mxfp4_w4a4"))
    assert_rounded_once(v, _quantised(model.v, model.norm(x), "mxfp4_w4a4"))
    assert applied("mxfp4_quant") == ["gluon.mxfp4_quant"]
    assert quantisations[0].eps and quantisations[0].keep_value


def test_quantize_takes_gpt2s_layers_and_a_tied_weight():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(50, 64)
            self.weight, self.bias = nn.Parameter(random(64, 64)), nn.Parameter(random(64))

        def forward(self, tokens):
            hidden = torch.addmm(self.bias, self.table(tokens), self.weight)
            return hidden, F.linear(hidden, self.table.weight)

    model, tokens = Tied().to(BF16), torch.arange(7)
    hidden, logits = compiled(model, quantize="mxfp4_w4a16")(tokens)
    assert_rounded_once(
        hidden, model.table(tokens).double() @ rounded(model.weight.T).T + model.bias
    )
    assert_rounded_once(logits, hidden.double() @ rounded(model.table.weight).T)


@pytest.mark.parametrize(
    ("k", "dtype", "reason"),
    [(40, BF16, "K=40 is not a multiple of 32"), (64, torch.float32, "float32")],
)
def test_quantize_leaves_other_layers_alone(k, dtype, reason):
    layer, x = nn.Linear(k, 16, dtype=dtype), random(3, k, dtype=dtype)
    assert torch.equal(compiled(layer, quantize="mxfp4_w4a4", linear=False)(x), layer(x))
    assert reason in refused("linear_4bit")[0]


@needs_gluon
def test_one_compile_hands_long_calls_to_the_triton_kernel(monkeypatch):
    launched, launch = [], _triton.launch
    monkeypatch.setattr(
        _triton, "launch", lambda *x, **y: launched.append(x[0].__name__) or launch(*x, **y)
    )
    layer = nn.Linear(128, 32, dtype=BF16)
    run = compiled(layer, quantize="mxfp4_w4a16", dynamic=True)
    for x in (random(3, 128), random(70, 128)):
        assert_rounded_once(run(x), _quantised(layer, x, "mxfp4_w4a16"))
    assert launched == ["linear_4bit_direct_kernel", "linear_4bit_kernel"]
    assert len(applied("linear_4bit")) == 1


def test_nothing_is_quantised_unless_asked_and_no_library_is_imported():
    script = """if True:
        import sys, torch, rocmfx
        layer, x = torch.nn.Linear(64, 64).bfloat16(), torch.ones(2, 64).bfloat16()
        for quantize, count in ((None, 0), ("mxfp4_w4a4", 1)):
            report = rocmfx.explain(layer, x, target="gfx950", options={"quantize": quantize})
            assert sum(d.pass_name == "linear_4bit" for d in report.decisions) == count
        assert not {"torchao", "bitsandbytes"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_llama_needs_four_quantisers_a_layer_and_each_is_fused(quantisations):
    from transformers import LlamaConfig, LlamaModel

    config = LlamaConfig(
        vocab_size=50,
        hidden_size=128,
        intermediate_size=160,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    model, tokens = LlamaModel(config).to(BF16).eval(), torch.randint(50, (2, 7))
    run = compiled(model, quantize="mxfp4_w4a4", emulate="gfx950", attention=False)
    got = run(tokens, use_cache=False).last_hidden_state
    assert applied("linear_4bit") == ["triton.linear_w4a4"] * 14
    forms = [(x.residual is not None, x.eps is not None, x.activation) for x in quantisations]
    after_qkv = [(False, False, "none"), (True, True, "none"), (False, False, "silu")]
    assert forms == [(False, True, "none"), *after_qkv, (True, True, "none"), *after_qkv]

    for layer in (x for x in model.modules() if isinstance(x, nn.Linear)):
        layer.forward = lambda x, w=layer.weight: F.linear(rounded(x), rounded(w)).to(BF16)
    assert accuracy.error(got, model(tokens, use_cache=False).last_hidden_state) < 0.01


def test_quantize_leaves_buffers_and_computed_weights_alone_and_says_so():
    class Others(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("basis", random(64, 64))
            self.weight = nn.Parameter(random(64, 64))

        def forward(self, x):
            return x @ self.basis, x @ (2 * self.weight), x @ x.T

    model, x = Others(), random(3, 64)
    got = compiled(model, quantize="mxfp4_w4a16", linear=False, merge_linears=False)(x)
    assert all(map(torch.equal, got, model(x)))
    buffer, computed = refused("linear_4bit")
    assert "a buffer" in buffer and "computed" in computed
