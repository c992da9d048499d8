"""`flash_attn_func`, against a stand-in that keeps aiter's conventions."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import rocmfx
from rocmfx import targets
from rocmfx.kernels.attention import aiter_kernel
from rocmfx.problems.attention import Attention, MaskOp, Term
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


@pytest.mark.parametrize(
    ("n_queries", "kv_heads", "size_v", "is_taken"),
    [(1, 2, 16, False), (2, 2, 16, True), (1, 4, 16, True), (1, 2, 32, True)],
)
def test_one_query_with_gqa_needs_one_head_size(aiter, n_queries, kv_heads, size_v, is_taken):
    q, k, v = operands(n_queries, kv_heads=kv_heads)
    check(lambda q, k, v: sdpa(q, k, v, enable_gqa=True), q, k, v[..., :size_v])
    assert (applied("attention") == [AITER]) == is_taken
    assert is_taken or "one head size, not 32 and 16" in rocmfx.report().decisions[0].reason


@pytest.mark.parametrize(("n_keys", "is_taken"), [(2**22 - 1, True), (2**22, False)])
def test_operands_of_4_gib_are_refused(aiter, n_keys, is_taken):
    q, k = (torch.empty(1, 4, n, 128, dtype=torch.half, device="meta") for n in (64, n_keys))
    options = {"select": "force", "providers": "aiter"}
    report = rocmfx.explain(lambda q, k: sdpa(q, k, k), q, k, target="gfx942", options=options)
    assert applied("attention", report) == [AITER] * is_taken
    if not is_taken:
        assert "4 GiB" in refused("attention", report)[0]
        with pytest.raises(ValueError, match="4 GiB"):  # as when a dynamic size has grown
            aiter_kernel._attend.__wrapped__(q, k, k, None, None, False)


@pytest.mark.parametrize("architecture", ["gfx942", "gfx950", "gfx1250"])
def test_the_probes_build_every_module_that_the_site_does(aiter, monkeypatch, architecture):
    def modules(problems):
        for problem in problems:
            q, k, v = (x.transpose(1, 2) for x in (problem.q, problem.k, problem.v))
            if problem.causal:
                k, v = k[:, : q.shape[1]], v[:, : q.shape[1]]
            bias = problem.terms[0].tensor if problem.terms else None
            yield aiter.ops.mha._module(q, v, problem.causal, bias)

    monkeypatch.setenv("GPU_ARCHS", architecture)
    kernel, target, meta = aiter_kernel.AiterAttention(), targets.named(architecture), "meta"
    seen = set()
    for dtype, sizes, lengths, causal, has_bias in itertools.product(
        (torch.bfloat16, torch.float16),
        ((60, 60), (64, 64), (128, 128), (192, 128)),
        ((1, 1), (1, 4096), (2, 300), (128, 1217), (129, 129), (1217, 1217), (32768, 32768)),
        (False, True),
        (False, True),
    ):
        shapes = (lengths[0], sizes[0]), (lengths[1], sizes[0]), (lengths[1], sizes[1]), lengths
        q, k, v, bias = (torch.empty(1, 2, *shape, dtype=dtype, device=meta) for shape in shapes)
        terms = (Term(MaskOp.ADD, bias[:, :1], 1.0),) * has_bias
        site = Attention(q, k, v, terms=terms, causal=causal)
        probed = [x for each in kernel.variants(site, target, False) for x, _ in each.cases(meta)]
        (own,) = modules([site])
        assert own in modules(probed)
        seen.add(own)
    assert len(seen) >= 9  # all eight of CK's, and this target's own


def test_dynamic_lengths_reach_no_module_that_was_not_probed(aiter_with, forked_probes):
    log, run = aiter_with(), compiled(lambda q, k, v: sdpa(q, k, v), dynamic=True)
    for n_queries in (200, 24):
        check(sdpa, *operands(n_queries, size=128), run=run)
    assert applied("attention") == [AITER]
    assert log.here() == ["import", "build mha_assembly", "build mha_ck_bf16"]
    assert log.unprobed() == []


def test_a_variant_that_fails_costs_only_the_sites_that_can_reach_it(aiter_with, forked_probes):
    def kernel(n_queries, **options):
        torch.compiler.reset()
        rocmfx.reset()
        check(lambda q, k, v: sdpa(q, k, v), *operands(n_queries, size=128), **options)
        return applied("attention")[0]

    aiter_with("import os\njit.build = lambda module: module == 'mha_assembly' and os._exit(1)")
    assert kernel(24, dynamic=True) == "gluon.attention"
    assert "for bf16, heads of 128, over 128 queries: " in rocmfx.report().decisions[0].reason
    assert not rocmfx.report().notes
    assert (kernel(200), kernel(24)) == ("gluon.attention", AITER)
    assert len(forked_probes) == 2
