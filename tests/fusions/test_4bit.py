"""4-bit products with their siblings, their activation and the parts around them."""

import copy
import dataclasses
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rocmfx
from rocmfx import _triton, accuracy, targets
from rocmfx.kernels.linear_4bit import OPERATION, finishing
from rocmfx.kernels.linear_4bit.examples import code_book_weight, mxfp4_weight, with_parts
from rocmfx.kernels.linear_4bit.tiles import DirectTile, DotTile, WarpTile
from rocmfx.problems.linear_4bit import Linear4bit
from tests.mxfp4.support import BF16, Block, rounded
from tests.support import (
    applied,
    assert_as_accurate,
    compiled,
    in_float64,
    needs_gluon,
    normal,
    refused,
    solve,
    trained,
    with_gradients,
)

KERNELS = {kernel.name: kernel for kernel in OPERATION.kernels}
DIRECT, STAGED, TRITON = "gluon.linear_4bit_direct", "gluon.linear_4bit", "triton.linear_4bit"
PLACES = [(DIRECT, "gfx942"), (DIRECT, "sm_90"), (STAGED, "sm_90"), (TRITON, "sm_90")]
W4A16 = {"quantize": "mxfp4_w4a16", "exclude": ["*lora*"]}
CPU = torch.device("cpu")


@pytest.fixture
def launches(monkeypatch):
    """The functions that are launched, but for those that quantise weights."""
    names, launch = [], _triton.launch

    def noting(kernel, *args, **options):
        names.extend([] if "quant" in kernel.__name__ else [kernel.__name__])
        launch(kernel, *args, **options)

    monkeypatch.setattr(_triton, "launch", noting)
    return names


def assert_solved(name, target, problem, tile=None):
    got = solve(KERNELS[name], problem, target, tile)
    eagers, truths = OPERATION.reference(problem), OPERATION.reference(problem.map(in_float64))
    # The reference decodes a code book exactly, where kernels round it as bitsandbytes does.
    roundings = 4 if hasattr(problem.weights[0], "code_book") else 1
    for y, eager, truth in zip(got, eagers, truths, strict=True):
        assert (y.shape, y.dtype) == (eager.shape, eager.dtype) and y.is_contiguous()
        allowed = max(2 * accuracy.error(eager, truth), roundings * torch.finfo(y.dtype).eps / 2)
        assert accuracy.error(y, truth) <= allowed


def random_problem(rng, takes_norms, multiple, device=CPU):
    m, k = rng.choice([1, 1, 2, 3, 7, 9, 16]), multiple * rng.choice([1, 3])
    dtype, gated = rng.choice([BF16, torch.float16]), rng.random() < 0.4
    widths = rng.choices([1, 17, 40, 70], k=1 if gated else rng.randint(1, 3)) * (1 + gated)
    make, variant = rng.choice([mxfp4_weight, code_book_weight]), rng.random() < 0.5
    weights = tuple(make(n, k, device, variant) for n in widths)
    biases = (normal(n, dtype=dtype, device=device) if rng.random() < 0.5 else None for n in widths)
    x = normal(m, k, dtype=dtype, device=device) / 4
    activation = rng.choice(["silu", "gelu_tanh", "none"])
    problem = Linear4bit(x, weights, tuple(biases), activation=activation, gated=gated)
    norm = rng.choice([None, "rms", "offset", "layer"]) if takes_norms else None
    return with_parts(
        problem,
        norm=norm,
        branch=norm and rng.choice([None, "plain", "offset"]),
        ranks=rng.choices([0, 3, 8], k=len(widths)) if rng.random() < 0.4 and m < 4 else (),
        residuals=rng.randint(0, 2) if gated or len(widths) == 1 else 0,
    )


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(("name", "target"), PLACES)
def test_random_problems(name, target, seed):
    rng = random.Random(f"{name} {target} {seed}")
    multiple = 256 if name == STAGED else rng.choice([64, 256])
    assert_solved(name, target, random_problem(rng, name != TRITON, multiple))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("name", [DIRECT, STAGED, TRITON])
