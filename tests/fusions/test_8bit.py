"""An 8-bit decoding layer is four products: norms, residuals and quantisers join them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rocmfx
from rocmfx import accuracy
from rocmfx.backend import Backend
from rocmfx.checks.timing import Timing
from rocmfx.kernels import codes
from rocmfx.kernels.linear_8bit.examples import E4M3, ROWS, random_codes
from rocmfx.kernels.linear_8bit.triton_kernel import TritonLinear8bit
from rocmfx.kernels.linear_8bit.two_launches import QuantThenLinear8bit
from rocmfx.selection import time_site
from tests.linear_8bit.test_models import torchao_as_on_a_gpu  # noqa: F401
from tests.quant_8bit import spellings
from tests.support import applied, compiled, normal, refused

OURS, QUANTISER = "triton.linear_8bit", "triton.quant_8bit"
SIZE = 64
WEIGHT_ONLY = ["fp8_weights", "int8_weights", "fp8_w8a16"]
DYNAMIC = ["fp8_by_row", "int8_by_row", "fp8_by_block", "fp8_w8a8"]


class Norm(nn.Module):
    """As transformers writes Llama's."""

    def __init__(self, size):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(size) + 0.5)

    def forward(self, x):
        y = x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)
        return self.weight * y.to(x.dtype)


@torch.library.custom_op("rocmfx_tests::mixed", mutates_args=())
def mixed(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """Stands for attention."""
    return q * k + v


mixed.register_fake(lambda q, k, v: torch.empty_like(q))


class Layer(nn.Module):
    def __init__(self, size=SIZE):
        super().__init__()
        self.first, self.second = Norm(size), Norm(size)
        names = "q", "k", "v", "o", "gate", "up", "down"
        self.body = nn.ModuleDict({x: nn.Linear(size, size, bias=False) for x in names})
        self.bfloat16()

    def forward(self, x):
        q, k, v, o, gate, up, down = self.body.values()
        y = self.first(x)
        x = x + o(mixed(q(y), k(y), v(y)))
        y = self.second(x)
        return x + down(F.silu(gate(y)) * up(y))


def in_8_bits(model, config):
    """The options that go with `config`, which is torchao's or a value of `quantize`."""
    if "w8a" in config:
        return {"quantize": config}
    from tests.linear_8bit.torchao_models import quantised

    quantised(model, config)
    return {}


def run(model, x, **options):
    """The result, and the ops of the rewritten graph that are not views."""
    graphs = []
    backend = Backend(lambda graph, inputs, settings: graphs.append(graph) or graph.forward)
    options = {"emulate": "sm_90", "select": "force", "strict": True} | options
    result = torch.compile(model, backend=backend, dynamic=False, options=options)(x)
    ops = (x.target for x in graphs[0].graph.nodes if hasattr(x.target, "is_view"))
    return result, [op.name().partition("::")[2] for op in ops if not op.is_view]


def expected(model, x, config):
    if "w8a" not in config:
        return model(x)

    def round_trip(x):
        return codes.dequantize(codes.quantized(x), torch.float32)

    model = copy.deepcopy(model)
    for layer in model.body.values():
        weight, rounding = (
            round_trip(layer.weight),
            round_trip if "a8" in config else torch.Tensor.float,
        )
        layer.forward = lambda x, w=weight, f=rounding: F.linear(f(x), w).to(x.dtype)
    return model(x)


@pytest.mark.usefixtures("torchao_as_on_a_gpu")
@pytest.mark.parametrize(
    ("config", "rows", "target"),
    [
        *((config, 1, "sm_90") for config in ("fp8_weights", "fp8_by_row", "int8_by_row")),
        *((config, 3, "gfx942") for config in ("int8_weights", "fp8_w8a16", *DYNAMIC)),
    ],
)
def test_a_layer_is_four_launches_and_attention(config, rows, target):
    model = Layer(256 if "block" in config else SIZE)
    x = normal(rows, 1, len(model.first.weight))
    got, ops = run(model, x, emulate=target, **in_8_bits(model, config))
    assert ops == ["linear_8bit", "mixed", "linear_8bit", "linear_8bit", "linear_8bit"]
    assert applied("fusions") == [OURS] * (8 if config in DYNAMIC else 4)
    assert not refused("fusions")
    assert accuracy.error(got, expected(model, x, config)) < 0.012


class Coded(nn.Module):
    """A weight in 8 bits, and an input that `quantise` makes codes and scales of."""

    def __init__(self, quantise=None, outputs=32):
        super().__init__()
        weight = random_codes(torch.device("cpu"), (outputs, SIZE), E4M3, ROWS)
        self.register_buffer("codes", weight.codes)
        self.register_buffer("scales", weight.scales / 8)
        self.norm, self.quantise = Norm(SIZE).bfloat16(), quantise

    def product(self, x, scale=None):
        x = x.float() if scale is None else x.float() * scale
        return F.linear(x, self.codes.float() * self.scales)

    def forward(self, x):
        return self.product(*self.quantise(self.norm(x)))


@pytest.mark.parametrize(
    "quantise",
    [spellings.by_hand, spellings.in_place, lambda x: codes.quantized(x).tensors()],
    ids=["by hand", "in place", "our op"],
)
def test_the_codes_are_eagers(quantise):
    """The result is in fp32, where one other code would show."""
    model, x = Coded(quantise), normal(4, SIZE)
    got, ops = run(model, x)
    assert ops == ["linear_8bit"] and accuracy.error(got, model(x)) < 1e-6


def _returns_codes(model, x):
    raw, scale = spellings.by_hand(x)
    return model.product(raw, scale), raw.float()


def _returns_the_norm(model, x):
    return model.product(*spellings.by_hand(y := model.norm(x))), y


def _another_rows_scales(model, x):
    raw, scale = spellings.by_hand(x)
    return (model.product(raw, scale.flip(0)),)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (_returns_codes, "the quantiser's result is also used by"),
        (_returns_the_norm, "the norm is also returned"),
        (_another_rows_scales, "does not use the quantiser's scales as they are"),
        (lambda m, x: [m.product(*spellings.by_hand(F.silu(x)))], "shares a launch with the work"),
        (lambda m, x: [m.product(*spellings.by_hand(x.float().cumsum(1)))], "not bf16 or fp16"),
    ],
)
def test_near_misses_keep_their_own_quantiser(forward, reason):
    model, x = Coded(), normal(4, SIZE)
    got, _ = run(lambda x: forward(model, x), x)
    assert all(accuracy.error(*pair) < 1e-6 for pair in zip(got, forward(model, x), strict=True))
    assert not applied("fusions") and any(reason in x for x in refused("fusions"))
    assert applied("linear_8bit") == [OURS, QUANTISER]


