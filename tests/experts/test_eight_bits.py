"""Experts in FP8 and INT8: dequantised by the graph, held by torchao, or made by `quantize`."""

import copy
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import rocmfx
from rocmfx import _torch, targets
from rocmfx.backend import Backend
from rocmfx.kernels.experts import reference, triton_kernel
from rocmfx.kernels.experts.examples import CLAMPED_SWIGLU, SWIGLU, random_experts, random_routed
from rocmfx.kernels.experts.triton_kernel import TritonExperts, TritonRoutedLinear
from rocmfx.kernels.linear_8bit.examples import BLOCKS, E4M3, FNUZ, INT8, ROWS, TENSOR
from rocmfx.problems import corners
from rocmfx.problems.experts import Bank, RoutedLinear
from rocmfx.problems.linear_8bit import FORMATS
from tests.experts import spellings as s
from tests.experts.spellings import Block, E, H, K, check_block, dense, routed
from tests.experts.test_kernels import FEW_ROWS, MANY_ROWS, ONE_ROW, check
from tests.experts.test_measuring import winning  # noqa: F401
from tests.experts.test_models import ONLY_EXPERTS, small
from tests.support import applied, assert_as_accurate, compiled, in_float64, normal, refused, solve

BF16, FP16, E5M2 = torch.bfloat16, torch.float16, torch.float8_e5m2


@pytest.mark.parametrize(
    ("tile", "layout", "coding", "widths", "gating", "name"),
    [
        (ONE_ROW, "nk_8bit", (E4M3, BLOCKS), (160, 144), SWIGLU, "gfx942"),
        (ONE_ROW, "kn_8bit", (INT8, (24, 32)), (70, 50), SWIGLU, "gfx90a"),
        (ONE_ROW, "nk_8bit", (E5M2, ROWS), (33, 20), CLAMPED_SWIGLU, "sm_90"),
        (FEW_ROWS, "nk_8bit", (E4M3, BLOCKS), (136, 130), SWIGLU, "gfx950"),
        (FEW_ROWS, "kn_8bit", (FNUZ, TENSOR), (40, 24), SWIGLU, "gfx942"),
        (FEW_ROWS, "nk_8bit", (INT8, (1, 32)), (70, 40), CLAMPED_SWIGLU, "gfx1100"),
        (MANY_ROWS, "kn_8bit", (E4M3, ROWS), (45, 37), SWIGLU, "gfx942"),
        (MANY_ROWS, "nk_8bit", (E4M3, (64, 64)), (96, 96), SWIGLU, "sm_90"),
        (MANY_ROWS._replace(step=64), "nk_8bit", (FNUZ, (24, 96)), (100, 40), SWIGLU, "gfx1201"),
    ],
)
def test_formats_and_blocks_with_ragged_edges(tile, layout, coding, widths, gating, name, device):
    sizes = 2 if tile is ONE_ROW else 9, (2, 3), widths
    named = {"layout": layout, "coding": coding, "dtype": FP16 if coding[0] == FNUZ else BF16}
    check(random_experts(device, *sizes, gating, bias=True, **named), tile, name)


@pytest.mark.parametrize("name", ["gfx90a", "gfx942", "gfx950"])
@pytest.mark.parametrize("format", FORMATS)
def test_all_256_codes_are_read_exactly(format, name):
    codes = torch.zeros(1, 256, 32, dtype=torch.uint8)
    codes[0, :, 0] = torch.arange(256)
    bank = Bank(codes.view(format), torch.full((1, 1, 1), 0.5))
    problem = RoutedLinear(torch.eye(1, 32, dtype=BF16), bank, ids=torch.zeros(1, 1).long())
    expected = (bank.weight[..., 0].float() / 2).to(BF16)
    for tile in (ONE_ROW, FEW_ROWS):
        (got,) = solve(TritonRoutedLinear(), problem, name, tile._replace(outputs=256))
        torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def test_nan_scales_of_idle_experts_reach_nothing_and_formats_may_be_mixed(device):
    problem = random_experts(device, 5, (2, 3), (64, 32), layout="nk_8bit", coding=(INT8, ROWS))
    problem = replace(problem, up=random_experts(device, 5, (2, 3), (64, 32)).up)
    problem.ids.fill_(1)
    problem.gate.scales[::2] = problem.down.scales[::2] = math.nan
    assert check(problem).isfinite().all()