def test_random_problems_on_every_tile(name, seed):
    device, rng = torch.device("cuda"), random.Random(seed)
    problem = random_problem(rng, name != TRITON, rng.choice([256, 1024, 4096]), device)
    if reason := KERNELS[name].why_illegal(problem, target := targets.of_device(device)):
        pytest.skip(reason)
    for tile in KERNELS[name].tiles(problem, target):
        assert_solved(name, target, problem, tile)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("name", "tile"),
    [
        (DIRECT, DirectTile(8, 16, 4, 1, 2)),
        (STAGED, WarpTile(8, 32, 4, 1, 3, 2)),
        (TRITON, DotTile(16, 64, 256, 4, 4, 3)),
    ],
)
def test_one_launch_finishes_a_split_of_all_the_weights(name, tile, gated, launches, monkeypatch):
    monkeypatch.setattr(finishing, "_BLOCK", 16)  # so that a weight has several
    weights = tuple(mxfp4_weight(n, 768, CPU) for n in (20, 20 if gated else 7))
    problem = Linear4bit(normal(2, 768), weights, (normal(20), None), None, False, "silu", gated)
    assert_solved(name, "sm_90", with_parts(problem, ranks=(0, 2), residuals=gated), tile)
    assert launches[0] == "rocmfx_adapters" and launches[2:] == ["linear_4bit_finish"]


@needs_gluon
@pytest.mark.parametrize(
    ("widths", "gated", "splits", "workgroups"),
    [
        ((70, 17, 41), False, 1, 12),
        ((75, 75), True, 1, 12),
        ((75,), False, 2, 6),
        ((75, 75), True, 2, 12),
        ((17,), False, 1, 2),
    ],
)
def test_outputs_are_spread_evenly_over_a_gpu_that_they_nearly_fill(
    widths, gated, splits, workgroups, monkeypatch
):
    grids, launch = [], _triton.launch

    def noting(kernel, grid, *args, **options):
        grids.append(grid)
        launch(kernel, grid, *args, **options)

    monkeypatch.setattr(_triton, "launch", noting)
    weights = tuple(mxfp4_weight(n, 512, CPU, swizzled=gated) for n in widths)
    problem = Linear4bit(normal(2, 512), weights, tuple(map(normal, widths)), gated=gated)
    target = dataclasses.replace(targets.named("sm_90"), compute_units=12)
    assert_solved(STAGED, target, problem, WarpTile(8, 16, 2, 1, 3, splits))
    assert grids[0] == (workgroups, splits)


@pytest.mark.parametrize("name", [DIRECT, STAGED])
def test_a_norm_over_many_steps_with_scales_that_need_the_slow_decoder(name):
    weight = mxfp4_weight(5, 4352, CPU)
    weight.scales[2, 100] = 131
    problem = Linear4bit(normal(2, 4352) + 3, (weight,), (None,))
    assert_solved(name, "sm_90", with_parts(problem, norm="layer", branch="plain"))


@pytest.mark.parametrize("name", [DIRECT, STAGED])
def test_nan_reaches_only_its_own_row_and_output_under_a_norm_and_a_gate(name):
    weights = mxfp4_weight(20, 128, CPU), mxfp4_weight(20, 128, CPU)
    problem = Linear4bit(normal(3, 128), weights, (None, None), activation="silu", gated=True)
    problem.x[2, 9], weights[1].scales[19, 3] = math.nan, 255
    spoilt = torch.zeros(3, 20, dtype=torch.bool)
    spoilt[2], spoilt[:, 19] = True, True
    (got,) = solve(KERNELS[name], with_parts(problem, norm="rms"), "sm_90")
    assert torch.equal(got.isnan(), spoilt)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("make", [mxfp4_weight, code_book_weight])
def test_a_corner_gives_a_corner_of_each_result(make, last):
    problem = Linear4bit(normal(4, 64), (make(24, 64, CPU), make(2, 64, CPU)), (normal(24), None))
    problem = with_parts(problem, norm="rms", branch="plain", ranks=(2, 2)).map(in_float64)
    corners = OPERATION.reference(problem.corner(4, last))
    assert corners[0].numel() == 24
    for part, whole in zip(corners, OPERATION.reference(problem), strict=True):
        stretch = tuple(slice(-n, None) if last else slice(n) for n in part.shape)
        torch.testing.assert_close(part, whole[stretch])


def test_kernels_refuse_what_they_lack():
    weight, target = mxfp4_weight(8, 128, CPU), targets.named("gfx950")
    pair = Linear4bit(normal(2, 128), (weight, weight), (None, None))
    for change, reason in (
        ({"x": normal(200, 128)}, "one weight"),
        ({"input_scale_mode": "even"}, "one weight"),
        ({"weights": (weight, mxfp4_weight(8, 128, CPU, swizzled=True))}, "different formats"),
    ):
        problem = dataclasses.replace(pair, **change)
        reasons = {name: kernel.why_illegal(problem, target) for name, kernel in KERNELS.items()}
        assert all(reasons.values()) and reason in reasons[TRITON]
    assert "the norm" in KERNELS[TRITON].why_illegal(with_parts(pair, norm="rms"), target)


