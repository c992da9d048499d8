"""Whole models: torchao's configurations, and the `quantize` option."""

import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rocmfx
from rocmfx import accuracy
from rocmfx.kernels import codes
from rocmfx.kernels.linear_8bit.examples import random_codes
from rocmfx.problems.linear_8bit import Weight8bit
from tests.support import applied, compiled, normal, refused

OURS = "triton.linear_8bit"


class Block(nn.Module):
    """Attention, a gated MLP and a head."""

    def __init__(self, size=128):
        super().__init__()
        names = "q", "k", "v", "gate", "up", "down"
        self.body = nn.ModuleDict({x: nn.Linear(size, size, bias=x < "u") for x in names})
        self.head = nn.Linear(size, 32)
        self.bfloat16()

    def forward(self, x):
        q, k, v, gate, up, down = self.body.values()
        heads = (layer(x).unflatten(-1, (2, -1)).transpose(1, 2) for layer in (q, k, v))
        x = x + F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        return self.head(x + down(F.silu(gate(x)) * up(x)))


def quantised_block(config, size=128):
    from tests.linear_8bit.torchao_models import quantised

    model = Block(size)
    quantised(model.body, config)
    return model


@pytest.fixture
def torchao_as_on_a_gpu(monkeypatch):
    """It then spells INT8 and block-scaled products as it does there."""
    pytest.importorskip("torchao")
    from torchao.kernel import blockwise_quantization, intmm

    monkeypatch.setattr(intmm, "_is_device", lambda *given: False)
    if torch.cuda.is_available() or hasattr(torch.ops.ao, "blockwise_fp8_gemm"):
        return

    def product(a, a_s, b, b_s, block_size=128):
        x = Weight8bit(a, a_s.view(len(a), -1), (1, block_size))
        pair = x, Weight8bit(b, b_s, (block_size, block_size))
        return F.linear(*(codes.dequantize(each, torch.float32) for each in pair)).bfloat16()

    with monkeypatch.context() as patches:
        patches.setattr("torch.utils._triton.has_triton", lambda: True)
        patches.setattr(blockwise_quantization, "_triton_impls", None)
        built = blockwise_quantization._get_triton_impls()
    built.gemm.register_kernel("cpu", product)
    blockwise_quantization._triton_impls = built


@pytest.mark.parametrize(
    "config",
    ["fp8_weights", "fp8_by_tensor", "fp8_by_row", "fp8_by_block", "int8_weights", "int8_by_row"],
)
def test_torchao_beside_a_bf16_layer_and_attention(config, torchao_as_on_a_gpu, taken):
    model, x = quantised_block(config, 256), normal(2, 5, 256)
    assert accuracy.error(compiled(model, emulate="gfx950")(x), model(x)) < 0.02
    assert [(len(x.weights), x.gated) for x in taken] == [(3, False), (2, True), (1, False)]
    quantised = [isinstance(x.x, Weight8bit) or x.quantizer is not None for x in taken]
    assert quantised == ["weights" not in config] * 3
    assert len(applied("attention")) == len(applied("linear")) == 1
    assert not any(x.packed_bytes for x in rocmfx.report().decisions if "body" in x.module)
    assert all(x.is_counted for x in rocmfx.report().decisions)


def test_torchaos_blocks_take_any_rows_in_one_graph(torchao_as_on_a_gpu, taken):
    layer = quantised_block("fp8_by_block", 256).body.down
    run = compiled(lambda x: layer(x), dynamic=True)
    for x in (normal(3, 256), normal(5, 256)):
        assert accuracy.error(run(x), layer(x)) < 0.02
    assert len(taken) == 1


@pytest.mark.parametrize(
    ("config", "with_inductor"), [("fp8_by_row", True), ("int8_by_row", False)]
)
def test_changing_rows_and_new_weights(config, with_inductor, taken):
    model = quantised_block(config)
    run = compiled(model, with_inductor=with_inductor, dynamic=True)
    for length in (3, 7):
        x = normal(2, length, 128)
        assert accuracy.error(run(x), model(x)) < 0.02
        other = quantised_block(config)
        model.body.q.weight = other.body.q.weight
        model.body.down.weight.copy_(other.body.down.weight)
    assert len(taken) == 3


