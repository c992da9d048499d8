"""Frozen Linear layers in 16, 8 and 4 bits, under LoRA and QLoRA."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import rocmfx
from rocmfx import accuracy, targets
from rocmfx.kernels import codes
from rocmfx.kernels.linear import frozen
from rocmfx.kernels.linear.examples import random_linear
from rocmfx.kernels.linear_4bit.examples import code_book_weight, mxfp4_weight
from rocmfx.kernels.linear_4bit.reference import decoded
from rocmfx.kernels.linear_8bit.examples import BLOCKS, E4M3, INT8, ROWS, random_linear_8bit
from rocmfx.kernels.registry import operation_of
from rocmfx.problems.linear import Linear
from rocmfx.problems.linear_4bit import Linear4bit
from rocmfx.problems.linear_gradients import BEING_TRAINED, ROUNDS_ITS_INPUT
from rocmfx.runtime import packs
from tests.support import (
    applied,
    assert_as_accurate,
    check_gradients,
    compiled,
    in_float64,
    normal,
    refused,
    solve,
    trained,
    with_gradients,
)
from tests.training.blocks import BACKWARD, leaf

BF16 = torch.bfloat16
UNPACKED = {"max_packed_bytes": 0}
PASSES = {"mxfp4_w4a16": "linear_4bit", "fp8_w8a16": "linear_8bit"}


def linear(k, n, bias=False):
    return nn.Linear(k, n, bias, dtype=BF16).requires_grad_(False)


class Adapted(nn.Module):
    def __init__(self, base, k, n, rank=8):
        super().__init__()
        self.base = base
        self.down, self.up = (linear(*x).requires_grad_() for x in ((k, rank), (rank, n)))

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Siblings(nn.ModuleList):
    def forward(self, x):
        return [layer(x) for layer in self]


class Gated(nn.ModuleList):
    def forward(self, x):
        return F.silu(self[0](x)) * self[1](x)


class Coded(nn.Module):
    """A layer that decodes its weight in plain PyTorch."""

    def __init__(self, k, n, kind):
        super().__init__()
        weight, self.kind = normal(n, k) * k**-0.5, kind
        parts = (
            codes.quantized(weight).tensors() if kind == "fp8" else rocmfx.quantize_mxfp4(weight)
        )
        self.codes, self.scales = nn.Buffer(parts[0].view(torch.uint8)), nn.Buffer(parts[1])

    def forward(self, x):
        if self.kind == "fp8":
            return F.linear(x, (self.codes.view(E4M3).float() * self.scales).to(x.dtype))
        return F.linear(x, rocmfx.dequantize_mxfp4(self.codes, self.scales, x.dtype))


def rounded(model, scheme):
    """A copy whose frozen weights are those that `quantize` makes."""
    model = copy.deepcopy(model)
    for weight in (x for x in model.parameters() if x.dim() == 2 and not x.requires_grad):
        if scheme == "fp8_w8a16":
            weight.copy_(codes.dequantize(codes.quantized(weight), BF16))
        else:
            weight.copy_(rocmfx.dequantize_mxfp4(*rocmfx.quantize_mxfp4(weight), BF16))
    return model


def outcome(run, model, x):
    results, gradients = with_gradients(run, [x], list(model.parameters()))
    return [*results, *gradients]


def assert_like(run, model, original, x, within=0.012):
    """For models that have no float64 form. `run` has the parameters of `model`."""
    pairs = zip(outcome(run, model, x), outcome(original, original, x), strict=True)
    for got, eager in pairs:
        assert got.dtype == eager.dtype and accuracy.error(got, eager) <= within


def saved_by(run, x):
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x)
    with torch.enable_grad(), hooks:
        run(x)
    return saved


def random_forward(rng, kind):
    """A problem, and its weights in a dtype."""
    cpu, dtype = torch.device("cpu"), rng.choice([BF16, torch.float16])
    m, k, bias = rng.randint(1, 40), 64 * rng.randint(1, 4), rng.random() < 0.6
    widths = [rng.randint(1, 150) for _ in range(rng.randint(1, 4))]
    if kind == 16:
        problem = random_linear(cpu, m, widths, k, bias, dtype, scale=rng.choice([1.0, 0.25]))
        return problem, lambda dtype: tuple(x.to(dtype) for x in problem.weights)
    if kind == 8:
        form = rng.choice([E4M3, INT8]), rng.choice([ROWS, BLOCKS])
        problem = random_linear_8bit(cpu, m, widths, k, *form, bias=bias, dtype=dtype)
        return problem, lambda dtype: tuple(codes.dequantize(x, dtype) for x in problem.weights)
    make = mxfp4_weight if kind == "mxfp4" else code_book_weight
    weight = make(widths[0], k, cpu, rng.random() < 0.5)
    bias = normal(widths[0], dtype=dtype) if bias else None
    problem = Linear4bit(normal(m, k, dtype=dtype), (weight,), (bias,))
    return problem, lambda dtype: (decoded(weight, torch.float64).to(dtype),)


@pytest.mark.parametrize("kind", [16, 8, "mxfp4", "code_book"])
@pytest.mark.parametrize("seed", range(6))
def test_random_gradients_are_as_accurate_as_eagers(kind, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    forward, weights = random_forward(rng, kind)
    backward, dtype = operation_of(forward).backward, forward.x.dtype
    problem = frozen.example(backward.problem, forward, trains_biases=True)
    if seed % 3 == 0:  # as from `.sum().backward()`
        flat = tuple(x[:1, :1].expand_as(x) for x in problem.upstream)
        problem = backward.problem(forward, problem.wanted, flat)

    def by_autograd(widen, dtype):
        plain = Linear(
            forward.x, weights(dtype), forward.biases, scale=vars(forward).get("scale", 1)
        )
        dense = frozen.example(operation_of(plain).backward.problem, plain, trains_biases=True)
        dense = type(dense)(plain, dense.wanted, problem.upstream)
        return operation_of(dense).reference(dense.map(widen))

    got = solve(backward.kernels[0], problem, rng.choice(["gfx942", "gfx1100", "sm_90"]))
    expected = by_autograd(lambda x: x, dtype), by_autograd(in_float64, torch.float64)
    for triple in zip(got, *expected, strict=True):
        assert_as_accurate(*triple)


def test_a_frozen_layer_is_taken_and_its_adapter_is_not():
    model = Adapted(linear(64, 48, bias=True), 64, 48)
    model.base.bias.requires_grad_()
    assert len(check_gradients(model, leaf(2, 5, 64))) == 4
    assert applied("linear") == ["triton.linear_in_place"] and rocmfx.report().packed_bytes == 0
    assert trained("linear") == ["aten.linear_backward"]
    assert refused("linear") == [BEING_TRAINED] * 2


def test_a_bias_alone_may_train():
    model = linear(64, 48, bias=True)
    model.bias.requires_grad_()
    assert len(check_gradients(model, normal(5, 64))) == 1
    assert trained("linear") == ["aten.linear_backward"]


def test_siblings_are_merged_without_their_adapters():
    model = Siblings(Adapted(linear(64, n), 64, n, rank=16) for n in (64, 32, 32))
    check_gradients(model, leaf(7, 64), **UNPACKED)
    assert trained("merge_linears") == ["aten.linear_backward"] * 3


@pytest.mark.parametrize("name", ["linear", "linear_8bit"])
def test_a_gate_is_left_outside_the_product(name):
    make = linear if name == "linear" else lambda k, n: Coded(k, n, "fp8")
    check_gradients(Gated([make(64, 32), make(64, 32)]), leaf(7, 64), **UNPACKED)
    assert len(trained(name)) == 2 and all(trained(name))


def test_a_stacked_copy_serves_both_directions_and_is_made_once(monkeypatch):
    model, repacks = Gated([linear(64, 32), linear(64, 32)]), []
    run, x = compiled(model, with_inductor=True, providers=["aten"]), leaf(7, 64)
    check_gradients(model, x, run=run)
    assert trained("merge_linears") == ["aten.autograd"] * 2
    outcome(run, model, x)
    monkeypatch.setattr(packs, "_repack", lambda *given: repacks.append(1))
    for _ in range(3):
        outcome(run, model, x)
    assert not repacks


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("kind", ["bf16", "fp8", "mxfp4"])
def test_many_rows_are_neither_timed_nor_taken(kind, dynamic, stopwatch):
    model = linear(1024, 1024) if kind == "bf16" else Coded(1024, 1024, kind)
    x = leaf(600, 1024)
    if dynamic:
        torch._dynamo.mark_dynamic(x, 0)
    for select in ("heuristic", "measure"):
        with torch.enable_grad():
            compiled(model, select=select, dynamic=None)(x)
        assert not any(each.applied for each in rocmfx.report().decisions)
    assert "M=600 rows" in refused("linear")[0] and stopwatch.count == 0


@pytest.mark.parametrize(
    ("kind", "rows", "kernel"),
    [
        ("fp8", 5, "triton.linear_8bit"),
        ("mxfp4", 40, "triton.linear_4bit"),
        ("mxfp4", 1030, "triton.linear_4bit_expanded"),
    ],
)
def test_a_weight_that_the_graph_decodes(kind, rows, kernel):
    check_gradients(Adapted(Coded(64, 48, kind), 64, 48), leaf(rows, 64))
    name = "linear_8bit" if kind == "fp8" else "linear_4bit"
    assert applied(name) == [kernel] and trained(name) == [f"triton.{name}_backward"]


def test_trained_scales_are_left_to_autograd():
    model = Coded(64, 48, "fp8")
    model.scales = nn.Parameter(model.scales)
    assert len(check_gradients(model, leaf(5, 64))) == 2
    assert BEING_TRAINED in refused("linear_8bit")[0]


@pytest.mark.parametrize("scheme", PASSES)
@pytest.mark.parametrize("provider", ["triton", "aten"])
def test_quantize_trains_through_the_quantised_weight_and_saves_no_other(scheme, provider):
    model, x, name = linear(128, 96), leaf(5, 128), PASSES[scheme]
    run = compiled(model, with_inductor=True, quantize=scheme, providers=[provider])
    assert_like(run, model, rounded(model, scheme), x, within=0.005)
    assert trained(name) == [f"{provider}.{name}_backward"]
    assert sum(each.nbytes for each in saved_by(run, x)) == rocmfx.report().packed_bytes


@pytest.mark.parametrize("scheme", PASSES)
def test_quantize_spares_trained_weights_and_follows_frozen_ones(scheme):
    model, x = Adapted(linear(64, 64, bias=True), 64, 64, rank=32), leaf(5, 64)
    run = compiled(model, quantize=scheme)
    for _ in range(2):
        assert_like(run, model, rounded(model, scheme), x)
        model.base.weight.normal_()
    assert refused(PASSES[scheme]) == [BEING_TRAINED] * 2


@pytest.mark.parametrize(
    ("scheme", "name"), [("mxfp4_w4a4", "linear_4bit"), ("fp8_w8a8", "linear_8bit")]
)
def test_quantize_does_not_round_an_input_that_needs_gradients(scheme, name):
    check_gradients(linear(64, 64), leaf(5, 64), quantize=scheme)
    assert not applied(name) and ROUNDS_ITS_INPUT in refused(name)[0]


@pytest.mark.parametrize("scheme", PASSES)
def test_changing_lengths_share_one_graph(scheme):
    model = linear(64, 32)
    run, original = compiled(model, quantize=scheme, dynamic=None), rounded(model, scheme)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (300, 9, 130):
            torch._dynamo.mark_dynamic(x := leaf(rows, 64), 0)
            assert_like(run, model, original, x)
    assert trained(PASSES[scheme]) == [f"triton.{PASSES[scheme]}_backward"]


def in_fp8(x):
    scales = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / 448
    return ((x / scales).clamp(-448, 448).to(E4M3).float() * scales).to(x.dtype)


def in_int8(x):
    scales = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / 127
    return ((x / scales).round().clamp(-127, 127).to(torch.int8) * scales).to(x.dtype)


def in_mxfp4(x):
    return rocmfx.dequantize_mxfp4(*rocmfx.quantize_mxfp4(x), x.dtype)


WAYS = {
    "plain": lambda rounding, x: rounding(x),
    "straight_through": lambda rounding, x: x + (rounding(x) - x).detach(),
    "detached_first": lambda rounding, x: rounding(x.detach()) + (x - x.detach()),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("rounding", [in_fp8, in_int8, in_mxfp4])
def test_fake_quantisation_keeps_its_gradients(rounding, way):
    class Faked(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.RMSNorm(64, dtype=BF16)
            self.layer = Coded(64, 32, "mxfp4" if rounding is in_mxfp4 else "fp8")

        def forward(self, x):
            normed = self.norm(x)
            return self.layer(WAYS[way](rounding, normed)), normed * 0.1

    model = Faked()
    assert_like(compiled(model), model, model, leaf(5, 64))


def by_torchao(config):
    from tests.linear_8bit.torchao_models import quantised

    base = quantised(nn.Sequential(linear(128, 64, bias=True)), config)
    return Adapted(base, 128, 64)


@pytest.mark.parametrize("config", ["fp8_weights", "int8_weights"])
def test_torchaos_weight_only_layers(config):
    model = by_torchao(config)
    assert_like(
        compiled(model, with_inductor=config == "int8_weights"), model, model, leaf(2, 3, 128)
    )
    assert trained("linear_8bit") == ["triton.linear_8bit_backward"]


@pytest.mark.parametrize("config", ["int8_by_row", "fp8_weights"])
def test_other_calls_on_torchaos_weights_stay_as_they_are(config):
    model = by_torchao(config)
    model.base[0].bias.requires_grad_(config == "fp8_weights")
    assert_like(compiled(model), model, model, leaf(20, 128), within=0)
    assert not applied("linear_8bit") and not applied("quant_8bit")
    assert "not a plain dense tensor" in "".join(refused("linear"))


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_torchaos_float8_training_keeps_its_gradients(recipe):
    float8 = pytest.importorskip("torchao.float8")
    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    object.__setattr__(config, "emulate", True)
    model = nn.Sequential(linear(32, 48).requires_grad_())
    float8.convert_to_float8_training(model, config=config)
    assert_like(compiled(model), model, model, leaf(16, 32), within=0)


def by_bitsandbytes(k, n, bias=False, **settings):
    bnb = pytest.importorskip("bitsandbytes")
    layer = bnb.nn.Linear4bit(k, n, bias, BF16, **{"quant_type": "nf4"} | settings)
    return layer.to(BF16).to("cpu")


@pytest.mark.parametrize(
    "settings",
    [{"bias": True}, {"compress_statistics": False, "quant_type": "fp4"}, {"quant_storage": BF16}],
)
def test_bitsandbytes_layers(settings):
    model = Adapted(by_bitsandbytes(128, 48, **settings), 128, 48)
    assert_like(compiled(model), model, model, leaf(2, 3, 128))
    assert trained("linear_4bit") == ["triton.linear_4bit_backward"]


def test_equal_bitsandbytes_layers_are_measured_once(stopwatch):
    counts = []
    for depth in (1, 3):
        model = nn.Sequential(*(by_bitsandbytes(64, 64) for _ in range(depth)))
        assert_like(compiled(model, select="measure"), model, model, leaf(130, 64))
        counts.append(stopwatch.count)
    assert counts[0] == counts[1] and len(trained("linear_4bit")) == 4


@pytest.mark.parametrize("change", [None, "doubled", "transposed", "other_scales", "forward"])
def test_a_function_is_taken_by_its_ops_alone(change):
    weight = by_bitsandbytes(64, 64, compress_statistics=False).weight
    raw, absmax, ops = weight.data, weight.quant_state.absmax, torch.ops.bitsandbytes
    scales = absmax * 2 if change == "other_scales" else absmax

    class Own(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            y = ops.gemm_4bit.default(x, raw, (64, 64), absmax, 64, "nf4")
            return y.relu() if change == "forward" else y

        @staticmethod
        def backward(context, gradient):
            matrix = ops.dequantize_4bit.default(raw, scales, 64, "nf4", (64, 64), BF16)
            gradient = gradient @ (matrix.T if change == "transposed" else matrix)
            return gradient * 2 if change == "doubled" else gradient

    class Model(nn.Module):
        def forward(self, x):
            return Own.apply(x)

    model = Model()
    assert_like(compiled(model), model, model, leaf(5, 64))
    assert len(applied("linear_4bit")) == (change is None)
    assert change is None or "its autograd.Function" in refused("linear_4bit")[0]


def test_bitsandbytes_layers_under_checkpoints_autocast_and_changing_lengths():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cpu", BF16):
                return checkpoint(super().forward, x, use_reentrant=False)

    model = Checkpointed(*(Adapted(by_bitsandbytes(64, 64), 64, 64) for _ in range(2)))
    run = compiled(model, with_inductor=True, dynamic=None)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (140, 9):
            torch._dynamo.mark_dynamic(x := leaf(1, rows, 64, dtype=torch.float32), 1)
            assert_like(run, model, model, x)
    assert applied("linear_4bit") == ["triton.linear_4bit_expanded"] * 2


def test_qlora_through_peft_and_transformers():
    peft, transformers = map(pytest.importorskip, ("peft", "transformers"))
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, use_cache=False, **sizes)
    model = transformers.LlamaModel(config).to(BF16)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear):
            model.set_submodule(name, by_bitsandbytes(layer.in_features, layer.out_features))
    model.is_loaded_in_4bit = True
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model, lora).train()

    class Hidden(nn.Sequential):
        def forward(self, x):
            return self[0](inputs_embeds=x).last_hidden_state

    model = Hidden(model)
    assert_like(compiled(model), model, model, leaf(1, 9, 64), within=0.03)
    assert trained("linear_4bit") == ["triton.linear_4bit_backward"] * 7
    assert trained("attention") == [BACKWARD] and set(refused("linear")) == {BEING_TRAINED}


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["bf16", "mxfp4", "fp8", "nf4", *PASSES])
def test_default_options_and_changing_lengths_on_a_gpu(kind):
    base = Coded(1024, 2048, kind) if kind in ("mxfp4", "fp8") else linear(1024, 2048)
    base = by_bitsandbytes(1024, 2048) if kind == "nf4" else base
    model, options = Adapted(base, 1024, 2048).cuda(), {"strict": True}
    original = rounded(model, kind) if kind in PASSES else model
    options |= {"quantize": kind} if kind in PASSES else {}
    run = torch.compile(model, backend="rocmfx", options=options)
    for rows in (16, 700, 33, 2000):
        assert_like(run, model, original, leaf(rows, 1024, device="cuda"))
    assert kind not in PASSES or len(trained(PASSES[kind])) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [16, 8, "mxfp4", "code_book"])
def test_random_gradients_on_a_gpu(kind):
    for seed in range(3):
        forward = random_forward(random.Random(seed), kind)[0].map(torch.Tensor.cuda)
        backward = operation_of(forward).backward
        problem = frozen.example(backward.problem, forward, trains_biases=True)
        got = solve(backward.kernels[0], problem, targets.of_device(forward.x.device))
        assert not any(x.miss(y) for x, y in zip(backward.expected(problem), got, strict=True))
