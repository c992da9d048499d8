"""The linear_4bit pass: real torchao and bitsandbytes layers, and `dequantize_mxfp4`."""

import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchao.prototype.mx_formats import MXDynamicActivationMXWeightConfig
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.quantization import quantize_
from torchao.quantization.quantize_.common import KernelPreference

import rocmfx
from tests.mxfp4.support import BF16, Block, assert_rounded_once, random, rounded, values_of
from tests.support import applied, assert_as_accurate, compiled, gluon_or, refused

FP4 = torch.float4_e2m1fn_x2
FEW_ROWS = gluon_or("gluon.linear_4bit_direct", "triton.linear_4bit")
W4A4_KERNELS = {
    "gfx942": FEW_ROWS,
    "gfx950": "triton.linear_w4a4",
    "gfx1250": "triton.linear_w4a4",
}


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
    assert not any(d.packed_bytes for d in rocmfx.report().decisions)


@pytest.mark.parametrize("provider", ["aiter", "triton"])
def test_w4a4_gives_its_rule(provider):
    model, options = by_torchao(nn.Linear(256, 256, dtype=BF16)), {"providers": provider}
    report = rocmfx.explain(model, random(300, 256), target="gfx950", options=options)
    (reason,) = (x.reason for x in report.decisions if x.applied and x.pass_name == "linear_4bit")
    assert reason.startswith("both operands are MXFP4, which gfx950") and "M=300" in reason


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


def test_torchaos_default_kernel_preference_runs_without_blackwell():
    emulated = by_torchao(nn.Sequential(nn.Linear(256, 48, dtype=BF16)))
    model, x = copy.deepcopy(emulated), random(5, 256)
    model[0].weight.kernel_preference = KernelPreference.AUTO
    model[0].weight.act_quant_kwargs = dataclasses.replace(
        model[0].weight.act_quant_kwargs, kernel_preference=KernelPreference.AUTO
    )
    with torch.inference_mode():
        got = compiled(model, emulate="gfx950", select="measure")(x)
    assert_rounded_once(got, emulated(x))


@pytest.mark.gpu
def test_measuring_keeps_our_kernel_for_a_torchao_layer():
    model = by_torchao(nn.Sequential(nn.Linear(4096, 4096, dtype=BF16, device="cuda")))
    x = random(8, 4096).cuda()
    options = {"emulate": None, "select": "measure", "mode": "reduce-overhead"}
    assert_rounded_once(compiled(model, with_inductor=True, **options)(x), model(x))
    assert applied("linear_4bit"), refused("linear_4bit")


def test_explain_sees_both_libraries():
    layers = by_torchao(nn.Sequential(nn.Linear(64, 64, dtype=BF16))), by_bitsandbytes(64, 64)[0]
    layers[1](x := random(3, 64))
    report = rocmfx.explain(nn.Sequential(*layers), x, target="mi355x", options={"select": "force"})
    assert applied("linear_4bit", report) == ["aiter.gemm_afp4wfp4", FEW_ROWS]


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
    assert len(applied("linear_4bit")) == 1 and not any(
        d.packed_bytes for d in rocmfx.report().decisions
    )


def test_bitsandbytes_with_other_storage_through_inductor():
    layer, _ = by_bitsandbytes(192, 40, bias=False, quant_storage=BF16)
    x = random(5, 192)
    eager = layer(x)
    assert_rounded_once(compiled(layer, with_inductor=True)(x), eager, roundings=2)
    assert applied("linear_4bit") == [FEW_ROWS]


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
    assert applied("linear_4bit") == ["triton.linear_w4a4" if w4a4 else FEW_ROWS]


def test_blocks_along_n_are_left_alone():
    def layer(x, codes, scales):
        return x @ rocmfx.dequantize_mxfp4(codes, scales, BF16)

    inputs = random(3, 64), *rocmfx.quantize_mxfp4(random(64, 64))
    assert torch.equal(compiled(layer, linear=False)(*inputs), layer(*inputs))
    assert "along N" in refused("linear_4bit")[0]


@pytest.mark.parametrize(
    ("spell", "reason"),
    [
        (lambda x, w: x @ w.transpose(-1, 0).to(BF16), None),
        (lambda x, w: x @ w.to(BF16).permute(1, 0), None),
        (lambda x, w: x @ w.transpose(0, 0).to(BF16), "along N"),
        (lambda x, w: F.linear(x, w.half().to(BF16)), "float16"),
        (lambda x, w: F.linear(x, w[:32].to(BF16)), "sliced"),
    ],
)
def test_views_and_casts_of_a_dequantised_weight(spell, reason):
    def layer(x, codes, scales):
        return spell(x, rocmfx.dequantize_mxfp4(codes, scales, torch.float32))

    inputs = random(3, 64), *rocmfx.quantize_mxfp4(random(64, 64))
    assert_rounded_once(compiled(layer, linear=False)(*inputs), layer(*inputs))
    assert reason in refused("linear_4bit")[0] if reason else applied("linear_4bit")