@pytest.mark.parametrize(
    ("rows", "options"), [(17, {}), (2, {"fusions": False}), (2, {"dynamic": True})]
)
def test_many_or_varying_rows_and_the_option_keep_it_too(rows, options):
    model, x = Coded(spellings.by_hand), normal(rows, SIZE)
    assert accuracy.error(compiled(model, **options)(x), model(x)) < 1e-6
    assert applied("linear_8bit") == [OURS, QUANTISER] and not applied("fusions")


@pytest.mark.parametrize("one_launch_us", [9.0, 11.0])
def test_measuring_keeps_the_quantisers_own_launch_where_that_is_quicker(
    one_launch_us, stopwatch, monkeypatch
):
    """Inductor is far slower than either, so its time cannot tell them apart."""
    timed = time_site._Bench.check_and_time

    def check_and_time(bench, trial):
        has_both = "quantiser" in bench.site.problem.parts()
        took = {QuantThenLinear8bit.name: 10.0, OURS: one_launch_us if has_both else 6.0}
        stopwatch.times = lambda: took.get(trial.kernel.name, 4.0)
        outcome = timed(bench, trial)
        stopwatch.times = lambda: (
            300.0 if has_both else 100.0 if trial.kernel.name == OURS else 50.0
        )
        return outcome

    stopwatch.times = lambda: 100.0
    monkeypatch.setattr(time_site._Bench, "check_and_time", check_and_time)
    model, x = Coded(spellings.by_hand), normal(2, SIZE)
    got, ops = run(model, x, select="measure")
    assert accuracy.error(got, model(x)) < 1e-6
    if one_launch_us < 10:
        assert ops == ["linear_8bit"]
    else:
        assert ops == ["triton_quant_8bit", "linear_8bit"]
        assert all("quicker with a launch of its own" in x for x in refused("fusions"))
        assert len(refused("fusions")) == 2


