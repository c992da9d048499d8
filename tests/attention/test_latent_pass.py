"""Ways to write latent attention whose projection is folded, and near misses where it is not."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import rocmfx
from tests.support import applied, check, compiled, gluon_or, normal, refused

sdpa = F.scaled_dot_product_attention
LATENT, FLASH = "triton.latent_attention", gluon_or("gluon.attention", "triton.attention")
ONLY_ATTENTION = {"linear": False, "merge_linears": False, "providers": ["gluon", "triton"]}
H, C, D, R, DV = 4, 48, 16, 8, 32


def operands(n_queries=2, n_keys=37, batch=3, dtype=torch.bfloat16):
    """Q, the latents, the rotary keys, the projection's weight, and a mask."""
    shapes = (batch, H, n_queries, D + R), (batch, 1, n_keys, C), (batch, 1, n_keys, R)
    mask = (torch.rand(batch, 1, n_queries, n_keys) < 0.7).index_fill(3, torch.tensor(0), True)
    weight = normal(H * (D + DV), C, dtype=dtype) / C**0.5
    return *(normal(*shape, dtype=dtype) for shape in shapes), weight, mask


def by_head(projected):
    return projected[:, 0].unflatten(-1, (H, -1)).transpose(1, 2)


def expanded(latents, weight, bias=None):
    return by_head(F.linear(latents, weight, bias)).split([D, DV], -1)


def joined(k, rotary):
    return torch.cat([k, rotary.expand(-1, H, -1, -1)], -1)


def keys_and_values(latents, rotary, weight, bias=None):
    k, v = expanded(latents, weight, bias)
    return joined(k, rotary), v


def by_cat(q, latents, rotary, weight, mask):
    return sdpa(q, *keys_and_values(latents, rotary, weight), mask)


def by_copies(q, latents, rotary, weight, mask):
    k, v = expanded(latents, weight)
    keys = k.new_empty(*k.shape[:3], D + R)
    keys[:, :, :, D:] = rotary
    keys[..., :D].copy_(k)
    return sdpa(q, keys, v, mask, scale=0.3).transpose(1, 2).flatten(2)


def by_hand(q, latents, rotary, weight, mask):
    k, v = keys_and_values(latents, rotary, weight)
    scores = (q @ (k.mT * 0.5) / 3).masked_fill(~mask, -math.inf)
    return torch.einsum("bhqk,bhkd->bqhd", scores.softmax(-1), v.contiguous())


def rotary_first(q, latents, rotary, weight, mask):
    k, v = expanded(latents, weight)
    return sdpa(q, torch.cat([rotary.repeat(1, H, 1, 1), k], 3), v, is_causal=True)


def no_rotary(q, latents, rotary, weight, mask):
    return sdpa(q[..., :D], *expanded(latents, weight), mask)


def values_first(q, latents, rotary, weight, mask):
    both = by_head(F.linear(latents, weight))
    return sdpa(q, joined(both[..., DV:], rotary), both[..., :DV], mask)


def all_keys_then_all_values(q, latents, rotary, weight, mask):
    k, v = map(by_head, F.linear(latents, weight).split([H * D, H * DV], -1))
    return sdpa(q, joined(k, rotary), v, mask)


def two_transposed_weights(q, latents, rotary, weight, mask):
    k, v = (by_head(latents @ each.T) for each in weight.split([H * D, H * DV]))
    return sdpa(q, joined(k, rotary), v, mask)


def static_cache(q, latents, rotary, weight, mask):
    at = torch.tensor([5])
    latents.index_copy_(2, at, latents[:, :, :1] * 2)
    return by_copies(q, latents, rotary.index_copy_(2, at, q[:, :1, :1, :R]), weight, mask)


SPELLINGS = [
    *(by_cat, by_copies, by_hand, rotary_first, no_rotary, values_first),
    *(all_keys_then_all_values, two_transposed_weights, static_cache),
]


