"""Inputs of the kinds that broke other rewriters, through Inductor, with float64 answers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rocmfx
from rocmfx.kernels.experts.triton_kernel import why_too_old
from tests.support import applied, normal, skip_without_row_scales

sdpa = F.scaled_dot_product_attention
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WAYS = {
    "default": ({}, False),
    "forced": ({"select": "force", "emulate": "gfx942"}, False),
    "dynamic": ({"select": "force", "emulate": "gfx950"}, True),
}


@pytest.fixture(params=WAYS)
def run(request):
    options, dynamic = WAYS[request.param]

    def run(function):
        return torch.compile(
            function, backend="rocmfx", options=options | {"strict": True}, dynamic=dynamic
        )

    run.is_forced = bool(options)
    with torch.device(DEVICE):
        yield run


def r(*shape):
    return normal(*shape, device=DEVICE)


def qkv(queries=24, keys=40):
    return r(2, 4, queries, 64), r(2, 4, keys, 64), r(2, 4, keys, 64)


def attend(q, k, v, scale=1 / 8, bias=0.0, axis=-1):
    return (q.double() @ k.double().mT * scale + bias).softmax(axis) @ v.double()


def project(x, weight, bias=None):
    return F.linear(x.double(), weight.double(), None if bias is None else bias.double())


def assert_near(got, truth, dtype=torch.bfloat16):
    assert (got.shape, got.dtype) == (truth.shape, dtype)
    assert (got.double() - truth).norm() <= 0.02 * truth.norm()


def heads_first(x):
    return x.permute(0, 2, 1, 3)


def test_the_models_own_divisor_is_kept_as_a_number_or_a_tensor(run):
    def attention(q, k, v, mask, divisor):
        return (heads_first(q) @ heads_first(k).mT / divisor + mask).softmax(-1) @ heads_first(v)

    (q, k, v), mask = qkv(), r(24, 40)
    stored = [heads_first(x).contiguous() for x in (q, k, v)]
    for divisor in (20.0, torch.tensor(20.0)):
        assert_near(run(attention)(*stored, mask, divisor), attend(q, k, v, 1 / 20, mask))


def test_a_key_permutation_that_also_moves_the_heads(run):
    def attention(q, k, v):
        return (heads_first(q) @ k.permute(0, 2, 3, 1) * 0.125).softmax(-1) @ heads_first(v)

    stored = [r(2, 8, 8, 64) for _ in "qkv"]  # as many heads as tokens, so no shape gives it away
    assert_near(run(attention)(*stored), attend(*map(heads_first, stored)))


def test_a_softmax_over_the_queries(run):
    q, k, v = qkv()
    assert_near(
        run(lambda q, k, v: (q @ k.mT / 8).softmax(-2) @ v)(q, k, v), attend(q, k, v, axis=-2)
    )
    assert not applied("attention")


def test_five_axes_then_a_linear(run):
    def model(q, k, v, weight, bias):
        return F.linear(((q @ k.mT / 8).softmax(-1) @ v).view(8, 24, 64), weight, bias)

    operands, layer = [x.unflatten(1, (2, 2)) for x in qkv()], (r(32, 64), r(32))
    assert_near(run(model)(*operands, *layer), project(attend(*operands).view(8, 24, 64), *layer))


def test_dropout_is_dropped_only_when_inactive(run):
    attention, operands = (
        run(lambda q, k, v, on: F.dropout((q @ k.mT / 8).softmax(-1), 0.5, on) @ v),
        qkv(),
    )
    assert_near(attention(*operands, False), attend(*operands))
    assert not torch.equal(attention(*operands, True), attention(*operands, True))
    assert len(applied("attention")) == 1 or not run.is_forced


def test_the_default_scale_follows_the_head_size(run):
    attention = run(lambda q, k, v: sdpa(q, k, v))
    for queries, size in ((24, 64), (37, 128), (1, 32)):
        q, k, v = r(2, 4, queries, size), r(2, 4, 40, size), r(2, 4, 40, size)
        assert_near(attention(q, k, v), attend(q, k, v, size**-0.5))


def test_the_causal_triangle_starts_at_the_top_left(run):
    attention = run(lambda q, k, v: sdpa(q, k, v, is_causal=True))
    for lengths in ((24, 40), (40, 24), (1, 40)):
        operands = qkv(*lengths)
        assert_near(
            attention(*operands), attend(*operands, bias=torch.full(lengths, -torch.inf).triu(1))
        )


def test_fully_masked_rows(run):
    (q, k, v), mask = qkv(), torch.zeros(24, 40, dtype=torch.bfloat16)
    mask[0], mask[1] = -torch.inf, -1e30
    truth = attend(q, k, v)
    truth[:, :, 0], truth[:, :, 1] = 0, v.double().mean(2)
    assert_near(run(lambda q, k, v, mask: sdpa(q, k, v, mask))(q, k, v, mask), truth)


def test_a_padding_mask_is_never_dropped(run, aiter):
    operands, mask = qkv(), torch.arange(40) < torch.tensor([40, 7]).view(2, 1, 1, 1)
    truth = attend(*operands, bias=torch.where(mask, 0, -torch.inf))
    assert_near(run(lambda q, k, v, mask: sdpa(q, k, v, attn_mask=mask))(*operands, mask), truth)


def test_offsets_past_32_bits(run):
    q = torch.empty(2**31 + 64, dtype=torch.bfloat16).as_strided((1, 1, 3, 64), (0, 0, 2**30, 1))
    k, v = r(1, 1, 3, 64), r(1, 1, 3, 64)
    q.copy_(r(1, 1, 3, 64))
    assert_near(run(lambda q, k, v: sdpa(q, k, v))(q, k, v), attend(q, k, v))


def test_alpha_beta_and_a_wider_addend(run):
    x, weight, bias = r(24, 64), r(32, 64), r(32)
    got = run(lambda x, w, b: torch.addmm(b, x, w.T, alpha=0.25, beta=3).relu())(x, weight, bias)
    assert_near(got, (project(x, weight) / 4 + 3 * bias.double()).relu())
    got = run(lambda x, w, b: F.linear(x, w) + b)(x, weight, bias.float())
    assert_near(got, project(x, weight, bias), torch.float32)


def test_sizes_off_the_tile_and_an_empty_batch(run):
    for n, k in ((32, 2048), (24, 64), (32, 72)):
        torch.compiler.reset()
        layer = nn.Linear(k, n, dtype=torch.bfloat16)
        for rows in (1, 300, 0):
            x = r(rows, k)
            assert_near(run(layer)(x), project(x, layer.weight, layer.bias))


def test_reloading_and_merging_adapters(run):
    layer, x = nn.Linear(128, 64, dtype=torch.bfloat16), r(24, 128)
    model = run(layer)
    model(x)
    for assign in (False, True):
        weight, bias = r(64, 128), r(64)
        layer.load_state_dict({"weight": weight.clone(), "bias": bias}, assign=assign)
        assert_near(model(x), project(x, weight, bias))
    first, second = (r(64, 4) @ r(4, 128) for _ in range(2))
    for adapter in (first, second, first):
        layer.weight.data.copy_(weight + adapter)
        assert_near(model(x), project(x, weight + adapter, bias))


def round_trip(x):
    return rocmfx.dequantize_mxfp4(*rocmfx.quantize_mxfp4(x), x.dtype)


def test_fp4_ties_go_to_even_and_nan_takes_its_block(run):
    x = torch.full((2, 64), 6.0, dtype=torch.bfloat16)
    x[0, 1:9] = torch.tensor([0.25, 0.75, -1.25, 1.75, 2.5, 3.5, -5, 0.2578125])
    x[1, 5] = torch.nan
    y = run(round_trip)(x)
    assert y[0, :9].tolist() == [6, 0, 1, -1, 2, 2, 4, -4, 0.5]
    assert y[1, :32].isnan().all() and (y[1, 32:] == 6).all()


def test_a_partial_fp4_block_is_an_error_that_names_k(run):
    with pytest.raises(Exception, match="K=40"):
        run(round_trip)(r(2, 40))


def test_a_grouped_convolution_with_stride_padding_and_dilation(run):
    x, weight = r(2, 16, 11, 14), r(32, 4, 3, 2)
    geometry = {"stride": (2, 1), "padding": (1, 3), "dilation": (2, 3)}
    groups = zip(x.double().chunk(4, 1), weight.double().chunk(4))
    truth = torch.cat([F.conv2d(*group, **geometry) for group in groups], 1)
    assert_near(run(lambda x, w: F.conv2d(x, w, groups=4, **geometry))(x, weight), truth)
    assert applied("grouped_conv") or not run.is_forced


def test_sentinel_and_repeated_ids(run):
    def mix(x, weights, ids, shares):
        rows = (weights[ids.clamp(0, 3)] @ x[:, None, :, None])[..., 0] * shares[..., None]
        return torch.where(((ids >= 0) & (ids < 4))[..., None], rows, 0).sum(1)

    x, weights, shares = r(5, 64), r(4, 32, 64), r(5, 2)
    ids = torch.tensor([[3, 0], [0, 0], [4, -1], [-1, 3], [3, 3]])
    weights[1:3] = torch.nan
    y = run(mix)(x, weights, ids, shares)
    assert_near(y, mix(x.double(), weights.double(), ids, shares.double()))
    assert not y[2].any() and (applied("experts") or not run.is_forced or why_too_old())


def test_a_grouped_product_with_empty_experts_and_unused_rows(run):
    def multiply(x, weights, ends):
        is_unused = torch.arange(len(x))[:, None] >= ends[-1]
        return torch._grouped_mm(x, weights.mT, ends).masked_fill(is_unused, 0)

    x, weights, ends = r(24, 64), r(4, 32, 64), torch.tensor([0, 7, 7, 18], dtype=torch.int32)
    x[18:] = weights[0] = weights[2] = torch.nan
    truth = torch.cat([project(x[:7], weights[1]), project(x[7:18], weights[3])])
    compiled = run(multiply)
    assert_near(compiled(x, weights, ends), F.pad(truth, (0, 0, 0, 6)))
    assert not compiled(x, weights, ends * 0).any()
    assert applied("experts") or not run.is_forced or why_too_old()


@pytest.mark.parametrize(
    ("format", "with_nan"), [(torch.float8_e4m3fn, [3, 7]), (torch.float8_e4m3fnuz, [4])]
)
def test_the_byte_0x80_is_zero_in_one_format_and_nan_in_the_other(run, format, with_nan):
    codes, x = torch.arange(256).to(torch.uint8).view(8, 32).view(format), torch.eye(32).bfloat16()
    y = run(lambda x, w, s: F.linear(x, w.to(x.dtype) * s))(x, codes, torch.tensor(0.5)).T
    is_spoilt = y.isnan().any(1)
    assert is_spoilt.nonzero().flatten().tolist() == with_nan
    assert torch.equal(y[~is_spoilt], codes.bfloat16()[~is_spoilt] / 2)
    assert applied("linear_8bit") or not run.is_forced


def test_rows_of_zeros_and_values_that_saturate(run):
    def rounded(matrix):
        scales = matrix.float().abs().amax(1, keepdim=True).clamp(1e-12, 100) / 448
        return (matrix.float() / scales).clamp(-448, 448).to(torch.float8_e4m3fn), scales

    def product(x, weight):
        (left, of_left), (right, of_right) = rounded(x), rounded(weight)
        return torch._scaled_mm(left, right.T, of_left, of_right.T, out_dtype=x.dtype)

    if DEVICE == "cpu":
        skip_without_row_scales()
    x, weight = r(16, 64), r(32, 64)
    x[0] = weight[9] = 0
    x[1, 3] = -5e4
    y = run(product)(x, weight)
    truth = project(*(codes.double() * scales for codes, scales in map(rounded, (x, weight))))
    assert_near(y[1], truth[1])
    assert_near(y[2:], truth[2:])
    assert not y[0].any() and not y[:, 9].any() and (applied("linear_8bit") or not run.is_forced)
