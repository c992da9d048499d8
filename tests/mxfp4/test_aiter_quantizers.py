"""aiter's quantisers, through the stand-in: used only where they give what the graph asked for."""

import math

import pytest
import torch
import torch.nn.functional as F

import rocmfx
from rocmfx.kernels.linear_4bit import aiter_kernel
from tests.mxfp4.support import same_bytes, vector
from tests.support import applied, compiled


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_plain_one_gives_aiters_own_vectors(aiter, shuffle):
    given = vector("quant/3")
    x = given["x"].view(4, 33, 64)
    got = compiled(lambda x: rocmfx.quantize_mxfp4(x, shuffle=shuffle), emulate="gfx950")(x)
    assert same_bytes(got, rocmfx.quantize_mxfp4(x, shuffle=shuffle))
    assert torch.equal(got[0].flatten(0, 1), given["codes"])
    assert aiter.calls == ["dynamic_mxfp4_quant"]


def test_nan_and_infinity_decode_as_ours_do(aiter):
    def round_trip(x):
        return rocmfx.dequantize_mxfp4(*rocmfx.quantize_mxfp4(x), x.dtype)

    x = torch.randn(3, 64)
    x[0, 3], x[1, 40] = math.nan, -math.inf
    got = compiled(round_trip, emulate="gfx1250")(x)
    torch.testing.assert_close(got, round_trip(x), rtol=0, atol=0, equal_nan=True)
    assert aiter.calls == ["dynamic_mxfp4_quant"]


@pytest.mark.parametrize("wanted", [(0, 1), (0, 1, 2), (0, 1, 3), (0, 1, 2, 3)])
def test_the_fused_one_serves_a_graph_that_stays_in_fp32(aiter, wanted):
    def layer(x, residual, w):
        total = x.float() + residual.float()
        normed = F.rms_norm(total, w.shape, w.float(), 1e-6)
        kept = [y.to(x.dtype) for index, y in ((2, total), (3, normed)) if index in wanted]
        return *rocmfx.quantize_mxfp4(normed), *kept

    inputs = [torch.randn(shape).half() for shape in ((2, 3, 96), (2, 3, 96), (96,))]
    assert same_bytes(compiled(layer, emulate="gfx1250")(*inputs), layer(*inputs))
    assert aiter.calls == ["fused_rms_mxfp4_quant"]


@pytest.mark.parametrize(
    ("function", "options", "reason"),
    [
        (lambda x, w: rocmfx.quantize_mxfp4(x, "floor"), {}, "mode even, not floor"),
        (lambda x, w: rocmfx.quantize_mxfp4(F.rms_norm(x, w.shape, w)), {}, "rounds to bf16"),
        (lambda x, w: rocmfx.quantize_mxfp4(x), {"emulate": "gfx942"}, "not gfx942"),
        (lambda x, w: rocmfx.quantize_mxfp4(x), {"select": "heuristic"}, "overlooks NaN"),
    ],
)
def test_otherwise_ours_runs_and_the_report_says_why(aiter, function, options, reason):
    inputs = torch.randn(5, 64).bfloat16(), torch.randn(64).bfloat16()
    got = compiled(function, **{"emulate": "gfx950"} | options)(*inputs)
    assert same_bytes(got, function(*inputs))
    assert applied("mxfp4_quant") == ["triton.mxfp4_quant"] and not aiter.calls
    assert reason in rocmfx.report().decisions[0].reason


def test_each_quantizer_and_the_gemm_pass_probes_of_their_own_variants(aiter_with, forked_probes):
    def quantized(x, residual, w):
        normed = F.rms_norm(x.float() + residual.float(), w.shape, w.float(), 1e-6)
        return *rocmfx.quantize_mxfp4(normed), normed.half()

    log, inputs = aiter_with(), [torch.randn(shape).half() for shape in ((6, 96), (6, 96), (96,))]
    assert same_bytes(compiled(quantized, emulate="gfx950")(*inputs), quantized(*inputs))
    layer = torch.nn.Linear(128, 64).half()
    compiled(layer, emulate="gfx950", quantize="mxfp4_w4a4")(torch.randn(3, 128).half())
    assert applied("linear_4bit") == ["aiter.gemm_afp4wfp4"]
    assert applied("mxfp4_quant") == ["aiter.fused_rms_mxfp4_quant", "aiter.dynamic_mxfp4_quant"]
    assert len(log.here()) == 4 and log.unprobed() == []


def test_the_fp4_gemm_takes_its_rows_in_parts_that_its_offsets_reach(aiter, monkeypatch):
    layer, x = torch.nn.Linear(128, 64).half(), torch.randn(7, 128).half()
    run = compiled(layer, emulate="gfx950", quantize="mxfp4_w4a4")
    whole = run(x)
    monkeypatch.setattr(aiter_kernel, "_MOST_CODE_BYTES", 3 * 64)
    assert torch.equal(run(x), whole) and aiter.calls.count("gemm_afp4wfp4") == 1 + 3


def test_the_fused_one_is_refused_where_its_offsets_would_wrap():
    def quantized(x, w):
        return rocmfx.quantize_mxfp4(F.rms_norm(x.float(), w.shape, w.float()))

    inputs = [
        torch.empty(shape, dtype=torch.half, device="meta") for shape in ((2**20, 4096), 4096)
    ]
    report = rocmfx.explain(quantized, *inputs, target="gfx950", options={"select": "force"})
    assert applied("mxfp4_quant", report) == ["triton.mxfp4_quant"] and "4 GiB" in str(report)