@pytest.mark.parametrize("spelling", SPELLINGS, ids=lambda x: x.__name__)
def test_spelling(spelling):
    rng = random.Random(spelling.__name__)
    args = operands(rng.choice([1, 2, 5]), rng.randrange(6, 60), rng.choice([1, 3]))
    check(spelling, *args, providers=["gluon", "triton"])
    assert applied("attention") == [LATENT], rocmfx.report()
    assert not applied("linear") + refused("linear"), "the projection is still in the graph"


def test_the_weight_and_the_caches_are_read_in_place(problems):
    args = operands()
    check(by_copies, *args)
    problem, (decision,) = problems[-1], rocmfx.report().decisions
    assert problem.key_weight.stride() == problem.value_weight.stride() == ((D + DV) * C, C, 1)
    assert problem.value_weight.storage_offset() == D * C and decision.packed_bytes == 0
    assert problem.k_rotary.stride() == args[2][:, 0].stride()


@pytest.mark.parametrize("provider", ["triton", "aten"])
def test_one_graph_serves_every_batch_and_length(provider):
    run = compiled(by_copies, dynamic=True, providers=[provider])
    for sizes in ((2, 37, 3), (5, 150, 2), (3, 9, 5)):
        check(by_copies, *operands(*sizes), run=run)
    assert applied("attention") == [f"{provider}.latent_attention"]


def test_a_graph_for_a_few_queries_is_not_used_for_many():
    run = compiled(by_cat, dynamic=True, **ONLY_ATTENTION)
    for n_queries in (2, 30):
        check(by_cat, *operands(n_queries), run=run)
    assert applied("attention") == [LATENT, FLASH]


def test_a_declared_range_of_queries_is_not_narrowed():
    def attend(q, latents, rotary, weight, mask):
        return sdpa(q, *keys_and_values(latents, rotary, weight))

    run = compiled(attend, dynamic=None, **ONLY_ATTENTION)
    for args in map(operands, (2, 30)):
        torch._dynamo.mark_dynamic(args[0], 2, min=2, max=512)
        check(attend, *args, run=run)
    assert applied("attention") == [FLASH] and "up to" in rocmfx.report().decisions[0].reason


def test_cross_attention_may_skip_any_number_of_keys():
    def attend(q, context, skipped, *weights):
        k, v = (by_head(F.linear(context, x))[:, :, len(skipped) :] for x in weights)
        return sdpa(q, k, v)

    run, weights = compiled(attend, dynamic=None, **ONLY_ATTENTION), normal(2, H * D, D) / 4
    for count in (5, 9):
        torch._dynamo.mark_dynamic(skipped := torch.empty(count), 0)
        check(attend, normal(1, H, 30, D), normal(1, 1, 40, D), skipped, *weights, run=run)
    assert applied("attention") == [FLASH]


def test_fp32_is_folded_with_no_gpu():
    args = operands(dtype=torch.float32)
    got = compiled(by_hand, emulate=None)(*args)
    assert applied("attention") == ["aten.latent_attention"]
    torch.testing.assert_close(got, by_hand(*args))


def test_inductor_compiles_the_rewritten_graph():
    check(by_copies, *operands(1, batch=1), with_inductor=True)
    assert applied("attention") == [LATENT]


def test_measuring_checks_both_kernels_against_the_original(stopwatch):
    check(by_copies, *operands(1, 20), select="measure")
    (decision,) = rocmfx.report().decisions
    assert decision.applied and {LATENT, "aten.latent_attention"} < set(decision.times_us)


@pytest.mark.parametrize(
    ("n_queries", "n_keys", "target", "kernel"),
    [
        (1, 4096, "sm_90", LATENT),
        (4, 4096, "gfx942", LATENT),
        (1, 4096, "cpu", "aten.latent_attention"),
        (1, 8, "sm_90", None),
        (512, 4096, "sm_90", None),
    ],
)
def test_fixed_rules_at_deepseeks_sizes(n_queries, n_keys, target, kernel):
    def attend(q, latents, rotary, weight):
        k, v = F.linear(latents, weight).unflatten(2, (128, 256)).transpose(1, 2).chunk(2, -1)
        return sdpa(q, torch.cat([k, rotary.expand(-1, 128, -1, -1)], -1), v)

    shapes = (8, 128, n_queries, 192), (8, n_keys, 512), (8, 1, n_keys, 64), (128 * 256, 512)
    args = (torch.empty(x, dtype=torch.bfloat16, device="meta") for x in shapes)
    report = rocmfx.explain(attend, *args, target=target)
    assert applied("attention", report) == ([kernel] if kernel else [])


