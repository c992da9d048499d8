"""Every product counts once, at its true cost, with its weights at their stored size."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import rocmfx
from rocmfx.dry_run import dry_run
from tests.support import compiled, normal, refused

BF16 = torch.bfloat16


class Holding(nn.Module):
    """`function(*inputs, **weights)`, with those weights as its own."""

    def __init__(self, function, **weights):
        super().__init__()
        self.function, self.names = function, list(weights)
        for name, weight in weights.items():
            self.register_parameter(name, nn.Parameter(weight, requires_grad=False))

    def forward(self, *inputs):
        return self.function(*inputs, **{name: getattr(self, name) for name in self.names})


def explained(model, *args, **options):
    options = {"select": "force", "strict": True, "providers": ["triton"]} | options
    report = rocmfx.explain(model, *args, target="gfx942", options=options)
    assert sum(d.flops for d in report.decisions) == report.flops
    assert sum(d.weight_bytes for d in report.decisions) == report.weight_bytes
    return report


def working(report):
    return [(d.pass_name, d.applied) for d in report.decisions if d.flops]


def counted_by_torch(function, *args):
    with FlopCounterMode(display=False) as counter:
        function(*args)
    return counter.get_total_flops()


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (torch.matmul, [(5, 1, 3, 7), (2, 7, 4)]),
        (torch.linalg.matmul, [(3, 7), (7, 4)]),
        (torch.baddbmm, [(2, 3, 4), (2, 3, 7), (2, 7, 4)]),
        (lambda a, b: torch.tensordot(a, b, 2), [(3, 5, 7), (5, 7, 4)]),
        (lambda a, b: torch.einsum("...ij,...jk", a, b), [(2, 3, 7), (2, 7, 4)]),
        (lambda a, b: torch.einsum("ij...,jk->ik", a, b), [(3, 7, 5), (7, 4)]),
        (lambda a, b: torch.einsum("i,j->ij", a, b), [(3,), (7,)]),
        (lambda *xs: torch.einsum("ij,jk,kl->il", *xs), [(2, 7), (7, 4), (4, 9)]),
        (lambda x, w: F.conv1d(x, w, padding="same"), [(2, 3, 9), (4, 3, 3)]),
        (lambda x, w: F.conv3d(x, w, stride=2), [(2, 3, 5, 7, 9), (4, 3, 3, 3, 3)]),
        (lambda x, w: F.conv_transpose2d(x, w, stride=2), [(2, 3, 5, 7), (3, 4, 3, 3)]),
        (lambda x, w: F.conv_transpose3d(x, w, groups=2), [(1, 4, 3, 5, 7), (4, 3, 2, 2, 2)]),
    ],
)
def test_the_arithmetic_is_what_torch_counts(function, shapes):
    args = [torch.randn(shape) for shape in shapes]
    assert explained(function, *args).flops == counted_by_torch(function, *args)


@pytest.mark.parametrize(
    ("function", "shapes", "multiplications"),
    [
        (torch.mv, [(3, 7), (7,)], 3 * 7),
        (torch.addbmm, [(3, 4), (2, 3, 7), (2, 7, 4)], 2 * 3 * 7 * 4),
        (F.bilinear, [(2, 3), (2, 5), (4, 3, 5)], 2 * 4 * 3 * 5),
    ],
)
def test_products_that_no_pass_looks_for_are_untouched(function, shapes, multiplications):
    report = explained(function, *(torch.randn(shape) for shape in shapes))
    assert report.flops == 2 * multiplications
    assert refused("untouched", report) == [f"no pass looks for this {function.__name__}"]


def test_dense_convolutions_have_rows_and_lower_the_shares():
    model = nn.Sequential(nn.Conv3d(2, 4, 1, dtype=BF16), nn.Linear(32, 32, dtype=BF16))
    report = explained(model, normal(1, 2, 3, 5, 32))
    taken, left = report.decisions
    assert (left.pass_name, left.module, left.weight_bytes) == ("untouched", "0", 16)
    assert "dense 3-D convolution" in left.reason and taken.flops == 16 * left.flops
    assert report.summary().startswith("Replaced 1 of 1 places, with 94.1% of the matrix")
    assert report.summary().endswith("They read 99.2% of the weight bytes.")


def siblings(x, a, b):
    return F.linear(x, a), F.linear(x, b)


def test_a_layer_that_two_passes_refuse_counts_once():
    report = explained(Holding(siblings, a=normal(32, 10), b=normal(32, 10)), normal(2, 10))
    assert refused("merge_linears", report) and working(report) == [("linear", False)] * 2
    assert (report.flops, report.weight_bytes) == (2 * 2 * 2 * 320, 2 * 2 * 320)


def test_merged_layers_keep_their_own_work():
    report = explained(Holding(siblings, a=normal(16, 32), b=normal(48, 32)), normal(2, 32))
    assert [(d.applied, d.weight_bytes) for d in report.decisions] == [(True, 1024), (True, 3072)]


def test_the_work_of_a_pass_that_is_off_is_untouched():
    report = explained(nn.Linear(32, 32, dtype=BF16), normal(2, 32), linear=False)
    assert refused("untouched", report) == ["the linear pass is turned off"]
    assert working(report) == [("untouched", False)]


@pytest.mark.parametrize(
    ("attend", "is_taken"),
    [
        (F.scaled_dot_product_attention, True),
        (lambda q, k, v: (q @ k.mT).softmax(-1) @ v, True),
        (lambda q, k, v: (q @ k.mT).softmax(-2) @ v, False),
    ],
)
def test_both_products_of_attention_count_in_its_row(attend, is_taken):
    report = explained(attend, normal(2, 3, 5, 16), normal(2, 3, 7, 16), normal(2, 3, 7, 32))
    assert working(report) == [("attention", is_taken)]
    assert (report.flops, report.weight_bytes) == (2 * 2 * 3 * 5 * 7 * (16 + 32), 0)


def test_a_fused_encoder_layer_counts_as_its_parts():
    model = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True, dtype=BF16).eval()
    weights = sum(x.numel() for x in model.parameters() if x.dim() == 2)
    report = explained(model, normal(2, 5, 32))
    assert (report.flops, report.weight_bytes) == (2 * 10 * (weights + 2 * 5 * 32), 2 * weights)


def by_sorting(x, ends, w):
    return torch._grouped_mm(x, w.mT, ends)


def by_gathering(x, ids, w):
    return w[ids] @ x[..., None]


@pytest.mark.parametrize("rows", [2, 20])
@pytest.mark.parametrize("spelling", [by_sorting, by_gathering])
def test_experts_count_the_routed_work_and_the_weights_that_a_call_can_read(spelling, rows):
    weight, routes = normal(8, 48, 32), torch.zeros(8 if spelling is by_sorting else rows).int()
    report = explained(Holding(spelling, w=weight), normal(rows, 32), routes)
    assert [(d.pass_name, d.flops) for d in report.decisions] == [("experts", 2 * rows * 48 * 32)]
    assert report.weight_bytes == min(rows, 8) * weight[0].nbytes


def test_4_bit_weights_count_as_codes_and_scales():
    def product(x, codes, scales):
        return F.linear(x, rocmfx.dequantize_mxfp4(codes, scales, BF16))

    codes, scales = rocmfx.quantize_mxfp4(normal(48, 64))
    report = explained(Holding(product, codes=codes, scales=scales), normal(2, 64))
    assert working(report) == [("linear_4bit", True)]
    assert (report.flops, report.weight_bytes) == (2 * 2 * 48 * 64, 48 * 64 * 17 // 32)


def dequantising(x, codes, scales):
    return F.linear(x, codes.to(BF16) * scales.to(BF16))


def scaling(x, codes, scales):
    ones = torch.ones(len(x), 1)
    return torch._scaled_mm(x.to(codes.dtype), codes.t(), ones, scales.t(), out_dtype=BF16)


@pytest.mark.parametrize("product", [dequantising, scaling])
def test_8_bit_weights_count_as_codes_and_scales(product):
    codes, scales = normal(48, 64).to(torch.float8_e4m3fn), torch.ones(48, 1)
    report = explained(Holding(product, codes=codes, scales=scales), normal(16, 64))
    assert (report.flops, report.weight_bytes) == (2 * 16 * 48 * 64, 48 * 64 + 48 * 4)


def test_only_the_slice_of_a_weight_that_is_read_counts():
    model = Holding(lambda x, w: F.linear(x, w.chunk(3)[1].float()), w=normal(48, 32))
    assert explained(model, torch.randn(2, 32)).weight_bytes == 16 * 32 * 2


def test_embeddings_and_caches_are_not_weights():
    def step(ids, table, cache):
        x = F.embedding(ids, table)
        cache[:2] = x
        return x @ cache.T

    model = Holding(step, table=normal(9, 32), cache=normal(16, 32))
    report = explained(model, torch.tensor([1, 2]))
    assert (report.flops, report.weight_bytes) == (2 * 2 * 32 * 16, 0)


@torch.library.custom_op("accounting::product", mutates_args=())
def opaque(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return x @ w


opaque.register_fake(lambda x, w: x @ w)


def test_an_op_of_unknown_cost_is_listed_as_such():
    model = Holding(lambda x, w: F.linear(opaque(x, w), w), w=normal(32, 32))
    report = explained(model, normal(2, 32))
    _, unknown = report.decisions
    assert unknown.reason == "no pass looks for this accounting.product, and its cost is unknown"
    assert not unknown.is_counted and report.table()[2][4] == "?"
    assert "50.0% of the weight bytes" in report.summary()
    assert "leaves out 1 op of unknown cost" in report.summary()


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, multiply, x, w):
        context.save_for_backward(w)
        return multiply(x, w)

    @staticmethod
    def backward(context, gradient):
        return None, gradient @ context.saved_tensors[0].T, None


@torch.library.custom_op("accounting::fill_by_matmul", mutates_args=("out",))
def fill(x: torch.Tensor, w: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(x @ w)


def filling(x, w):
    out = x @ w
    fill(x, w, out)
    return out


@pytest.mark.parametrize(("multiply", "is_known"), [(torch.matmul, True), (filling, False)])
def test_an_autograd_function_counts_its_forward_at_each_calls_sizes(multiply, is_known):
    def twice(x, w):
        return Product.apply(multiply, x, w), Product.apply(multiply, x[:3], w)

    args = (normal(5, 32).requires_grad_(),)
    report = dry_run(Holding(twice, w=normal(32, 16)), args, {}, None, {"strict": True}, True)
    found = [(d.is_counted, d.flops, d.weight_bytes) for d in report.decisions if d.weight_bytes]
    assert found == [(is_known, is_known * 2 * rows * 32 * 16, 2 * 32 * 16) for rows in (5, 3)]


def test_a_graph_that_goes_to_inductor_whole_was_never_seen():
    with torch.enable_grad():
        compiled(nn.Linear(32, 32, dtype=BF16), training=False)(normal(2, 32))
    assert "never seen: the shares leave out 1 graph that" in rocmfx.report().summary()


def test_totals_span_graphs_and_reach_the_json():
    layer = nn.Linear(32, 32, dtype=BF16)
    for rows in (2, 3):
        compiled(layer)(normal(rows, 32))
    content = json.loads(rocmfx.report().to_json())
    assert (content["version"], content["graph_breaks"]) == (1, [])
    assert (content["flops"], content["weight_bytes"]) == (2 * 5 * 1024, 2 * 2048)


def test_a_released_reports_json_still_makes_a_report():
    old = {"pass_name": "linear", "module": "a", "applied": True, "kernel": "triton.linear"}
    old |= {"reason": "forced", "problem": "", "source": "", "node": "linear", "target": "gfx942"}
    old |= {"tile": "", "flops": 8, "packed_bytes": 0, "times_us": {}}
    assert rocmfx.Decision(*old.values()) == rocmfx.Decision(**old)
    summary = rocmfx.Report([rocmfx.Decision(**old)], [], 16).summary()
    assert summary == "Replaced 1 of 1 places, with 50.0% of the matrix arithmetic."
