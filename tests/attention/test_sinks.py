"""Ways to join a sink to the scores that are taken, and near misses that are not."""

import math

import pytest
import torch
import torch.nn.functional as F

from rocmfx import targets
from rocmfx.kernels.attention.aten_kernel import Sdpa
from rocmfx.kernels.attention.examples import random_problem, with_sinks
from tests.support import OUR_PROVIDERS, applied, check, compiled, gluon_or, normal, refused

FLASH = gluon_or("gluon.attention", "triton.attention")
B, H, L, S, D = 2, 4, 24, 40, 32


def operands(n_queries=L, n_keys=S, kv_heads=H):
    """Q, K, V, and sinks that take about half of the weight."""
    shapes = (n_queries, H), *[(n_keys, kv_heads)] * 2
    q, k, v = (normal(B, n, heads, D).transpose(1, 2) for n, heads in shapes)
    return q, k, v, normal(H) + math.log(n_keys)


def column(sinks, q):
    return sinks.view(1, -1, 1, 1).expand(*q.shape[:3], 1)


def last(q, k, sinks):
    return torch.cat([q @ k.mT / 6, column(sinks, q)], -1)


def first(q, k, sinks):
    return torch.cat([column(sinks, q), q @ k.mT / 6], 3)


def less(scores, peak):
    return (scores - peak(scores)).softmax(-1)


def windowed(q, k, v, sinks):
    k, v = (x.repeat_interleave(H // x.shape[1], 1) for x in (k, v))
    behind = torch.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None] - torch.arange(k.shape[2])
    scores = (q @ k.mT / 6).masked_fill((behind < 0) | (behind >= 30), -math.inf)
    scores = torch.cat([scores, column(sinks, q)], -1)
    weights = less(scores, lambda x: x.max(-1, keepdim=True).values)[..., :-1]
    return (F.dropout(weights, 0.1, False).to(v.dtype) @ v).transpose(1, 2).contiguous()


def wide_sinks(q, k, v, sinks):
    sinks = sinks.to(torch.promote_types(sinks.dtype, torch.float32))
    return last(q, k, sinks).softmax(-1).to(v.dtype)[..., :-1] @ v


def heads_in_the_batch(q, k, v, sinks):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).view(B, H, L, S) / 6
    weights = torch.cat([scores, column(sinks, q)], -1).view(B * H, L, S + 1).softmax(-1)
    return torch.bmm(weights[:, :, :S], v.flatten(0, 1))


def a_key_with_no_value(q, k, v, sinks):
    scores = torch.cat([q @ k[:, :, :1].mT, q @ k[:, :, 1:].mT], -1) / 6
    return scores.softmax(-1)[..., 1:] @ v[:, :, 1:]


