"""`flash_attn_func`, against a stand-in that keeps aiter's conventions."""

import math

import pytest
import torch
import torch.nn.functional as F

import rocmfx
from tests.support import applied, check, compiled, normal, refused

sdpa, AITER = F.scaled_dot_product_attention, "aiter.flash_attn_func"


def operands(n_queries=24, n_keys=40, kv_heads=4, size=32, dtype=torch.bfloat16):
    shapes = (n_queries, 4), (n_keys, kv_heads), (n_keys, kv_heads)
    return [normal(2, *shape, size, dtype=dtype).transpose(1, 2) for shape in shapes]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_it_gets_views_and_unrepeated_heads(aiter, dtype):
    def attend(q, k, v):
        return sdpa(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), scale=0.3)

    args = operands(kv_heads=2, size=20, dtype=dtype)
    check(attend, *args)
    assert applied("attention") == [AITER]
    for received, given in zip(aiter.ops.mha.received[-1], args):
        assert (received.data_ptr(), received.shape[2]) == (given.data_ptr(), given.shape[1])


@pytest.mark.parametrize(
    ("n_queries", "n_keys", "kernel"),
    [(24, 24, AITER), (24, 40, AITER), (1, 40, AITER), (40, 24, "gluon.attention")],
)
def test_causal_stays_top_left(aiter, n_queries, n_keys, kernel):
    check(lambda q, k, v: sdpa(q, k, v, is_causal=True), *operands(n_queries, n_keys))
    assert applied("attention") == [kernel]


@pytest.mark.parametrize(
    "mask",
    [lambda: normal(24, 40), lambda: normal(1, 1, 1, 40), lambda: torch.rand(24, 40) < 0.6],
)
def test_a_shared_mask_becomes_its_bias(aiter, mask):
    check(lambda q, k, v, mask: sdpa(q, k, v, mask), *operands(), mask())
    assert applied("attention") == [AITER]


def test_rows_hidden_throughout_keep_their_meaning(aiter):
    def both(q, k, v, bias):
        return sdpa(q, k, v, bias), (q @ k.mT / 6 + bias).softmax(-1) @ v

    (q, k, v), bias = operands(), normal(24, 40)
    bias[0], bias[1] = -math.inf, torch.finfo(torch.bfloat16).min
    by_sdpa, by_hand = compiled(both)(q, k, v, bias)
    assert applied("attention") == [AITER] * 2
    assert not by_sdpa[:, :, 0].any() and by_hand[:, :, 0].isnan().all()
    for out in (by_sdpa, by_hand):
        torch.testing.assert_close(out[:, :, 1], v.mean(2))


UNSERVED = {
    "all batches and heads share": lambda q, k, v, b: sdpa(q, k, v, b[:, None, None, 0] > 0),
    "the bias is fp32": lambda q, k, v, b: sdpa(q, k, v, b[0].float()),
    "no soft-capping": lambda q, k, v, b: (q @ k.mT).tanh().softmax(-1) @ v,
    "cannot replace scores by -9": lambda q, k, v, b: (
        (q @ k.mT).masked_fill(b[0] > 0, -9).softmax(-1) @ v
    ),
}


@pytest.mark.parametrize("reason", UNSERVED)
def test_what_it_cannot_express_is_refused(aiter, reason):
    compiled(UNSERVED[reason], providers=["aiter"])(*operands(), normal(2, 24, 40))
    assert reason in refused("attention")[0]
    assert not aiter.calls


def test_gfx90a_needs_the_check_on_a_gpu(aiter):
    check(lambda q, k, v: sdpa(q, k, v), *operands(), emulate="gfx90a")
    assert applied("attention") == ["triton.attention"]
    assert 'unconfirmed on gfx90a: select="measure"' in rocmfx.report().decisions[0].reason


def test_without_ck_our_kernel_serves(monkeypatch, request):
    monkeypatch.setenv("ENABLE_CK", "0")
    aiter = request.getfixturevalue("aiter")
    check(lambda q, k, v, mask: sdpa(q, k, v, mask), *operands(), normal(24, 40))
    assert (applied("attention"), aiter.calls) == (["gluon.attention"], [])
    assert "without CK" in rocmfx.report().decisions[0].reason
