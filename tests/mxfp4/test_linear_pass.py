"""The linear_4bit pass: real torchao and bitsandbytes layers, and the `quantize` option."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchao.prototype.mx_formats import MXDynamicActivationMXWeightConfig
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.quantization import quantize_
from torchao.quantization.quantize_.common import KernelPreference

import rocmfx
from rocmfx import accuracy, packs
from rocmfx.kernels.mxfp4_quant import launching
from tests.mxfp4.support import by_definition, values_of
from tests.support import OUR_PROVIDERS, applied, assert_as_accurate, compiled, refused

BF16, FP4 = torch.bfloat16, torch.float4_e2m1fn_x2
W4A4_KERNELS = {
    "gfx942": "triton.linear_4bit",
    "gfx950": "triton.linear_w4a4",
    "gfx1250": "triton.linear_w4a4",
}


def random(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype)


def rounded(x, mode="even"):
    return values_of(*by_definition(x, mode))


def assert_rounded_once(got, truth, roundings=1):
    assert accuracy.error(got, truth) <= roundings * torch.finfo(got.dtype).eps / 2


class Block(nn.Module):
    """A norm and three projections of it."""

    def __init__(self, k=128):
        super().__init__()
        self.norm = nn.RMSNorm(k)
        self.q, self.k, self.v = (nn.Linear(k, n, bias=n != 32) for n in (160, 32, 64))

    def forward(self, x):
        normed = self.norm(x)
        return self.q(normed), self.k(normed), self.v(normed)


@pytest.fixture
def quantisations(monkeypatch):
    problems, recipe_of = [], launching.recipe_of
    monkeypatch.setattr(
        launching, "recipe_of", lambda p, *x: problems.append(p) or recipe_of(p, *x)
    )
    return problems


def by_torchao(model, dtype=FP4, **settings):
    config = MXDynamicActivationMXWeightConfig(
        activation_dtype=dtype,
        weight_dtype=dtype,
        kernel_preference=KernelPreference.EMULATED,
        **settings,
    )
    quantize_(model, config)
    return model


@pytest.mark.parametrize("target", W4A4_KERNELS)
def test_torchao_layers_match_torchao_and_share_one_fused_quantiser(target, quantisations):
    model, x = by_torchao(Block(96).to(BF16)), random(2, 5, 96)
    for got, wanted in zip(compiled(model, emulate=target)(x), model(x)):
        assert got.shape == wanted.shape
        assert_rounded_once(got, wanted)
    assert applied("linear_4bit") == [W4A4_KERNELS[target]] * 3
    [quantisation] = quantisations
    assert quantisation.eps and quantisation.scale_mode == "rceil" and not quantisation.keep_value
    assert packs.total_bytes() == 0


def test_torchao_through_inductor_with_new_weights_and_sizes():
    model = by_torchao(
        nn.Sequential(nn.Linear(64, 48, dtype=BF16)), scaling_mode=ScaleCalculationMode.FLOOR
    )
    run = compiled(model, emulate="gfx950", with_inductor=True, dynamic=True)
    for rows in (3, 20):
        x = random(rows, 64)
        assert_rounded_once(run(x), model(x))
        model[0].weight.qdata.random_(256)
    assert applied("linear_4bit") == ["triton.linear_w4a4"]


def test_a_transposed_mx_weight():
    weight, x = by_torchao(nn.Sequential(nn.Linear(64, 48, dtype=BF16)))[0].weight, random(5, 64)
    assert_rounded_once(compiled(lambda x, w: x @ w.t())(x, weight), x @ weight.t())
    assert applied("linear_4bit")


@pytest.mark.parametrize("target", ["gfx950", "gfx1250"])
def test_aiter_takes_w4a4_with_unswizzled_scales(aiter, target):
    model, x = by_torchao(Block(96).to(BF16)), random(7, 96)
    for got, wanted in zip(compiled(model, emulate=target)(x), model(x)):
        assert_rounded_once(got, wanted, roundings=2)
    assert aiter.calls == ["gemm_afp4wfp4"] * 3


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"dtype": torch.float8_e4m3fn}, "not MXFP4"),
        ({"scaling_mode": ScaleCalculationMode.CEIL}, "CEIL"),
    ],
)
def test_other_torchao_formats_are_left_alone(settings, reason):
    model, x = by_torchao(nn.Sequential(nn.Linear(64, 32, dtype=BF16)), **settings), random(5, 64)
    assert torch.equal(compiled(model)(x), model(x))
    assert reason in refused("linear_4bit")[0]


def by_bitsandbytes(k, n, dtype=BF16, device="cpu", **settings):
    bnb = pytest.importorskip("bitsandbytes")
    layer = bnb.nn.Linear4bit(k, n, compute_dtype=dtype, **settings).to(dtype).to(device)
    weight = bnb.functional.dequantize_4bit(layer.weight.data, copy.copy(layer.weight.quant_state))
    return layer, weight


@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        ("gfx942", BF16),
        ("gfx950", torch.float16),
        ("sm_90", BF16),
        pytest.param(None, BF16, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_bitsandbytes_layers_match_bitsandbytes(kind, double, target, dtype):
    device = "cpu" if target else "cuda"
    layer, weight = by_bitsandbytes(
        512, 72, dtype, device, quant_type=kind, compress_statistics=double
    )
    x = random(2, 3, 512, dtype=dtype).to(device)
    eager = layer(x)
    got = compiled(layer, emulate=target)(x)
    assert got.shape == eager.shape and got.dtype == eager.dtype
    assert_rounded_once(
        got, F.linear(x.double(), weight.double(), layer.bias.double()), roundings=2
    )
    assert_rounded_once(got, eager, roundings=2)
    assert len(applied("linear_4bit")) == 1 and packs.total_bytes() == 0


def test_bitsandbytes_with_other_storage_through_inductor():
    layer, _ = by_bitsandbytes(192, 40, bias=False, quant_storage=BF16)
    x = random(5, 192)
    eager = layer(x)
    assert_rounded_once(compiled(layer, with_inductor=True)(x), eager, roundings=2)
    assert applied("linear_4bit") == ["triton.linear_4bit"]


@pytest.mark.parametrize(
    ("k", "dtype", "options", "reason"),
    [
        (96, BF16, {}, "K=96"),
        (64, torch.float32, {}, "fp32"),
        (64, BF16, {"linear_4bit": False}, None),
    ],
)
def test_bitsandbytes_is_otherwise_left_alone(k, dtype, options, reason):
    layer, _ = by_bitsandbytes(k, 32, dtype)
    x = random(5, k, dtype=dtype)
    eager = layer(x)
    assert torch.equal(compiled(layer, **options)(x), eager) and not applied("linear_4bit")
    assert reason is None or reason in refused("linear_4bit")[0]


@pytest.mark.parametrize(
    "spell", [F.linear, lambda x, w: x @ w.T, lambda x, w: torch.einsum("bsk,nk->bsn", x, w)]
)
@pytest.mark.parametrize("w4a4", [False, True])
def test_linear_on_dequantize_mxfp4(spell, w4a4):
    def layer(x, codes, scales):
        x = rocmfx.dequantize_mxfp4(*rocmfx.quantize_mxfp4(x), BF16) if w4a4 else x
        return spell(x, rocmfx.dequantize_mxfp4(codes, scales, BF16))

    x, weight = random(2, 3, 96), rocmfx.quantize_mxfp4(random(40, 96))
    truth = (rounded(x) if w4a4 else x.double()) @ values_of(*weight).T
    assert_as_accurate(compiled(layer, emulate="gfx950")(x, *weight), layer(x, *weight), truth)
    assert applied("linear_4bit") == ["triton.linear_w4a4" if w4a4 else "triton.linear_4bit"]


def test_blocks_along_n_are_left_alone():
    def layer(x, codes, scales):
        return x @ rocmfx.dequantize_mxfp4(codes, scales, BF16)

    inputs = random(3, 64), *rocmfx.quantize_mxfp4(random(64, 64))
    assert torch.equal(compiled(layer, linear=False)(*inputs), layer(*inputs))
    assert "along N" in refused("linear_4bit")[0]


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