class Lora(nn.Module):
    """As PEFT wraps a 4-bit layer, with its adapter in fp32."""

    def __init__(self, base, k, n):
        super().__init__()
        self.base = base
        self.lora_a, self.lora_b = nn.Linear(k, 4, bias=False), nn.Linear(4, n, bias=False)

    def forward(self, x):
        result = self.base(x).clone()
        update = self.lora_b(self.lora_a(x.to(self.lora_a.weight.dtype))) * 2.0
        return result + update.to(result.dtype)


class Decoder(nn.Module):
    """A layer's seven products, with a cheap stand-in for attention."""

    def __init__(self, layer, k=128, hidden=256):
        super().__init__()
        self.first, self.second = nn.RMSNorm(k, 1e-6, dtype=BF16), nn.RMSNorm(k, 1e-6, dtype=BF16)
        for norm in (self.first, self.second):
            nn.init.uniform_(norm.weight, 0.5, 1.5)
        self.q, self.k, self.v, self.o = layer(k, k), layer(k, 17), layer(k, 17), layer(k, k)
        self.gate, self.up, self.down = layer(k, hidden), layer(k, hidden), layer(hidden, k)

    def forward(self, x):
        h = self.first(x)
        q, k, v = self.q(h), self.k(h), self.v(h)
        x = x + self.o(q * (k * v).sum(-1, keepdim=True).tanh())
        h = self.second(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


def dense(k, n):
    return nn.Linear(k, n, n == 17, dtype=BF16)


def nf4(k, n, quant_type="nf4"):
    bnb = pytest.importorskip("bitsandbytes")
    layer = bnb.nn.Linear4bit(k, n, n == 17, BF16, quant_type=quant_type).to(BF16).to("cpu")
    layer(normal(1, k))  # its first call sets attributes
    return layer


def qlora(k, n):
    return Lora(nf4(k, n), k, n)


def decoded(model):
    """A copy whose 4-bit layers are ordinary ones with the same values."""
    model = copy.deepcopy(model)
    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            if not isinstance(layer, nn.Linear) or "lora" in name:
                continue
            if state := getattr(layer.weight, "quant_state", None):
                bnb = pytest.importorskip("bitsandbytes")
                weight = bnb.functional.dequantize_4bit(layer.weight.data, state)
            else:
                weight = rounded(layer.weight).to(BF16)
            setattr(parent, name, plain := nn.Linear(1, 1))
            plain.weight, plain.bias = nn.Parameter(weight), layer.bias
    return model


def assert_like_decoded(got, model, x):
    plain = decoded(model)
    results = got, plain(x), plain.double()(x.double())
    for triple in zip(*(y if isinstance(y, tuple) else (y,) for y in results), strict=True):
        assert_as_accurate(*triple)


@needs_gluon
@pytest.mark.parametrize(
    ("layer", "target", "rows", "kernel", "options"),
    [
        (dense, "sm_90", 1, "staged", W4A16),
        (dense, "gfx950", 16, "direct", W4A16),
        (nf4, "gfx942", 3, "direct", {}),
    ],
)
def test_a_decoding_layer_is_four_launches(layer, target, rows, kernel, options, launches):
    model, x = Decoder(layer), normal(rows, 1, 128)
    assert_like_decoded(compiled(model, emulate=target, **options)(x), model, x)
    assert launches == [f"linear_4bit_{kernel}_kernel"] * 4
    assert len(applied("linear_4bit")) == 7
    assert len(applied("fusions")) == 4 and not refused("fusions")


@needs_gluon
def test_qlora_adds_one_launch_to_each(launches):
    model, x = Decoder(qlora), normal(1, 1, 128)
    assert_like_decoded(compiled(model)(x), model, x)
    assert launches == ["rocmfx_adapters", "linear_4bit_direct_kernel"] * 4
    assert len(applied("fusions")) == 4 + 7 and not applied("linear")


def test_the_gate_and_the_residual_join_where_only_one_of_the_pair_has_an_adapter():
    model, x = nn.Module(), normal(1, 128)
    model.gate, model.up = qlora(128, 128), nf4(128, 128)

    def gated(model, x):
        return x + F.silu(model.gate(x)) * model.up(x)

    got = compiled(lambda x: gated(model, x), providers=["triton"])(x)
    assert accuracy.error(got, gated(decoded(model), x)) < 2**-6
    assert len(applied("fusions")) == 2


def test_under_quantize_an_adapter_is_a_part_and_no_sibling():
    layer, x = Lora(dense(128, 128), 128, 128).to(BF16), normal(1, 128)
    got = compiled(lambda x: x + layer(x), quantize="mxfp4_w4a16", providers=["triton"])(x)
    assert accuracy.error(got, x + decoded(layer)(x)) < 2**-7
    assert len(applied("linear_4bit")) == 1 and len(applied("fusions")) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 4, 16])