def test_a_gate_and_up_in_different_8_bit_formats_are_refused():
    one, other = (
        random_experts("meta", 4, (2, 4), (32, 32), layout="nk_8bit", coding=(format, ROWS))
        for format in (E4M3, INT8)
    )
    reason = TritonExperts().refusal(replace(one, up=other.up), targets.named("gfx942"))
    assert "gate and up differ" in reason


@pytest.mark.parametrize("last", [False, True])
def test_a_corner_keeps_each_outputs_scale(last):
    problem = random_routed("cpu", 2, (3, 50, 64), 1, "nk_8bit", coding=(E4M3, (16, 32)))
    problem = problem.map(in_float64)
    (got,), (expected,) = map(reference.routed_linear, (problem.corner(6, last), problem))
    assert got.shape == (1, 8)
    torch.testing.assert_close(got, corners.cut(expected, got.shape, last))


def by_expert(codes, scales):
    return codes.to(BF16) * scales[..., None, None].to(BF16)


def by_row(codes, scales):
    return (codes.float() * scales.unsqueeze(-1)).to(BF16)


def by_ragged_block(codes, scales):
    scales = scales.repeat_interleave(32, -2).repeat_interleave(32, -1)
    return (codes.float() * scales[..., : codes.shape[-2], : codes.shape[-1]]).to(BF16)


def by_whole_block(codes, scales):
    blocks = codes.float().unflatten(-1, (-1, 32)).unflatten(-3, (-1, 32))
    return (blocks * scales[..., None, :, None]).reshape(codes.shape).to(BF16)


def by_column(codes, scales):
    return (codes.float() * scales.unsqueeze(-2)).to(BF16)


def with_zero_point(codes, scales):
    return by_row(codes.float() - 3, scales)


