"""Experts in graphs that need gradients: it fired, they are right, and what is left alone."""

import copy

import pytest
import torch

import rocmfx
from rocmfx import accuracy
from rocmfx.backend import Backend
from tests.experts import spellings as s
from tests.experts.spellings import Block, E, H, dense, routed
from tests.experts.test_four_bits import WIDTHS, Stored, rounded
from tests.experts.test_measuring import winning  # noqa: F401
from tests.experts.test_spellings import GATINGS
from tests.support import (
    applied,
    assert_as_accurate,
    compiled,
    in_float64,
    refused,
    trained,
    with_gradients,
)

WHOLE, ALONE = ["triton.experts_backward"] * 2, ["triton.routed_linear_backward"] * 2
FORCED = {"emulate": "gfx942", "select": "force", "strict": True}


def leaves(tokens=12, width=H, device="cpu"):
    x, ids, shares = (each.to(device) for each in routed(tokens, width))
    return x.requires_grad_(), ids, shares.requires_grad_()


def check(block, *args, run=None, exact=s.by_matmul, like=None):
    """As accurate as eager `like`, or the block itself. `exact` is a spelling for float64."""
    like, wide = like or block, copy.deepcopy(like or block).double()
    wide.spelling = exact or wide.spelling
    precise = [in_float64(x).requires_grad_(x.requires_grad) for x in args]
    run = compiled(block) if run is None else run
    runs = (run, block, args), (like, like, args), (wide, wide, precise)
    outcomes = [with_gradients(f, inputs, list(m.parameters())) for f, m, inputs in runs]
    for got, eager, truth in zip(*([*x, *y] for x, y in outcomes), strict=True):
        assert_as_accurate(got.contiguous(), eager.contiguous(), truth)
    return outcomes[0][1]


@pytest.mark.parametrize(
    ("spelling", "gating", "transposed"),
    [
        (s.by_index_add, GATINGS["up first"], False),
        (s.by_einsum, GATINGS["no gate"], True),
    ],
)
def test_spellings_and_gatings(spelling, gating, transposed):
    check(Block(spelling, gating, bias=True, transposed=transposed), *leaves())
    assert trained("experts") == WHOLE


@pytest.mark.parametrize("scales_input", [False, True])
def test_dense_experts_give_the_routers_logits_their_gradient(scales_input):
    x, ids, _ = leaves()
    logits = (torch.rand(len(x), E).argsort(1) - 1).bfloat16().requires_grad_()  # with no ties
    check(Block(dense(scales_input)), x, ids, logits, exact=None)
    assert trained("experts") == WHOLE


@pytest.mark.parametrize("spelling", [s.with_sentinels, s.by_matmul])
def test_sentinels_repeats_and_empty_experts(spelling):
    x, _, shares = leaves(24)
    ids = torch.tensor([[0, 3], [3, 3], [E, 0], [E, E], [0, 0], [3, E]]).repeat(4, 1)
    _, of_shares, of_weights, _ = check(Block(spelling), x, ids, shares)
    assert not (of_shares[ids == E].any() or of_weights[1:3].any())
    assert trained("experts") == WHOLE


def test_a_block_with_a_detached_gate_is_not_taken_whole():
    def detached(y):
        gate, up = y.chunk(2, -1)
        return torch.nn.functional.silu(gate.detach()) * up

    of_weights = check(Block(s.by_sorting, detached), *leaves())[2]
    assert trained("experts") == ALONE and not of_weights[:, : s.I].any()


def test_frozen_experts_in_four_bits():
    block, args = Stored(s.by_bmm).requires_grad_(False), leaves(width=64)
    plain = Block(s.by_bmm, widths=WIDTHS).requires_grad_(False)
    plain.w1.copy_(block.first), plain.w2.copy_(block.second)
    check(block, *args, like=plain)
    assert trained("experts") == WHOLE and "uint8" in rocmfx.report().decisions[0].problem


@pytest.mark.parametrize(("gating", "kernels"), [(s.swiglu, WHOLE), (torch.tanh, ALONE)])
def test_quantize_rounds_frozen_experts_in_both_directions(gating, kernels):
    block = Block(s.by_bmm, gating, widths=WIDTHS).requires_grad_(False)
    run = compiled(block, quantize="mxfp4_w4a16")
    check(block, *leaves(width=64), run=run, like=rounded(block))
    assert trained("experts") == kernels


def test_quantize_leaves_experts_that_are_being_trained():
    block = Block(s.by_bmm, widths=WIDTHS)
    check(block, *leaves(width=64), run=compiled(block, quantize="mxfp4_w4a16"))
    assert "does not apply: its weights are being trained" in rocmfx.report().decisions[0].reason


@pytest.mark.usefixtures("winning")
def test_measuring_checks_the_gradients():
    block = Block(s.by_sorting, s.clamped, bias=True, transposed=True)
    check(block, *leaves(), run=compiled(block, select="measure"))
    assert trained("experts") == WHOLE


def test_changing_lengths_make_two_graphs_and_no_pass_over_a_weights_gradient():
    block, backwards = Block(s.by_sorting, bias=True), []

    def split(graph, inputs, settings):
        from functorch.compile import make_boxed_func
        from torch._dynamo.backends.common import aot_autograd

        def note(module, _):
            backwards.append(module)
            return make_boxed_func(module)

        plain = lambda module, _: make_boxed_func(module)  # noqa: E731
        return aot_autograd(fw_compiler=plain, bw_compiler=note)(graph, inputs)

    run = torch.compile(block, backend=Backend(split), options=FORCED)
    for tokens in (12, 9, 40):
        check(block, *leaves(tokens), run=run)
    assert trained("experts") == WHOLE * 2 and len(backwards) == 2
    computed = [
        node.target
        for node in backwards[1].graph.nodes
        if node.op == "call_function" and not getattr(node.target, "is_view", False)
        if getattr(node.meta.get("val"), "ndim", 0) == 3
    ]
    assert computed == [torch.ops.rocmfx.weight_gradient.default] * 2


@pytest.mark.parametrize(
    ("name", "spelling", "dtype"),
    [
        ("gpt_oss", "grouped_mm", torch.bfloat16),
        ("qwen3_moe", "batched_mm", torch.float32),
    ],
)
def test_transformers_with_a_balancing_loss_and_fp32_weights_under_autocast(name, spelling, dtype):
    from tests.experts.test_models import ONLY_EXPERTS, small

    model = small(name, dtype, experts_implementation=spelling).train()

    def loss(text):
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.float32):
            return model(text, labels=text, use_cache=False, output_router_logits=True).loss

    text, weights = torch.randint(1, 99, (2, 7)), list(model.model.layers.parameters())
    _, ours = with_gradients(compiled(loss, **ONLY_EXPERTS), [text], weights)
    _, eager = with_gradients(loss, [text], weights)
    assert max(map(accuracy.error, ours, eager)) < 0.03
    assert trained("experts") == WHOLE and not refused("experts")
    assert not applied("fusions") and "has no backward" in refused("fusions")[0]


@pytest.mark.gpu
@pytest.mark.parametrize("select", [None, "force"])
def test_inductor_and_changing_lengths_on_a_gpu(select):
    block = Block(s.by_matmul, s.clamped, bias=True, transposed=True, widths=(256, 128)).cuda()
    run = torch.compile(block, backend="rocmfx", options={"strict": True, "select": select})
    for tokens in (300, 170, 1000):
        check(block, *leaves(tokens, 256, "cuda"), run=run)
    assert trained("experts") == WHOLE * 2 or not select
