"""Quantisers in a graph: found, fused with what produces their input, or left with a reason."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from rocmfx import accuracy, targets
from rocmfx.kernels.quant_8bit import triton_kernel
from rocmfx.problems.linear_8bit import QUANTIZE_ROWS
from tests.quant_8bit import spellings
from tests.quant_8bit.spellings import FN, assert_same_bits, by_block, by_hand, hard_rows
from tests.support import applied, compiled, normal, poisoned, refused

KERNEL = "triton.quant_8bit"
TORCHAOS_FP8 = "torchao.quantization.quantize_.workflows.float8.float8_tensor"


@pytest.fixture
def launched(monkeypatch):
    """The problem of each launch of the quantiser."""
    problems, launch = [], triton_kernel._launch

    def noting(problem, *others):
        problems.append(problem)
        return launch(problem, *others)

    monkeypatch.setattr(triton_kernel, "_launch", noting)
    with torch.no_grad():
        yield problems


def ours(x):
    return QUANTIZE_ROWS(x, FN, 448.0)


def two_scales(x):
    codes, scale = by_hand(x)
    return codes, scale * 2, scale.half().squeeze(-1)


def long_blocks(x):
    return by_hand(x.view(-1, 96))


def run(function, *inputs, **options):
    with poisoned():
        return compiled(function, **options)(*inputs)


@pytest.mark.parametrize(
    ("quantise", "dtype"),
    [
        (ours, torch.bfloat16),
        (by_hand, torch.bfloat16),
        (by_hand, torch.float32),
        (by_block, torch.bfloat16),
        (spellings.in_place, torch.float16),
        (spellings.repeated, torch.bfloat16),
        (spellings.in_16_bits, torch.bfloat16),
        (two_scales, torch.bfloat16),
        (long_blocks, torch.bfloat16),
    ],
)
def test_each_spelling_keeps_its_bits(quantise, dtype, launched):
    x = hard_rows(384, dtype)
    assert_same_bits(run(quantise, x), quantise(x))
    assert applied("linear_8bit") == [KERNEL] and len(launched) == 1


@pytest.mark.parametrize("config", ["fp8_by_row", "fp8_by_block", "int8_by_row"])
def test_torchaos_codes_and_scales_keep_their_bits(config, launched):
    from tests.linear_8bit.torchao_models import quantised

    def block_gemm(x, x_scales, weight, *others, block_size):  # torchao's own needs a GPU
        return (x.float().view(-1, block_size) * x_scales).view(x.shape) @ weight.float().T

    layer = quantised(nn.Sequential(nn.Linear(256, 256, dtype=torch.bfloat16)), config)
    weight, x = layer[0].weight, hard_rows(256)
    with mock.patch(f"{TORCHAOS_FP8}.blockwise_fp8_gemm", block_gemm):
        run(layer, x, fusions=False)
    (problem,) = launched
    codes, scales = triton_kernel._launch(problem, targets.named("gfx942"), [])
    theirs = type(weight).from_hp(x, granularity=weight.act_quant_kwargs.granularity)
    assert_same_bits((codes, scales), (theirs.qdata, theirs.scale.flatten()))


def llama(x, residual, w):
    total = x + residual
    wide = total.float()
    normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)
    return w * normed.to(x.dtype), total


def layer_norm(x, residual, w):
    value = F.layer_norm(x + residual, w.shape, w, w.flip(0))
    return value, value


def modulated(x, other, w):
    return (F.layer_norm(x, w.shape) * (1 + other[:, :1]) + other[:, 1:2],)


def gate(x, up, w):
    return (F.silu(x) * up,)


def assert_near(got, wanted):
    codes, scales, *kept = zip(got, wanted, strict=True)
    assert accuracy.error(*codes) < 0.01 and accuracy.error(*scales) < 2**-8
    assert all(a.dtype == b.dtype and accuracy.error(a, b) < 2**-10 for a, b in kept)


@pytest.mark.parametrize(
    ("produce", "quantise", "fused"),
    [
        (llama, by_hand, {"residual", "eps", "factor", "keep_total"}),
        (llama, by_block, {"residual", "eps", "factor", "keep_total"}),
        (layer_norm, spellings.in_place, {"residual", "eps", "factor", "shift", "keep_value"}),
        (modulated, lambda x: ours(x.view(-1, 384)), {"eps", "factor", "shift"}),
        (gate, by_block, {"factor"}),
    ],
)
def test_what_produces_the_input_is_fused(produce, quantise, fused, launched):
    def model(*inputs):
        value, *kept = produce(*inputs)
        return *quantise(value), *kept

    inputs = normal(2, 3, 384) + 1, normal(2, 3, 384), normal(384)
    assert_near(run(model, *inputs), model(*inputs))
    (problem,) = launched
    fields = "residual", "eps", "factor", "shift", "keep_total", "keep_value"
    assert {name for name in fields if getattr(problem, name) is not None} == fused


def test_only_the_first_of_two_quantisers_computes_their_input(launched):
    def model(x):
        value = F.rms_norm(x, x.shape[-1:])
        return *by_hand(value), *by_block(value)

    x = normal(3, 128)
    got, wanted = run(model, x), model(x)
    assert_near(got[:2], wanted[:2])
    assert_near(got[2:], wanted[2:])
    assert [problem.is_fused for problem in launched] == [True, False]


def test_a_write_between_the_peak_and_the_codes_is_seen(launched):
    def model(x):
        scale = peak(x)
        x[0] *= 2
        return [(x / scale).to(FN)]

    x = normal(3, 64)
    assert_same_bits(run(model, x.clone()), model(x.clone()))
    assert not launched and "writes in place" in refused("linear_8bit")[0]


def test_one_graph_serves_every_size_under_inductor(launched):
    def model(x, residual, w):
        value, total = llama(x, residual, w)
        return *by_block(value), total

    function = compiled(model, dynamic=True, with_inductor=True)
    for shape in ((2, 3, 256), (4, 5, 256)):
        inputs = normal(*shape), normal(*shape), normal(256)
        assert_near(function(*inputs), model(*inputs))
    assert applied("linear_8bit") == [KERNEL] and all(x.is_fused for x in launched)


@pytest.mark.parametrize("quantise", [by_hand, spellings.in_place])
def test_measuring_finds_the_fused_kernel_right(quantise, stopwatch, launched):
    def model(*inputs):
        value, total = llama(*inputs)
        return *quantise(value), total

    run(model, normal(8, 256), normal(8, 256), normal(256), select="measure")
    assert applied("linear_8bit") == [KERNEL] and launched[-1].residual is not None


def test_the_quantize_option_fuses_its_quantiser(launched):
    model = nn.Sequential(nn.RMSNorm(128), nn.Linear(128, 64)).bfloat16()
    x = normal(2, 24, 128)
    assert accuracy.error(run(model, x, quantize="fp8_w8a8"), model(x)) < 2**-4
    (problem,) = launched
    assert problem.eps is not None and problem.format == spellings.FNUZ


def test_projections_share_one_fused_quantiser(launched):
    from tests.linear_8bit.torchao_models import quantised

    layers = nn.ModuleList(nn.Linear(128, n, dtype=torch.bfloat16) for n in (64, 32, 32))
    quantised(layers, "fp8_by_row")

    def model(x, residual, w):
        value, total = llama(x, residual, w)
        return [*(layer(value) for layer in layers), total]

    inputs = normal(2, 9, 128), normal(2, 9, 128), normal(128)  # too many rows to join
    assert all(accuracy.error(*pair) < 2**-7 for pair in zip(run(model, *inputs), model(*inputs)))
    (problem,) = launched
    assert problem.residual is not None and problem.keep_value is None


@pytest.mark.parametrize("config", ["fp8_weights", "int8_weights"])
def test_a_weight_only_model_has_no_quantiser(config, launched):
    from tests.linear_8bit.torchao_models import quantised

    model = nn.Sequential(nn.RMSNorm(128), nn.Linear(128, 64)).bfloat16()
    run(quantised(model, config), normal(3, 128))
    assert not launched


def peak(x, axis=-1):
    return x.abs().amax(axis, keepdim=True)


@pytest.mark.parametrize(
    ("quantise", "reason"),
    [
        (lambda x: (x / peak(x, (0, 1))).to(FN), "the whole tensor's peak"),
        (lambda x: (x / peak(x, 0)).to(FN), "not a stretch of one row"),
        (lambda x: (x / peak(x).view(1, -1)).to(FN), "do not line up"),
        (lambda x: (x / peak(x.T)).to(FN), "another tensor"),
        (lambda x: (x / x.amax(-1, keepdim=True)).to(FN), "the largest magnitude"),
        (lambda x: (x / peak(x).log2().ceil().exp2()).to(FN), "scales go through exp2"),
        (lambda x: (x / peak(x) * 127).to(torch.int8), "cuts fractions off"),
        (lambda x: ((x / peak(x) * 60).round() * 2).to(torch.int8), "codes go through round"),
    ],
)
def test_a_near_miss_is_left_alone(quantise, reason, launched):
    x = normal(32, 32)
    assert_same_bits([run(quantise, x)], [quantise(x)])
    assert not launched and reason in refused("linear_8bit")[0]


def test_a_row_too_long_for_registers_is_left_alone(launched):
    run(by_hand, normal(1, 16384 + 32))
    assert not launched and "fit in registers" in refused("linear_8bit")[0]


def test_a_fixed_scale_is_no_place_for_it(launched):
    run(lambda x, scale: (x / scale).to(FN), normal(4, 32), normal(4, 1))
    assert not launched and not refused("linear_8bit")


@pytest.mark.parametrize(
    ("model", "k", "reason"),
    [
        (lambda x: by_hand(F.rms_norm(x, x.shape[-1:])), 2048, None),
        (lambda x: by_block(F.rms_norm(x, x.shape[-1:])), 256, None),
        (lambda x: by_hand(F.rms_norm(x, x.shape[-1:])), 256, "Inductor"),
        (lambda x: by_hand(F.rms_norm(x.sin(), x.shape[-1:])), 2048, "Inductor"),
        (by_hand, 2048, "one kernel of this quantiser too"),
    ],
)
def test_the_fixed_rules_take_only_what_inductor_does_in_several_passes(model, k, reason, launched):
    run(model, normal(2, k), select="heuristic")
    assert reason in refused("linear_8bit")[0] if reason else launched[0].is_fused