def scale_shape(decode, rows, columns):
    if decode in (by_ragged_block, by_whole_block):
        return -(-rows // 32), -(-columns // 32)
    return {by_expert: (), by_column: (columns,)}.get(decode, (rows,))


class Stored(Block):
    """It holds codes and scales, and decodes them in each call."""

    def __init__(self, spelling, decode, format=E4M3, **named):
        super().__init__(spelling, **named)
        self.decode = decode
        for name, weight in (("1", self.w1), ("2", self.w2)):
            scales = torch.rand(E, *scale_shape(decode, *weight.shape[1:])) + 0.5
            self.register_buffer(f"codes{name}", (weight * 128).clamp(-127, 127).to(format))
            self.register_buffer(f"scales{name}", scales / 128)

    def decoded(self, codes, scales):
        return self.decode(codes, scales).mT if self.transposed else self.decode(codes, scales)

    first = property(lambda self: self.decoded(self.codes1, self.scales1))
    second = property(lambda self: self.decoded(self.codes2, self.scales2))


def gathering(m, x, ids, shares, of_scales=lambda scales, ids: scales[ids]):
    """Only the chosen experts are decoded."""
    first = m.decoded(m.codes1[ids], of_scales(m.scales1, ids))
    y = m.gating(torch.einsum("th,tknh->tkn", x, first))
    second = m.decoded(m.codes2[ids.flatten()], of_scales(m.scales2, ids.flatten()))
    y = torch.bmm(second, y.flatten(0, 1)[..., None])
    return (y.view(len(x), K, -1) * shares[..., None]).sum(1)


def assert_read_in_place(block):
    first = rocmfx.report().decisions[0]
    assert f"{str(block.codes1.dtype)[6:]}[{E}," in first.problem and not first.packed_bytes


@pytest.mark.parametrize(
    ("spelling", "decode", "format", "named"),
    [
        (s.by_sorting, by_ragged_block, E4M3, {"widths": (80, 40), "bias": True}),
        (s.by_sorting, by_expert, INT8, {"transposed": True, "gating": s.clamped}),
        (s.by_bmm, by_row, INT8, {}),
        (s.by_einsum, by_column, E5M2, {"transposed": True}),
        (gathering, by_ragged_block, FNUZ, {"widths": (80, 40), "transposed": True}),
        (gathering, by_whole_block, E4M3, {"widths": (64, 32)}),
        (gathering, by_expert, E4M3, {}),
    ],
)
def test_codes_are_read_where_they_lie(spelling, decode, format, named):
    block, made = Stored(spelling, decode, format, **named), []

    def note(graph, inputs, settings):
        made.extend(node.meta.get("val") for node in graph.graph.nodes)
        return graph.forward

    options = {"emulate": "gfx942", "select": "force", "strict": True, "quantize": "mxfp4_w4a16"}
    run = torch.compile(block, backend=Backend(note), options=options)
    check_block(block, *routed(width=named.get("widths", [H])[0]), run=run)
    assert_read_in_place(block)
    large = [x for x in made if isinstance(x, torch.Tensor) and x.numel() >= block.w2.numel()]
    assert {x.dtype for x in large} == {format} and len(_torch.storages(large)) == 2


def test_dense_experts_skip_the_codes_of_those_that_are_not_chosen():
    block, x, logits = Stored(dense(False), by_row), normal(6, H), normal(6, E)
    top, ids = logits.topk(K)
    got = compiled(block)(x, None, logits)
    assert_as_accurate(got, block(x, None, logits), block.truth(x, ids, top.double().sigmoid()))
    assert_read_in_place(block)


def test_one_scale_for_all_experts_and_a_single_token():
    def spelling(m, x, ids, shares):
        return gathering(m, x, ids, shares, lambda scales, ids: scales[0])

    block = Stored(spelling, by_expert)
    block.scales1[1:], block.scales2[1:] = block.scales1[0], block.scales2[0]
    check_block(block, *routed(1))
    assert_read_in_place(block)


def test_one_graph_follows_new_sizes_and_new_scales_under_inductor():
    block = Stored(gathering, by_ragged_block, widths=(48, 40))
    run = compiled(block, dynamic=True, with_inductor=True)
    for tokens in (5, 9):
        check_block(block, *routed(tokens, 48), run=run)
        block.scales1.mul_(-0.5)
    assert applied("experts") == ["triton.experts"] * 2
    assert_read_in_place(block)


@pytest.mark.parametrize("spelling", [s.by_sorting, gathering])
def test_measuring_checks_them_on_valid_samples(winning, spelling):  # noqa: F811
    check_block(Stored(spelling, by_row, INT8), *routed(), select="measure")


def with_other_ids(m, x, ids, shares):
    return gathering(m, x, ids, shares, lambda scales, ids: scales[E - 1 - ids])


def with_slots_swapped(m, x, ids, shares):
    def swapped(scales, ids):
        return scales[ids].view(K, K, -1).transpose(0, 1).reshape(*ids.shape, -1)

    return gathering(m, x, ids, shares, swapped)


def second_half(codes, scales):
    return by_row(torch.cat([codes] * 2, -2), torch.cat([scales] * 2, -1)).chunk(2, -2)[1]


@pytest.mark.parametrize(
    ("spelling", "decode", "reason"),
    [
        (s.by_sorting, with_zero_point, "has a zero point"),
        (gathering, with_zero_point, "has a zero point"),
        (s.by_sorting, second_half, "after it is decoded"),
        (s.by_bmm, by_column, "scales change every 1 along K"),
        (with_other_ids, by_row, "its scales are not looked up by the ids of its experts"),
        (with_slots_swapped, by_row, "its scales are"),
    ],
)
def test_near_misses_are_left_alone(spelling, decode, reason):
    block, args = Stored(spelling, decode, INT8), routed(K)
    assert torch.equal(compiled(block)(*args), block(*args))
    assert not applied("experts") and [reason in x for x in refused("experts")] == [True] * 2


def rounded(block):
    """A copy whose weights have been through e4m3fn, with a scale for each row."""
    block = copy.deepcopy(block).double()
    for weight in (block.first, block.second):
        scales = weight.float().abs().amax(-1, keepdim=True) / 448
        weight.copy_((weight.float() / scales).to(E4M3).double() * scales)
    return block


@pytest.mark.parametrize(
    ("spelling", "transposed", "scheme", "name"),
    [(s.by_sorting, False, "fp8_w8a16", "gfx942"), (s.by_bmm, True, "fp8_w8a8", "gfx950")],
)
def test_quantize_covers_experts_and_follows_their_weights(
    spelling, transposed, scheme, name, monkeypatch
):
    monkeypatch.setattr(triton_kernel, "_MOST_QUANTISED", 3 * s.I * H)  # so in several groups
    block, args = Block(spelling, bias=True, transposed=transposed), routed()
    run = compiled(block, quantize=scheme, emulate=name)
    for _ in range(2):
        before, truth = block.w1.clone(), rounded(block).truth(*args)
        assert_as_accurate(run(*args), rounded(block).bfloat16()(*args), truth)
        assert torch.equal(block.w1, before)
        block.w1.neg_()
    assert applied("experts") == ["triton.experts"] * 2
    nbytes = block.w1.numel() + block.w2.numel() + 4 * E * (2 * s.I + H)
    assert rocmfx.report().decisions[0].packed_bytes == nbytes


def test_quantize_says_why_it_leaves_a_weight_that_is_passed_in():
    def product(x, weight, ids):
        return F.relu(x[:, None] @ weight[ids])

    args = normal(6, H), normal(E, H, 16), torch.randint(E, (6,))
    got = compiled(product, quantize="fp8_w8a16")(*args)
    assert_as_accurate(got, product(*args), product(*map(in_float64, args)))
    assert "quantize does not apply: it takes parameters" in rocmfx.report().decisions[0].reason


def test_torchaos_fp8_experts_in_a_model_of_transformers():
    torchao = pytest.importorskip("torchao.quantization")
    moe, x = small("mixtral").model.layers[0].mlp, normal(1, 5, 64)
    for name, weight in list(moe.experts.named_parameters()):
        setattr(moe.experts, name, torch.nn.Parameter(torchao.Float8Tensor.from_hp(weight), False))
    torch.testing.assert_close(compiled(moe, **ONLY_EXPERTS)(x), moe(x), rtol=0.02, atol=0.1)
    assert applied("experts") == ["triton.experts"] * 2
    assert "float8_e4m3fn[4," in rocmfx.report().decisions[0].problem


def test_torchaos_int8_experts_have_a_zero_point_that_may_not_be_zero():
    torchao = pytest.importorskip("torchao.quantization")

    def spelling(m, x, ids, shares):
        first, second = (weight[ids.flatten()].dequantize() for weight in (m.w1, m.w2))
        y = s.swiglu(torch.bmm(first, x.repeat_interleave(K, 0)[..., None])[..., 0])
        return (torch.bmm(second, y[..., None]).view(len(x), K, -1) * shares[..., None]).sum(1)

    block, args = Block(spelling), routed()
    for name in ("w1", "w2"):
        held = torchao.Int8Tensor.from_hp(getattr(block, name), torchao.PerRow())
        setattr(block, name, torch.nn.Parameter(held, False))
    assert torch.equal(compiled(block)(*args), block(*args))
    assert ["zero point" in reason for reason in refused("experts")] == [True] * 2


def test_a_grouped_product_of_8_bit_rows_is_reported():
    def product(x, weight, ends):
        scales = x.new_ones(len(x), dtype=torch.float32), x.new_ones(E, 16, dtype=torch.float32)
        return torch._scaled_grouped_mm(x, weight.mT, *scales, ends, out_dtype=BF16)

    x, weight = normal(16, H).to(E4M3), normal(E, 16, H).to(E4M3)
    report = rocmfx.explain(product, x, weight, torch.arange(E).int(), target="gfx942")
    assert "its rows are 8-bit codes too" in report.decisions[0].reason