def with_a_bias(q, latents, rotary, weight, mask):
    return sdpa(q, *keys_and_values(latents, rotary, weight, weight[:, 0]), mask)


def values_are_returned(q, latents, rotary, weight, mask):
    k, v = keys_and_values(latents, rotary, weight)
    return sdpa(q, k, v, mask), v


def keys_are_summed(q, latents, rotary, weight, mask):
    k, v = keys_and_values(latents, rotary, weight)
    return sdpa(q, k, v, mask), k.sum(2)


def rotary_for_each_head(q, latents, rotary, weight, mask):
    k, v = expanded(latents, weight)
    return sdpa(q, torch.cat([k, rotary * q[:, :, :1, :R]], -1), v, mask)


def sequences_first(q, latents, rotary, weight, mask):
    both = F.linear(latents[:, 0].transpose(0, 1), weight).unflatten(2, (H, -1))
    k, v = both.permute(1, 2, 0, 3).split([D, DV], -1)
    return sdpa(q, joined(k, rotary), v, mask)


def capped(q, latents, rotary, weight, mask):
    k, v = keys_and_values(latents, rotary, weight)
    return (q @ k.mT / 5).tanh().softmax(-1) @ v


def many_queries(q, *rest):
    return by_cat(q.repeat(1, 1, 15, 1), *rest[:3], None)


def latents_change_part_way(q, latents, rotary, weight, mask):
    k, v = keys_and_values(latents, rotary, weight)
    latents.mul_(2)
    return sdpa(q, k, v, mask)


def keys_are_overwritten(q, latents, rotary, weight, mask):
    k, v = expanded(latents, weight)
    keys = k.new_zeros(*k.shape[:3], D + R)
    keys[..., :D], keys[..., D:] = k, rotary
    keys[..., 4:20].copy_(keys[..., 4:20].flip(2))
    return sdpa(q, keys, v, mask)


def keys_are_filled_too_late(q, latents, rotary, weight, mask):
    k, v = expanded(latents, weight)
    keys = k.new_zeros(*k.shape[:3], D + R)
    keys[..., :D] = k
    result = sdpa(q, keys, v, mask)
    keys[..., D:] = rotary
    return result


def values_from_other_latents(q, latents, rotary, weight, mask):
    k, v = expanded(latents, weight)[0], expanded(-latents, weight)[1]
    return sdpa(q, joined(k, rotary), v, mask)


NEAR_MISSES = {
    with_a_bias: "their projection has a bias",
    values_are_returned: "K or V is also returned",
    keys_are_summed: "K or V is also used by sum",
    rotary_for_each_head: "differs from head to head",
    sequences_first: "as sequences of keys, in order",
    capped: "takes a soft cap",
    many_queries: "with 30 queries, folding",
    latents_change_part_way: "no kernel over latents",
    # To the pass, these are ordinary attention.
    keys_are_overwritten: None,
    keys_are_filled_too_late: None,
    values_from_other_latents: None,
}


@pytest.mark.parametrize("function", NEAR_MISSES, ids=lambda x: x.__name__)
def test_a_near_miss_is_taken_as_ordinary_attention(function):
    check(function, *operands(batch=2), **ONLY_ATTENTION)
    (decision,) = (d for d in rocmfx.report().decisions if d.pass_name != "untouched")
    reason = NEAR_MISSES[function]
    assert decision.kernel == FLASH
    assert reason in decision.reason if reason else "latents" not in decision.reason
