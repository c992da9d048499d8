"""The `experts` pass: what it takes whole, what a product at a time, and what it leaves."""

import math

import pytest
import torch
import torch.nn.functional as F

import rocmfx
from rocmfx import _triton
from tests.experts import spellings as s
from tests.experts.spellings import Block, E, H, K, check_block, dense, routed
from tests.support import applied, assert_as_accurate, compiled, normal, refused

ALONE = ["triton.routed_linear"] * 2


def reasons():
    return [d.reason for d in rocmfx.report().decisions if d.pass_name == "experts"]


@pytest.mark.parametrize("tokens", [1, 6])
@pytest.mark.parametrize("spelling", s.SORTED + s.GATHERED)
def test_each_spelling(spelling, tokens):
    check_block(Block(spelling), *routed(tokens))
    check_block(Block(spelling, s.clamped, bias=True, transposed=True), *routed(tokens))


GATINGS = {
    "gelu": lambda y: F.gelu(y.chunk(2, -1)[0], approximate="tanh") * y.chunk(2, -1)[1],
    "up first": lambda y: y[..., : y.shape[-1] // 2] * F.gelu(y[..., y.shape[-1] // 2 :]),
    "no gate": F.gelu,
    "relu squared": lambda y: F.relu(y).square(),
    "clamped after": lambda y: F.silu(y[..., ::2]).clamp(max=0.3) * y[..., 1::2].clamp_min(-0.2),
    "in fp32": lambda y: s.swiglu(y.to(torch.promote_types(y.dtype, torch.float32))).to(y.dtype),
}


@pytest.mark.parametrize("name", GATINGS)
def test_each_gating(name):
    check_block(Block(s.by_sorting, GATINGS[name], bias=True), *routed())


def test_a_gate_and_up_with_weights_of_their_own():
    def separate(m, x, ids, shares):
        gate, up = (torch.einsum("th,tknh->tkn", x, w[ids]) for w in m.first.chunk(2, 1))
        y = torch.einsum("tkn,tkhn->tkh", F.silu(gate) * up, m.second[ids])
        return (y * shares[..., None]).sum(1)

    check_block(Block(separate), *routed(), kernels=["triton.experts"] * 3)


def test_shares_in_fp32_may_give_a_result_in_fp32():
    x, ids, shares = routed()
    check_block(Block(s.by_sorting), x, ids, shares.float())
    check_block(Block(s.by_matmul), x, ids, shares.float())


@pytest.mark.parametrize("spelling", [s.with_sentinels, s.by_matmul])
def test_sentinels_repeats_and_empty_experts(spelling):
    block, (x, _, shares) = Block(spelling, bias=True), routed()
    block.w1[1:3] = block.w2[1:3] = math.nan
    none = E if spelling is s.with_sentinels else -1
    ids = torch.tensor([[0, 3], [3, 3], [none, 0], [E, E], [0, 0], [3, none]])
    run = compiled(block)
    check_block(block, x, ids, shares, run=run)
    assert not run(x, ids, shares)[3].any() and not run(x, ids * 0 + E, shares).any()


def test_negative_ids_count_from_the_end_as_indices_do():
    block, (x, ids, shares) = Block(s.by_bmm), routed()
    got = compiled(block)(x, ids - E, shares)
    assert_as_accurate(got, block(x, ids - E, shares), block.truth(x, ids, shares))


@pytest.mark.parametrize("spelling", [s.by_sorting, s.with_sentinels, s.by_bmm, s.by_matmul])
def test_one_graph_serves_any_number_of_tokens(spelling):
    block, calls = Block(spelling), [routed(tokens) for tokens in (7, 2, 40, 300)]
    for tensor in calls[0]:
        torch._dynamo.mark_dynamic(tensor, 0)
    run = compiled(block)
    for args in calls:
        check_block(block, *args, run=run)
    assert len(applied("experts")) == 2


def test_no_tokens():
    block = Block(s.by_einsum)
    assert compiled(block)(*routed(0)).shape == (0, H)
    assert not applied("experts")


def test_the_arithmetic_of_grouped_products_is_counted():
    block = Block(s.by_sorting)
    compiled(block)(*routed(6))
    per_expert = (block.w1.numel() + block.w2.numel()) // E
    report = rocmfx.report()
    assert sum(d.flops for d in report.decisions) == report.flops == 2 * 6 * K * per_expert


def test_through_inductor():
    check_block(Block(s.by_matmul, s.clamped, bias=True), *routed(), with_inductor=True)


def test_triton_3_5_declines(monkeypatch):
    monkeypatch.setattr(_triton, "VERSION", (3, 5))
    block, args = Block(s.by_bmm), routed()
    assert torch.equal(compiled(block)(*args), block(*args))
    assert not applied("experts") and "Triton 3.6" in refused("experts")[0]


def test_turned_off_or_in_fp32():
    block, (x, ids, shares) = Block(s.by_bmm), routed()
    compiled(block, experts=False)(x, ids, shares)
    assert not reasons()
    compiled(block.float())(x.float(), ids, shares.float())
    assert len(refused("experts")) == 2 and "cast the model to bf16" in refused("experts")[0]


def sorted_with(**changes):
    """`by_sorting`, with some of its steps replaced."""
    steps = {
        "sort": lambda ids: ids.flatten().sort(),
        "tokens": lambda order: order // K,
        "ends": s.ends_of,
        "bias_ids": lambda ranked, ids: ranked,
        "after": lambda y: y,
        "unsort": lambda y, order: torch.empty_like(y).index_copy_(0, order, y),
        "total": lambda y, shares: (y.view(-1, K, H) * shares[..., None]).sum(1),
    } | changes

    def spelling(m, x, ids, shares):
        ranked, order = steps["sort"](ids)
        rows, ends = x[steps["tokens"](order)], steps["ends"](ranked)
        y = steps["after"](s.through(m, rows, ends, steps["bias_ids"](ranked, ids)))
        return steps["total"](steps["unsort"](y, order), shares)

    return spelling


def written_through_an_alias(y):
    early = y.to(y.dtype).view_as(y)
    return y.clamp_(max=0.1) * torch.sigmoid(early)


NEAR_MISSES = {
    "pass through tanh": {"after": torch.tanh},
    "does not count the ids": {"ends": lambda ids: s.ends_of(ids, top=E + 1)},
    "not the cumsum of a histc": {"ends": lambda ids: s.ends_of(ids).sort().values.clone() + 0},
    "not the tokens": {"tokens": lambda order: order % 6},
    "pass through index,": {"unsort": lambda y, order: y[order]},
    "pass through index_copy_": {"unsort": lambda y, order: y.clone().index_copy_(0, order, y)},
    "results pass through": {"sort": lambda ids: ids.flatten().sort(descending=True)},
    "pass through add": {"bias_ids": lambda ranked, ids: ids.flatten()},
    "not sorted as its rows": {"unsort": lambda y, order: y},
    "not summed over each token": {
        "total": lambda y, shares: (y.view(K, -1, H) * shares.view(K, -1, 1)).sum(0)
    },
    "other than a number a row": {
        "total": lambda y, shares: (y.view(-1, K, H) * shares[:, :1, None]).sum(1)
    },
    "no routing weights": {"total": lambda y, shares: y.view(-1, K, H).sum(1)},
    "also used by mean": {
        "total": lambda y, shares: (y.view(-1, K, H) * shares[..., None]).sum(1) + y.mean()
    },
}
GATING_MISSES = {
    "no activation": lambda y: y[..., ::2].tanh() * y[..., 1::2],
    "not the even outputs": lambda y: F.silu(y[..., 1::2]) * y[..., ::2],
    "no activation that": written_through_an_alias,
    "pass through to": lambda y: s.swiglu(y.half()).to(y.dtype),
}


def assert_taken_alone(block, reason):
    args = routed()
    got, eager = compiled(block)(*args), block(*args)
    torch.testing.assert_close(got, eager, atol=0.04, rtol=0.04)
    assert applied("experts") == ALONE and reason in reasons()[0]


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_a_near_miss_still_has_its_products_taken(reason):
    assert_taken_alone(Block(sorted_with(**NEAR_MISSES[reason]), bias=True), reason)


@pytest.mark.parametrize("reason", GATING_MISSES)
def test_a_gating_that_no_kernel_has(reason):
    assert_taken_alone(Block(s.by_bmm, GATING_MISSES[reason]), reason)


def test_products_that_route_differently():
    def crossed(m, x, ids, shares):
        y = s.swiglu(torch.einsum("th,tknh->tkn", x, m.first[ids]))
        y = torch.einsum("tkhn,tkn->tkh", m.second[ids.flip(1)], y)
        return (y * shares[..., None]).sum(1)

    assert_taken_alone(Block(crossed), "different experts")


def test_a_clamp_is_kept_if_the_ids_were_written_after_the_topk():
    def spelling(m, x, ids, shares):
        ids = x[:, :E].topk(K).indices
        ids[:, 0] = 9
        return s.by_bmm(m, x, ids.clamp(0, E - 1), shares)

    block, args = Block(spelling), routed()
    torch.testing.assert_close(compiled(block)(*args), block(*args), atol=0.02, rtol=0.02)
    assert applied("experts") == ["triton.experts"] * 2


def test_a_lone_grouped_product_with_empty_experts_and_a_tail():
    x, w, ends = normal(24, 64), normal(4, 32, 64), torch.tensor([0, 5, 5, 19], dtype=torch.int32)
    x[19:] = w[0] = w[2] = math.nan
    run = compiled(lambda x, w, ends: torch._grouped_mm(x, w.mT, ends))
    got = run(x, w, ends)
    truth = torch.cat([x[:5].double() @ w[1].double().T, x[5:19].double() @ w[3].double().T])
    assert_as_accurate(got[:19], torch._grouped_mm(x, w.mT, ends)[:19], truth)
    assert not got[19:].any() and not run(x, w, ends * 0).any()
    assert applied("experts") == ALONE[:1]


def test_a_grouped_product_that_splits_k_is_refused():
    ends = torch.tensor([8, 16], dtype=torch.int32)
    compiled(lambda a, b: torch._grouped_mm(a, b.T, ends))(normal(8, 16), normal(8, 16))
    assert refused("experts") == ["its grouped product is not of rows [S, K] and weights [E, K, N]"]


@pytest.mark.parametrize("tokens", [1, 6])
@pytest.mark.parametrize(
    ("scale_input", "floor", "squash"),
    [
        (True, -math.inf, torch.sigmoid),
        (False, -math.inf, lambda scores: scores.softmax(-1)),
        (False, 0, lambda scores: scores),
    ],
)
def test_experts_that_are_scaled_by_zero_are_skipped(scale_input, floor, squash, tokens):
    block = Block(dense(scale_input, floor, squash), bias=not scale_input, transposed=True)
    x, logits = normal(tokens, H), normal(tokens, E)
    top, ids = logits.topk(K)
    truth = block.truth(x, ids, squash(top.double()), scale_input)
    assert_as_accurate(compiled(block)(x, None, logits), block(x, None, logits), truth)
    assert applied("experts") == ["triton.experts"] * 2


@pytest.mark.parametrize(
    ("spelling", "bias", "reason"),
    [
        (dense(True), True, "scaled to zero still adds something"),
        (dense(False, floor=0), False, "not provably zero"),
        (dense(False, floor=-9.0), False, "not provably zero"),
        (dense(False, chooser=lambda x, k: (x[:, :k], x[:, :k].gt(0).long())), False, "provably"),
    ],
)
def test_experts_whose_work_is_not_zero_all_run(spelling, bias, reason):
    block, args = Block(spelling, bias=bias), (normal(6, H), None, normal(6, E))
    assert torch.equal(compiled(block)(*args), block(*args))
    assert not applied("experts") and reason in refused("experts")[0]


def test_a_loop_over_experts_is_told_the_mend():
    def looped(m, x, ids, shares):
        total, ids = torch.zeros_like(x), x[:, :E].topk(K).indices
        marks = F.one_hot(ids, E).permute(2, 1, 0)
        for e in marks.sum((1, 2)).nonzero().flatten().tolist():
            slot, token = torch.where(marks[e])
            y = s.swiglu(x[token] @ m.first[e].T) @ m.second[e].T
            total.index_add_(0, token, y * shares[token, slot, None])
        return total

    compiled(Block(looped))(*routed())
    assert 'experts_implementation="grouped_mm"' in refused("experts")[0]


def test_other_batched_products_and_labels_get_no_decision():
    def plain(a, b, labels):
        return F.gelu(a @ b) @ b, F.one_hot(labels, 5), F.one_hot(labels, 5).sum(1)

    compiled(plain)(normal(3, 8, 8), normal(3, 8, 8), torch.randint(5, (3, 8)))
    assert not reasons()


def test_a_bias_table_that_is_longer_than_the_weights():
    block, (x, ids, shares) = Block(s.by_einsum, bias=True), routed()
    block.b2 = torch.nn.Parameter(normal(E + 1, H))
    args = x, ids - E, shares
    torch.testing.assert_close(compiled(block)(*args), block(*args), atol=0.04, rtol=0.04)
    assert applied("experts") == ALONE and "pass through add" in reasons()[0]


def test_numbers_that_scale_pieces_of_a_token_are_not_its_shares():
    def by_pieces(m, x, ids, shares):
        x = (x.view(len(x), K, -1) * shares[..., None]).view(x.shape)
        y = m.gating(torch.einsum("th,tknh->tkn", x, m.first[ids]))
        return torch.einsum("tkhn,tkn->tkh", m.second[ids], y).sum(1)

    assert_taken_alone(Block(by_pieces), "no routing weights")


@pytest.mark.parametrize("widths", [(0, 16), (H, 0)])
def test_weights_of_no_width(widths):
    def mix(x, ids, shares, first, second):
        y = torch.einsum("th,tknh->tkn", x, first[ids]).relu()
        return (torch.einsum("tkhn,tkn->tkh", second[ids], y) * shares[..., None]).sum(1)

    args = *routed(width=widths[0]), normal(E, *widths[::-1]), normal(E, *widths)
    assert torch.equal(compiled(mix)(*args), mix(*args)) and not applied("experts")


LOOK_ALIKES = {
    "a slice of a mask": lambda x: x * (torch.arange(16)[: x.shape[1], None] == 0),
    "a cut to a length": lambda x: x[0, :, 0].long()[:16] == 0,
    "linear attention": lambda x: ((x @ x.mT).relu() @ x).sum(0),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_looking_for_experts_pins_no_size(name):
    run = compiled(LOOK_ALIKES[name], dynamic=None)
    for length in (16, 9):
        torch._dynamo.mark_dynamic(x := normal(3, length, 8), 1)
        assert torch.equal(run(x), LOOK_ALIKES[name](x))