def test_under_quantize_a_kernel_that_fails_its_check_with_parts_runs_without(
    stopwatch, monkeypatch
):
    apply = TritonLinear8bit.apply

    def wrong_with_parts(kernel, problem, *rest):
        return tuple(-y if problem.parts() else y for y in apply(kernel, problem, *rest))

    monkeypatch.setattr(TritonLinear8bit, "apply", wrong_with_parts)
    model, x = nn.Sequential(Norm(SIZE), nn.Linear(SIZE, 16)).bfloat16(), normal(1, SIZE)
    got, _ = run(model, x, select="measure", quantize="fp8_w8a16", providers=["triton"])
    assert accuracy.error(got, model(x)) < 0.1
    assert not applied("fusions") and "failed its check on this GPU: " in refused("fusions")[0]


@pytest.mark.parametrize(("with_it", "joins"), [(12.5, True), (13.5, False)])
def test_under_quantize_an_adapter_may_cost_what_its_three_launches_would(
    with_it, joins, stopwatch, monkeypatch
):
    def check_and_time(bench, trial):
        return Timing(with_it if bench.site.problem.parts() else 10.0, 0.0, 0.0)

    monkeypatch.setattr(time_site._Bench, "check_and_time", check_and_time)
    options = {"quantize": "fp8_w8a16", "providers": ["triton"], "linear": False}
    run(Adapted().bfloat16(), normal(1, SIZE), select="measure", **options)
    assert applied("fusions") == [OURS] * joins, refused("fusions")


@pytest.mark.parametrize(
    ("rows", "target", "joins"), [(1, "sm_90", True), (8, "sm_90", False), (1, "gfx942", False)]
)
def test_untimed_it_joins_only_where_the_rules_expect_a_gain(rows, target, joins):
    """That holds under `quantize` too, whose products are always taken. Residuals still join."""
    with torch.device("meta"):
        model, x = Layer(2048), normal(rows, 1, 2048, device="meta")
    report = rocmfx.explain(model, x, target=target, options={"quantize": "fp8_w8a8"})
    assert len(applied("fusions", report)) == (8 if joins else 2)
    reasons = refused("fusions", report)
    assert len(reasons) == (0 if joins else 6)
    assert all("only timing can judge" in reason for reason in reasons)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(SIZE, SIZE)
        self.down, self.up = nn.Linear(SIZE, 8, bias=False), nn.Linear(8, SIZE, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x)) * 2.0


@pytest.mark.parametrize("config", ["int8_weights", "fp8_by_row"])
def test_adapters_join_and_read_the_input_before_it_is_quantised(config):
    model, x = Layer(), normal(2, 1, SIZE)
    for name in ("q", "v", "gate", "down"):
        model.body[name] = Adapted().bfloat16()
    in_8_bits(nn.ModuleList(getattr(x, "base", x) for x in model.body.values()), config)
    got, ops = run(model, x)
    assert ops == ["linear_8bit", "mixed", "linear_8bit", "linear_8bit", "linear_8bit"]
    assert accuracy.error(got, model(x)) < 0.02


@pytest.mark.parametrize("config", ["int8_weights", "fp8_w8a16", "fp8_w8a8"])
def test_a_vocabulary_that_is_no_multiple_of_16(config):
    model, x = nn.Module(), normal(1, SIZE)
    model.body = nn.ModuleDict({"head": nn.Linear(SIZE, 49, bias=False)}).bfloat16()
    model.forward = lambda x: model.body.head(F.layer_norm(x, [SIZE]))
    got, ops = run(model.forward, x, **in_8_bits(model, config))
    weight = model.body.head.weight
    weight = codes.dequantize(codes.quantized(weight), x.dtype) if "w8a" in config else weight
    assert ops == ["linear_8bit"]
    wanted = F.linear(F.layer_norm(x, [SIZE]), weight)
    assert accuracy.error(got, wanted) < (0.04 if "a8" in config else 0.008)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 4, 16])
@pytest.mark.parametrize("config", WEIGHT_ONLY + DYNAMIC)
def test_default_options_on_a_gpu(config, rows):
    """One last bit can change an input's code, so both are compared with the unquantised model."""
    plain, x = Layer(2048).cuda(), normal(rows, 1, 2048, device="cuda")
    model, errors = copy.deepcopy(plain), []
    options = in_8_bits(model, config) | {"strict": True, "mode": "reduce-overhead"}
    for fusions in (False, True):
        torch.compiler.reset()
        fast = torch.compile(
            model, backend="rocmfx", dynamic=False, options=options | {"fusions": fusions}
        )
        errors.append(max(accuracy.error(fast(x), plain(x)) for _ in range(6)))
    assert errors[1] < 1.2 * errors[0] < 0.1
    assert not any("failed" in reason for reason in refused("fusions"))
    assert applied("fusions") or rows > 1, refused("fusions")