def test_a_layer_that_is_not_understood_costs_only_itself(taken):
    from tests.linear_8bit.torchao_models import ao, quantised

    model, x = Block(), normal(1, 4, 128)
    asymmetric = ao.Int8DynamicActivationInt8WeightConfig(
        act_mapping_type=ao.MappingType.ASYMMETRIC
    )
    quantised(nn.Sequential(model.body.down), asymmetric)
    quantised(nn.Sequential(model.body.gate), "int8_weights")
    assert accuracy.error(compiled(model)(x), model(x)) < 0.02
    assert applied("merge_linears") and applied("attention") and taken


@pytest.mark.parametrize("option", ["merge_linears", "exclude", "linear_8bit"])
def test_options_that_hold_it_back(option, taken):
    model, x = quantised_block("int8_weights"), normal(1, 4, 128)
    options = {option: ["body.k", "body.up"] if option == "exclude" else False}
    assert accuracy.error(compiled(model, attention=False, **options)(x), model(x)) < 0.02
    assert len(taken) == {"merge_linears": 6, "exclude": 3, "linear_8bit": 0}[option]
    assert not any(x.gated for x in taken)


def rounded(model, scheme):
    """A copy in float64 that rounds as `scheme` does."""

    def round_trip(x):
        return codes.dequantize(codes.quantized(x.bfloat16()), torch.float64)

    model = copy.deepcopy(model).double()
    for layer in model.body.values():
        layer.weight.copy_(round_trip(layer.weight))
        if scheme == "fp8_w8a8":
            layer.register_forward_pre_hook(lambda layer, given: round_trip(*given))
    return model


@pytest.mark.parametrize("scheme", ["fp8_w8a16", "fp8_w8a8"])
@pytest.mark.parametrize("target", ["gfx942", "gfx1100", None])
def test_the_quantize_option(scheme, target):
    model, x = Block(), normal(2, 3, 128)
    before = copy.deepcopy(model.state_dict())
    run = compiled(model, quantize=scheme, exclude=["head"], emulate=target, select="heuristic")
    got = run(x)
    error = accuracy.error(got, rounded(model, scheme)(x.double()))
    assert error < 0.01 and error < accuracy.error(got, model(x).double())
    kernel = OURS if target else "aten.linear_8bit"
    assert applied("linear_8bit").count(kernel) == 6
    assert sum(x.packed_bytes for x in rocmfx.report().decisions) == 6 * 128 * (128 + 4)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    model.body.down.weight.mul_(-2)
    assert accuracy.error(run(x), rounded(model, scheme)(x.double())) < 0.01


def test_quantize_names_what_it_cannot_take():
    layer, x = nn.Linear(32, 16), torch.randn(2, 32)
    assert torch.equal(compiled(layer, quantize="fp8_w8a8")(x), layer(x))
    assert "cast the model" in refused("linear_8bit")[0]


@pytest.mark.parametrize("block", [(128, 128), None])
def test_the_manuals_way_in_for_transformers_fp8_layer(block, taken):
    fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
    weight = random_codes(torch.device("cpu"), (200, 288), torch.float8_e4m3fn, block or (0, 0))
    model, x = nn.Sequential(fp8.FP8Linear(288, 200, block)), normal(3, 288)
    model[0].weight.copy_(weight.codes)
    model[0].weight_scale_inv.copy_(weight.scales.view_as(model[0].weight_scale_inv))
    page = (Path(__file__).parents[2] / "docs" / "8bit.md").read_text()
    exec(page.split("```python")[1].split("```")[0], {"model": model})
    truth = F.linear(x.double(), codes.dequantize(weight, torch.float64))
    assert accuracy.error(compiled(model)(x), truth) < 2**-8
    assert taken[0].weights[0].block == weight.block


def test_explain_takes_torchao_weights_on_meta():
    model = quantised_block("fp8_by_row").to("meta")

    def with_an_empty_cache(x):
        return model(torch.cat([torch.tensor([], dtype=x.dtype, device=x.device), x], 1))

    x = normal(1, 4, 128, device="meta")
    report = rocmfx.explain(with_an_empty_cache, x, options={"select": "force"})
    assert len(applied("linear_8bit", report)) >= 6