SPELLINGS = {
    **{f.__name__: f for f in (windowed, wide_sinks, heads_in_the_batch, a_key_with_no_value)},
    "last": lambda q, k, v, s: last(q, k, s).softmax(-1)[..., :-1] @ v,
    "first": lambda q, k, v, s: first(q, k, s).softmax(-1)[..., 1:] @ v,
    "from_the_end": lambda q, k, v, s: first(q, k, s).softmax(-1)[..., -k.shape[2] :] @ v,
    "narrow": lambda q, k, v, s: last(q, k, s).softmax(-1).narrow(-1, 0, S) @ v,
    "split": lambda q, k, v, s: first(q, k, s).softmax(-1).split([1, S], -1)[1] @ v,
    "max": lambda q, k, v, s: less(last(q, k, s), lambda x: x.max(3, True)[0])[..., :S] @ v,
    "amax": lambda q, k, v, s: less(first(q, k, s), lambda x: x.amax(-1, True))[..., 1:] @ v,
    "scaled_with_the_scores": lambda q, k, v, s: (last(q, k, s) * 0.7).softmax(-1)[..., :-1] @ v,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling(name, problems):
    check(SPELLINGS[name], *operands(), providers=OUR_PROVIDERS)
    assert applied("attention") == [FLASH], refused("attention")
    assert problems[-1].sinks is not None


@pytest.mark.parametrize("name", ["last", "first"])
def test_one_key_is_not_taken_for_the_sink(name):
    check(SPELLINGS[name], *operands(n_keys=1), providers=OUR_PROVIDERS)
    assert applied("attention") == [FLASH]


def test_a_shift_by_max_needs_no_sink():
    def attend(q, k, v):
        return less(q @ k.mT / 6, lambda x: x.max(-1, keepdim=True)[0]) @ v

    check(attend, *operands()[:3], providers=OUR_PROVIDERS)
    assert applied("attention") == [FLASH]


@pytest.mark.parametrize(
    ("name", "lengths"),
    [("windowed", [(23, 41), (70, 200)]), ("from_the_end", [(1, 41), (1, 600)])],
)
def test_one_graph_serves_every_length(name, lengths):
    run = compiled(SPELLINGS[name], dynamic=True, providers=OUR_PROVIDERS)
    for each in lengths:
        check(SPELLINGS[name], *operands(*each), run=run)
    assert applied("attention") == [FLASH]


def test_decoding_with_grouped_heads(problems, launches):
    check(windowed, *operands(1, 600, kv_heads=2))
    assert (problems[-1].group, problems[-1].sinks.shape) == (2, (1, H, 1, 1))
    assert launches[-2:] == ["_attention", "_merge"]


def sinks_weight_is_used(q, k, v, sinks):
    weights = last(q, k, sinks).softmax(-1)
    return weights[..., :-1] @ v, weights[..., -1]


def best_key_is_used(q, k, v, sinks):
    scores = last(q, k, sinks)
    peak, best = scores.max(-1, keepdim=True)
    return (scores - peak).softmax(-1)[..., :-1] @ v, best


def two_sinks(q, k, v, sinks):
    return torch.cat([last(q, k, sinks), column(sinks, q)], -1).softmax(-1)[..., :-2] @ v


def shifted_without_the_sink(q, k, v, sinks):
    scores = q @ k.mT / 6
    scores = torch.cat([scores - scores.amax(-1, keepdim=True), column(sinks, q)], -1)
    return scores.softmax(-1)[..., :-1] @ v


NEAR_MISSES = {
    "does not drop just the sink": lambda q, k, v, s: last(q, k, s).softmax(-1)[..., 1:] @ v,
    "drop just the sink": lambda q, k, v, s: last(q, k, s).softmax(-1)[..., :-2] @ v[:, :, 1:],
    "not sliced away": lambda q, k, v, s: (
        last(q, k, s).softmax(-1) @ F.pad(v, (0, 0, 0, 1), value=1)
    ),
    "tanh acts on its sink too": lambda q, k, v, s: last(q, k, s).tanh().softmax(-1)[..., :-1] @ v,
    "axis that is not the keys": lambda q, k, v, s: (
        torch.cat([q @ k.mT, k @ k.mT], 2).softmax(-1) @ v
    ),
    "probabilities pass through slice": lambda q, k, v, s: (
        (q @ k.mT).softmax(-1)[..., 1:] @ v[:, :, 1:]
    ),
    "more than the one column": two_sinks,
    "probabilities are also used by select": sinks_weight_is_used,
    "scores are also used by max": best_key_is_used,
    "scores are also used by amax": shifted_without_the_sink,
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_near_miss(reason):
    function, args = NEAR_MISSES[reason], operands()
    torch.testing.assert_close(compiled(function)(*args), function(*args), rtol=0, atol=0)
    assert not applied("attention")
    (given,) = refused("attention")
    assert reason in given


def test_aiter_and_sdpa_decline_sinks(aiter):
    check(SPELLINGS["last"], *operands(), providers=["aiter"])
    assert "would ignore the sinks" in refused("attention")[0]
    problem = with_sinks(random_problem("meta", 1, (2, 2), (L, S), D))
    assert Sdpa().refusal(problem, targets.named("sm_90")) == "SDPA takes no sinks"