@pytest.mark.parametrize(("layer", "options"), [(dense, W4A16), (nf4, {}), (qlora, {})])
def test_a_decoding_layer_with_default_options(layer, options, rows):
    model, x = Decoder(layer, 2048, 8192), normal(rows, 1, 2048)
    on_gpu = copy.deepcopy(model).cuda()
    run = torch.compile(on_gpu, backend="rocmfx", options={"strict": True} | options)
    for _ in range(6):  # by then its launches are repeated from a recording
        got = run(x.cuda())
    assert_like_decoded(got.cpu(), model, x)
    assert applied("linear_4bit"), refused("linear_4bit")


@needs_gluon
@pytest.mark.parametrize(
    ("rows", "options", "count", "parts"),
    [
        (2, {"fusions": False}, 4, 0),
        (2, {"merge_linears": False}, 7, 2),
        (2, {"exclude": ["v"], "linear": False}, 4, 3),
        (17, {}, 7, 0),
        (2, {"dynamic": True}, 7, 0),
    ],
)
def test_what_keeps_products_apart(rows, options, count, parts, launches):
    model, x = Decoder(nf4, hidden=64), normal(rows, 128)
    assert_like_decoded(compiled(model, **options)(x), model, x)
    assert len(launches) == count and len(applied("fusions")) == parts


def test_siblings_of_other_formats_get_their_own_launch(launches):
    model, x = Block(), normal(2, 128)
    model.to(BF16).q, model.k, model.v = nf4(128, 16), nf4(128, 16, "fp4"), nf4(128, 8)
    assert_like_decoded(compiled(model)(x), model, x)
    assert len(launches) == 2 and "the norm is also used" in refused("fusions")[0]


def test_a_gate_that_something_else_reads_is_merged_but_not_applied(launches):
    def run(x, *weights):
        up, gate = (x @ rocmfx.dequantize_mxfp4(*w, BF16).T for w in weights)
        return F.gelu(gate) * up, *([gate] if x.dim() == 3 else [])

    weights = [rocmfx.quantize_mxfp4(normal(24, 64)) for _ in range(2)]
    for x in (normal(3, 64), normal(1, 3, 64)):
        for got, wanted in zip(compiled(run)(x, *weights), run(x, *weights), strict=True):
            assert accuracy.error(got, wanted) < 2**-7
    assert len(launches) == 2 and len(applied("linear_4bit")) == 4


def test_training_takes_each_product_alone():
    model, x = Block().to(BF16).requires_grad_(False), normal(2, 128).requires_grad_()
    _, (got,) = with_gradients(compiled(model, **W4A16), (x,))
    _, (wanted,) = with_gradients(decoded(model), (x,))
    assert accuracy.error(got, wanted) < 2**-7
    assert trained("linear_4bit") == ["triton.linear_4bit_backward"] * 3 and not applied("fusions")


@needs_gluon
@pytest.mark.parametrize("target", ["mi300x", "sm_90"])
@pytest.mark.parametrize(("rows", "joins"), [(1, True), (16, False)])
def test_an_odd_vocabulary_is_taken_and_its_norm_only_at_few_rows(target, rows, joins):
    with torch.device("meta"):
        model, x = nn.Sequential(nn.LayerNorm(2048), dense(2048, 50257)), torch.empty(rows, 2048)
    report = rocmfx.explain(model.to(BF16), x.to(BF16), target=target, options=W4A16)
    assert len(applied("linear_4bit", report)) == 1 and len(applied("fusions", report)) == joins
    assert joins or "too large for every workgroup" in refused("fusions", report)[0]
