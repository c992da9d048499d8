"""Ways to write attention that are taken, and near misses that are not."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from rocmfx import targets
from rocmfx.kernels.base import why_no_matrix_product
from tests.support import OUR_PROVIDERS, applied, check, compiled, gluon_or, normal, refused

FLASH = gluon_or("gluon.attention", "triton.attention")
PAGED = gluon_or("gluon.paged_attention", "triton.attention")

sdpa, INF = F.scaled_dot_product_attention, math.inf
B, H, L, S, D = 2, 4, 24, 40, 32
LOWEST = torch.finfo(torch.bfloat16).min


def operands(kv_heads=H):
    """Q, K and V with the strides that projections leave, a bias, and a mask that hides some."""
    q, k, v = (normal(B, n, h, D).transpose(1, 2) for n, h in ((L, H), *[(S, kv_heads)] * 2))
    mask = torch.rand(B, 1, L, S) < 0.7
    return q, k, v, normal(1, H, L, S), mask


def taken(function, *args, **options):
    check(function, *args, providers=OUR_PROVIDERS, **options)
    assert applied("attention") == [FLASH], refused("attention")


def folded(q, k, v, bias, mask):
    q, k, v = (x.reshape(B * H, -1, D) for x in (q, k, v))
    scores = torch.bmm(q, k.transpose(1, 2)).view(B, H, L, S) * 0.2 + bias
    out = torch.bmm(scores.view(B * H, L, S).softmax(-1), v)
    return out.view(B, H, L, D).permute(0, 2, 1, 3).reshape(B, L, H * D)


def alibi(q, k, v, bias, mask):
    slopes = bias[0, :, :1].repeat(B, 1, 1)
    scores = slopes.baddbmm(q.flatten(0, 1), k.flatten(0, 1).mT, beta=0.5, alpha=0.2)
    weights = F.softmax(scores.view(B, H, L, S).masked_fill(~mask, LOWEST), -1, dtype=torch.float32)
    return torch.bmm(weights.to(v.dtype).view(-1, L, S), v.flatten(0, 1))


def empty_addend(q, k, v, bias, mask):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    unused = q.new_full((B * H, L, S), math.nan)
    return torch.baddbmm(unused, q, k.mT, beta=0, alpha=0.2).softmax(-1) @ v


def windows(q, k, v, bias, mask):
    shifts = torch.where(mask[:, 0], 0, -100).to(q.dtype)
    q, k, v = (torch.cat([x, -x, x.flip(0)]) for x in (q, k, v))
    scores = (q * 0.2 @ k.mT + bias).view(-1, B, H, L, S) + shifts[None, :, None]
    return scores.view(-1, H, L, S).softmax(-1) @ v


def by_einsum(q, k, v, bias, mask):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    weights = (torch.einsum("bkhd,bqhd->bhqk", k, q) / 6).softmax(3)
    return torch.einsum("bkhe,bhqk->bqhe", v, weights).flatten(2)


def in_place(q, k, v, bias, mask):
    scores = q @ k.mT
    scores /= 6
    scores += bias
    return scores.masked_fill_(~mask, -INF).softmax(-1) @ v


def shifted(q, k, v, bias, mask):
    scores = q @ k.mT / 6
    return (scores - scores.amax(-1, keepdim=True).detach()).softmax(-1) @ v


def widened(q, k, v, bias, mask):
    wide = torch.promote_types(q.dtype, torch.float32)
    out = (q.to(wide) @ k.to(wide).mT / 6).softmax(-1) @ v.to(wide)
    return out.transpose(1, 2).flatten(2).to(q.dtype)


def literal_constants(q, k, v, bias, mask):
    scores = q @ k.mT / torch.full([], 6.0, dtype=q.dtype)
    return torch.where(mask, scores, torch.tensor(-1e4, dtype=q.dtype)).softmax(-1) @ v


def relative(q, k, v, bias, mask):
    by_position = (q @ v[0, 0].T).roll(1, -1)
    return ((by_position + q @ k.mT) / 8).softmax(-1) @ v


def weigh(scores, v):
    return scores.softmax(-1) @ v


SPELLINGS = {
    **{f.__name__: f for f in (folded, alibi, empty_addend, windows, by_einsum, in_place)},
    **{f.__name__: f for f in (shifted, widened, literal_constants, relative)},
    "sdpa": lambda q, k, v, b, m: sdpa(q, k, v),
    "sdpa_causal": lambda q, k, v, b, m: sdpa(q, k, v, is_causal=True, scale=0.3),
    "sdpa_mask": lambda q, k, v, b, m: sdpa(q, k, v, m).transpose(1, 2).flatten(2),
    "sdpa_bias": lambda q, k, v, b, m: sdpa(q, k, v, b[0, 0]),
    "sdpa_3d": lambda q, k, v, b, m: sdpa(q[0], k[0], v[0], b[0]),
    "sdpa_5d": lambda q, k, v, b, m: sdpa(*(x.unflatten(1, (2, 2)) for x in (q, k, v, b))),
    "sdpa_shared_keys": lambda q, k, v, b, m: sdpa(q, k[:1], v[:1]),
    "matrices": lambda q, k, v, b, m: weigh(q[0, 0] @ k[0, 0].t() / 6, v[0, 0]),
    "shared_queries": lambda q, k, v, b, m: weigh(q[0, 0] @ k.mT / 6, v),
    "shared_values": lambda q, k, v, b, m: weigh(q @ k.mT / 6, v[0, 0]),
    "scale_on_both": lambda q, k, v, b, m: weigh((q * 0.5) @ (k / 4).mT, v),
    "negative_scale": lambda q, k, v, b, m: weigh(b - 0.2 * (q @ k.mT), v),
    "scale_by_head": lambda q, k, v, b, m: weigh(q @ k.mT * (b[:, :, :1, :1] / 8), v),
    "divisor_in_a_tensor": lambda q, k, v, b, m: weigh(q @ k.mT / (b[0, 0, 0, 0] + 9) + b, v),
    "two_biases": lambda q, k, v, b, m: weigh(torch.add(q @ k.mT / 6 + b, b[0, 1], alpha=-2), v),
    "mask_then_scale": lambda q, k, v, b, m: weigh((q @ k.mT).masked_fill(m, -1e20) / 6, v),
    "fill_that_overflows": lambda q, k, v, b, m: weigh(
        (q @ k.mT / 12).masked_fill(m, LOWEST) * 2, v
    ),
    "mask_then_bias": lambda q, k, v, b, m: weigh(torch.where(m, -3.0, q @ k.mT / 6) + b, v),
    "filled_from_a_tensor": lambda q, k, v, b, m: weigh(torch.where(m, q @ k.mT / 6, b), v),
    "softcap": lambda q, k, v, b, m: weigh(torch.tanh(q @ k.mT / 6 / 2) * 2 + b, v),
    "idle_dropout": lambda q, k, v, b, m: F.dropout((q @ k.mT / 6).softmax(-1), 0.5, False) @ v,
    "ellipsis": lambda q, k, v, b, m: weigh(torch.einsum("...id,...jd", q, k) / 6, v),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling(name):
    taken(SPELLINGS[name], *operands())


@pytest.mark.parametrize("name", ["sdpa_mask", "softcap", "by_einsum"])
def test_one_graph_serves_every_length(name):
    run = compiled(SPELLINGS[name], dynamic=True, providers=OUR_PROVIDERS)
    for length, keys in ((23, 41), (70, 200), (5, 128)):
        q, k, v = (normal(3, n, H, D).transpose(1, 2) for n in (length, keys, keys))
        extras = normal(1, H, length, keys), torch.rand(3, 1, length, keys) < 0.7
        check(SPELLINGS[name], q, k, v, *extras, run=run)
    assert applied("attention") == [FLASH]


def test_folded_heads_with_symbolic_sizes():
    def attend(q, k, v, bias):
        batch, heads, length, _ = q.shape
        scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).view(batch, heads, length, -1)
        weights = (scores / 6 + bias).softmax(-1).view(batch * heads, length, -1)
        out = torch.bmm(weights, v.flatten(0, 1)).view(batch, heads, length, -1)
        out = out.transpose(1, 2)
        return out.reshape(*out.shape[:2], out.shape[2] * out.shape[3])

    run = compiled(attend, dynamic=True, providers=OUR_PROVIDERS)
    for batch, length in ((2, 23), (3, 50)):
        q, k, v = (normal(batch, length, H, D).transpose(1, 2) for _ in "qkv")
        check(attend, q, k, v, normal(batch, 1, length, length), run=run)
    assert applied("attention") == [FLASH]


def expanded(x):
    return x[:, :, None].expand(B, 2, 2, S, D).reshape(B, H, S, D)


def interleaved_before_the_transpose(x):
    return x.transpose(1, 2).repeat_interleave(2, dim=2).transpose(1, 2)


REPEATS = [expanded, lambda x: x.repeat_interleave(2, 1), interleaved_before_the_transpose]


@pytest.mark.parametrize("repeat", REPEATS)
@pytest.mark.parametrize("name", ["sdpa_mask", "folded"])
def test_repeated_heads_are_not_copied(name, repeat, problems):
    q, k, *rest = operands(kv_heads=2)
    taken(lambda q, k, v, b, m: SPELLINGS[name](q, repeat(k), repeat(v), b, m), q, k, *rest)
    assert (problems[-1].k.shape, problems[-1].k.stride()) == (k.shape, k.stride())
    assert (problems[-1].q.stride(), problems[-1].heads_inner) == (q.stride(), True)


def test_groups_kept_as_an_axis(problems):
    def attend(q, k, v, bias, mask):
        scores = torch.einsum("bngqd,bnkd->bngqk", q.unflatten(1, (2, 2)), k) / 6
        return scores.masked_fill(mask[:, None], -1e9).softmax(-1) @ v[:, :, None]

    taken(attend, *operands(kv_heads=2))
    assert (problems[-1].group, problems[-1].terms[0].tensor.shape) == (2, (B, 1, L, S))


def test_tiled_heads_are_not_taken_for_a_group(problems):
    q, k, v, *_ = operands(kv_heads=2)
    taken(lambda q, k, v: sdpa(q, k.repeat(1, 2, 1, 1), v.repeat_interleave(2, 1)), q, k, v)
    assert problems[-1].group == 1


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention_whose_weights_are_dropped(need_weights):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(H * D, H, dropout=0.1)

        def forward(self, x, memory, padding):
            return self.attention(x, memory, memory, padding, need_weights)[0]

    padding = torch.arange(S) >= torch.tensor([[S], [9]])
    inputs = normal(L, B, H * D), normal(S, B, H * D), padding
    taken(Model().eval().bfloat16(), *inputs, linear=False, merge_linears=False)


@pytest.mark.parametrize("page", [16, 64])
@pytest.mark.parametrize("target", ["gfx950", "gfx1250"])
def test_gathered_pages_are_read_in_place(target, page, problems):
    if reason := why_no_matrix_product(targets.named(target)):
        pytest.skip(reason)

    def attend(q, k_cache, v_cache, table, lengths):
        k, v = (cache[table].flatten(1, 2).transpose(1, 2) for cache in (k_cache, v_cache))
        mask = torch.arange(k.shape[2]) < lengths[:, None, None, None]
        return sdpa(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), mask)

    table = torch.tensor([[7, 0, 3, 5, 1], [2, 8, -1, -1, -1]])
    caches = normal(9, page, 2, D), normal(9, page, 2, D)
    lengths = torch.tensor([5 * page - 3, page + 1])
    check(attend, normal(B, H, 1, D), *caches, table, lengths, emulate=target)
    assert applied("attention") == [PAGED]
    assert problems[-1].k.shape == (9, 2, page, D)


@pytest.mark.parametrize(("batch", "kv_heads"), [(1, 2), (2, 1)])
def test_pages_with_heads_outermost_that_the_graph_writes_to(batch, kv_heads):
    def step(q, new, k_cache, v_cache, table):
        k_cache[table[:, -1], :, 0], v_cache[table[:, -1], :, 0] = new, -new
        k, v = (
            x[table].transpose(1, 2).reshape(batch, kv_heads, -1, D) for x in (k_cache, v_cache)
        )
        return sdpa(q, k, v, enable_gqa=True)

    caches = [normal(7, kv_heads, 32, D) for _ in "kv"]
    table = torch.randperm(7, dtype=torch.int32)[: 3 * batch].view(batch, 3)
    check(step, normal(batch, H, 2, D), normal(batch, kv_heads, D), *caches, table)
    assert applied("attention") == [PAGED]


def test_layers_share_one_summary(launches):
    def layers(q, k, v, mask):
        for _ in range(3):
            q = sdpa(q, k, v, mask[:, :, :, : k.shape[2]])
        return q

    q, k, v = (normal(1, 2, 300, D) for _ in "qkv")
    check(layers, q, k, v, torch.ones(1, 1, 300, 300, dtype=torch.bool).tril())
    assert launches == ["_survey", "_route", *["_attention"] * 3]


def test_rows_hidden_throughout_keep_the_meaning_of_each_spelling():
    def both(q, k, v, bias):
        return sdpa(q, k, v, bias), weigh(q @ k.mT / 6 + bias, v)

    q, k, v, bias, _ = operands()
    bias[:, :, 0], bias[:, :, 1] = -INF, LOWEST
    by_sdpa, by_hand = compiled(both)(q, k, v, bias)
    assert len(applied("attention")) == 2
    assert not by_sdpa[:, :, 0].any() and by_hand[:, :, 0].isnan().all()
    for out in (by_sdpa, by_hand):
        torch.testing.assert_close(out[:, :, 1], v.mean(2))
        assert out[:, :, 1:].isfinite().all()


@pytest.mark.parametrize("where", ["inside", "outside", "nowhere"])
def test_autocast_alone_narrows_a_mask(where):
    def attend(q, k, v, mask):
        with torch.autocast("cpu") if where == "inside" else contextlib.nullcontext():
            return sdpa(q, k, v, mask)

    args = *operands()[:3], torch.full((L, S), torch.finfo(torch.float32).min).triu(1)
    args[3][0] = torch.finfo(torch.float32).min
    with torch.autocast("cpu", enabled=where == "outside"):
        got, eager = compiled(attend, providers=OUR_PROVIDERS)(*args), attend(*args)
    assert applied("attention") and got[:, :, 0].any() == (where == "nowhere")
    torch.testing.assert_close(got, eager, atol=0.02, rtol=0)


def twice_used(q, k, v, bias, mask):
    scores = q @ k.mT / 6
    return weigh(scores + bias, v), scores.amax(-1)


def returned(q, k, v, bias, mask):
    weights = (q @ k.mT / 6).softmax(-1)
    return weights @ v, weights


NEAR_MISSES = {
    "over axis -2": lambda q, k, v, b, m: (q @ k.mT).softmax(-2) @ v,
    "permute moves the axes": lambda q, k, v, b, m: weigh((q @ k.mT).permute(0, 2, 1, 3), v[0, 0]),
    "pass through mT": lambda q, k, v, b, m: (q @ k.mT).softmax(-1).mT @ q,
    "does not sum the probabilities": lambda q, k, v, b, m: q.mT @ (q @ k.mT).softmax(-1),
    "call model.eval()": lambda q, k, v, b, m: F.dropout((q @ k.mT).softmax(-1), 0.5) @ v,
    "dropout_p=0.25": lambda q, k, v, b, m: sdpa(q, k, v, dropout_p=0.25),
    "scores are also used by amax": twice_used,
    "probabilities are also returned": returned,
    "scores pass through relu": lambda q, k, v, b, m: weigh((q @ k.mT).relu(), v),
    "probabilities pass through mul": lambda q, k, v, b, m: (q @ k.mT).softmax(-1) * b @ v,
    "tanh comes after": lambda q, k, v, b, m: weigh((q @ k.mT + b).tanh(), v),
    "from key to key": lambda q, k, v, b, m: weigh(q @ k.mT * b, v),
    "the dtype is fp32": lambda q, k, v, b, m: weigh(q.float() @ k.float().mT, v.float()),
    "the head size is 288": lambda q, k, v, b, m: sdpa(q, k, v.repeat(1, 1, 1, 9)),
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_near_miss(reason):
    function, args = NEAR_MISSES[reason], operands()
    results = []
    for run in (function, compiled(function, providers=OUR_PROVIDERS)):
        torch.manual_seed(1)
        results.append(run(*args))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert not applied("attention")
    (given,) = refused("attention")
    assert reason in given


def test_a_softmax_that_is_not_attention_is_passed_by():
    compiled(lambda x, w: (x @ w).softmax(-1).topk(2))(normal(L, D), normal(D, 8))
    assert not applied("attention") + refused("attention")


def test_inductor_compiles_the_rewritten_graph():
    def both(q, k, v, mask):
        return sdpa(sdpa(q, k, v, mask), k, v).transpose(1, 2).flatten(2)

    q, k, v = (normal(1, n, 2, D).transpose(1, 2) for n in (L, 200, 200))
    check(both, q, k, v, torch.arange(200)[None] < 70, with_inductor=True, providers=OUR_PROVIDERS)
    assert applied("attention") == [FLASH] * 2
