"""Deciding by site in a graph that needs gradients, and what must survive its retrace."""

import json
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rocmfx
from rocmfx.runtime import packs
from tests.support import applied, check, check_gradients, compiled, normal, refused, trained
from tests.training.blocks import BACKWARD, Block, attend, leaf

TRITON = {"providers": ["triton"]}


def test_a_site_with_a_backward_is_taken_and_the_rest_say_why_not():
    check_gradients(Block(), leaf(2, 9, 32), with_inductor=True, **TRITON)
    assert applied("attention") == ["triton.attention"] and trained("attention") == [BACKWARD]
    assert not applied("linear") and len(refused("linear")) == 2
    report = rocmfx.report()
    assert f"triton.attention + {BACKWARD}" in str(report)
    rows = json.loads(report.to_json())["decisions"]
    assert [x["backward_kernel"] for x in rows] == [
        BACKWARD if x["applied"] else None for x in rows
    ]


@pytest.mark.parametrize("stop", ["frozen", "no_grad", "detach"])
def test_a_site_that_needs_no_gradient_is_taken_as_in_inference(stop):
    class Tuned(nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk, self.head = Block().requires_grad_(stop != "frozen"), Block()

        def forward(self, x):
            if stop == "detach":
                weight = self.trunk.out.weight.detach()
                return self.head(F.linear(x.detach(), weight))
            with torch.set_grad_enabled(stop != "no_grad"):
                x = self.trunk(x)
            return self.head(x)

    check_gradients(Tuned(), normal(2, 9, 32).requires_grad_(stop != "frozen"), **TRITON)
    assert trained("attention") == ([BACKWARD] if stop == "detach" else [None, BACKWARD])
    assert trained("linear") == [None] * (1 if stop == "detach" else 2)
    assert (packs.total_bytes() > 0) <= (stop == "frozen")


def test_with_the_option_off_the_graph_goes_to_inductor_whole(monkeypatch):
    monkeypatch.setenv("ROCMFX_TRAINING", "off")
    check_gradients(Block(), leaf(2, 9, 32))
    assert len(rocmfx.report().decisions) == 1 and "training option is off" in refused("graph")[0]


def test_only_the_gradients_that_are_needed_are_asked_for():
    q, k, v = leaf(1, 2, 9, 16), normal(1, 2, 9, 16), normal(1, 2, 9, 16)
    assert len(check_gradients(attend, q, k, v, **TRITON)) == 1
    assert trained("attention") == [BACKWARD]


def test_a_view_made_without_gradients_is_not_merged_with_its_twin():
    def function(x):
        with torch.no_grad():
            fixed = x[:, :, 1:] * 2
        return attend(x[:, :, 1:], fixed, fixed)

    (gradient,) = check_gradients(function, leaf(1, 1, 9, 16), **TRITON)
    assert gradient.any() and trained("attention") == [BACKWARD]


def stopped_scores(q, k, v):
    return (q @ k.mT).detach().softmax(-1) @ v


def weights_without_gradients(q, k, v):
    with torch.no_grad():
        weights = (q @ k.mT).softmax(-1)
    return weights @ v


@pytest.mark.parametrize("function", [stopped_scores, weights_without_gradients])
def test_a_gradient_that_is_stopped_inside_a_pattern_stays_stopped(function):
    dq, dk, dv = check_gradients(function, *(leaf(1, 1, 9, 16) for _ in "qkv"), **TRITON)
    assert dv.any() and not dq.any() and not dk.any()
    assert not applied("attention") and refused("attention")


def test_a_tensor_that_comes_to_need_gradients_by_a_write_gets_them():
    def function(q, news):
        cache = torch.zeros(1, 1, 9, 16, dtype=q.dtype)
        cache[:, :, 2:6] = news
        return attend(q, cache, cache)

    check_gradients(function, normal(1, 1, 9, 16), leaf(1, 1, 4, 16), **TRITON)
    assert trained("attention") == [BACKWARD]


def test_later_writes_do_not_reach_what_the_backward_reads():
    def function(x, k, v):
        q = x + 1
        y = ((q * 0.25) @ k.mT).softmax(-1) @ v
        q.mul_(3)
        return y.relu_(), q

    check_gradients(function, *(leaf(1, 1, 9, 16) for _ in "qkv"), with_inductor=True, **TRITON)
    assert trained("attention") == [BACKWARD]


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


@torch.compiler.allow_in_graph
def hidden_reversal(x):
    return Reversed.apply(x)


@torch.compiler.allow_in_graph
class Unseen(Reversed):
    pass


def hooked(function, x):
    x = x * 1
    x.register_hook(lambda gradient: 3 * gradient)
    return function(x)


@pytest.mark.parametrize(
    "around",
    [
        lambda function, x: function(Reversed.apply(x)),
        lambda function, x: function(hidden_reversal(x)),
    ],
)
def test_a_backward_of_the_users_own_is_kept_beside_our_kernels(around):
    check_gradients(Block(around), leaf(2, 9, 32), with_inductor=True, **TRITON)
    assert trained("attention") == [BACKWARD]


@pytest.mark.parametrize("around", [hooked, lambda function, x: function(Unseen.apply(x))])
def test_other_ways_of_steering_autograd_keep_their_effect(around):
    check_gradients(Block(around), leaf(2, 9, 32), **TRITON)
    assert trained("attention") == [BACKWARD] or refused("graph")


def test_a_tensor_that_is_told_to_need_gradients_in_the_graph_does():
    frozen = Block(lambda function, x: function((x * 2).requires_grad_())).requires_grad_(False)
    head = nn.Linear(32, 4, dtype=torch.bfloat16)
    check_gradients(nn.Sequential(frozen, head), normal(2, 9, 32), **TRITON)
    assert trained("attention") == [BACKWARD]


def test_a_second_derivative_fails_as_it_does_under_inductor():
    x = leaf(2, 9, 32)
    with torch.enable_grad():
        y = compiled(Block(), with_inductor=True, **TRITON)(x).float().square().sum()
        with pytest.raises(RuntimeError, match=r"double backward|donated buffers"):
            torch.autograd.grad(y, x, create_graph=True)[0].sum().backward()
    assert trained("attention") == [BACKWARD]


def test_a_weight_is_not_packed_between_the_steps_that_train_it():
    model, x = Block(), normal(2, 9, 32)
    run = compiled(model, **TRITON)
    check_gradients(model, x, run=run)
    check(model.eval(), x, run=run)
    assert packs.total_bytes() == 0 and "is being trained" in str(rocmfx.report())
    torch.compiler.reset()
    check(model.requires_grad_(False), x, **TRITON)
    assert packs.total_bytes() > 0


def test_eval_without_no_grad_warns_once():
    run = compiled(nn.Linear(32, 32, dtype=torch.bfloat16).eval())
    with torch.enable_grad(), pytest.warns(UserWarning, match="torch.no_grad") as caught:
        assert run(normal(3, 32)).requires_grad and run(normal(2, 3, 32)).requires_grad
    assert len(caught) == 1


def test_training_mode_does_not_warn():
    with torch.enable_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "rocmfx")
        assert compiled(nn.Linear(32, 32, dtype=torch.bfloat16))(normal(3, 32)).requires_grad


@pytest.mark.parametrize(("rate", "is_masked"), [(0.0, False), (0.5, False), (0.0, True)])
def test_inductor_may_still_fuse_attention_that_sdpa_cannot_train_for_us(rate, is_masked):
    def function(q, k, v):
        scores = q @ k.mT / 4
        return F.dropout((scores + v[..., :9] if is_masked else scores).softmax(-1), rate) @ v

    given = []
    backend = rocmfx.backend.Backend(lambda graph, _, settings: given.append(settings) or graph)
    with torch.enable_grad():
        torch.compile(function, backend=backend)(*(leaf(1, 1, 9, 16) for _ in "qkv"))
    assert ("joint_custom_pre_pass" in given[0]) == (rate == 0 and not is_masked)


@pytest.mark.parametrize("is_written", [False, True])
def test_a_repack_before_the_backward_matters_only_if_the_weight_changed(is_written):
    layer, x = nn.Linear(64, 32, dtype=torch.bfloat16).requires_grad_(False), leaf(4, 64)
    run = compiled(layer, quantize="mxfp4_w4a16", **TRITON)
    with torch.enable_grad():
        (alone,) = torch.autograd.grad(run(x).sum(), x)
        first = run(x)
        layer.weight.mul_(2) if is_written else layer.weight.data_ptr()
        total = (first + run(x)).sum()
        if is_written:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                total.backward()
        else:
            torch.testing.assert_close(torch.autograd.grad(total, x)[0], 2 * alone)


def test_a_product_inside_a_users_function_is_counted():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x @ x.mT

        @staticmethod
        def backward(context, gradient):
            return gradient

    with torch.enable_grad():
        compiled(lambda x: Product.apply(Reversed.apply(x)))(leaf(4, 4))
    (left,) = (x for x in rocmfx.report().decisions if x.pass_name == "untouched")
    assert left.is_counted and left.flops == 2 * 4 * 4 * 4


def by_hand(q, k, v, mask=0):
    return (q @ k.mT * 0.25 + mask).softmax(-1) @ v


def test_the_caller_may_write_to_what_the_original_would_not_read_again():
    def function(q, k, v, seen, added):
        return attend(q, k, v, seen), by_hand(q[0], k[0], v[0], added)

    def step(function):
        def run(q, k, v):
            seen, added = torch.ones(9, 9, dtype=torch.bool).tril(), q.new_ones(9, 9).triu(1) * -9
            first, second = function(q, k, v, seen, added)
            seen.fill_(True), added.zero_()
            return first, second.add_(3 * q[0])

        return run

    run = step(compiled(function, with_inductor=True, **TRITON))
    check_gradients(step(function), *(leaf(1, 1, 9, 16) for _ in "qkv"), run=run)
    assert trained("attention") == [BACKWARD] * 2


def test_nothing_is_copied_that_the_original_reads_again():
    graphs = []
    backend = rocmfx.backend.Backend(lambda graph, *unused: graphs.append(graph.code) or graph)
    run = torch.compile(attend, backend=backend, options={"emulate": "gfx942", "select": "force"})
    check_gradients(attend, *(leaf(1, 1, 9, 16) for _ in "qkv"), normal(9, 9), run=run)
    assert "rocmfx.trained" in graphs[0] and "copied" not in graphs[0]


def test_a_backward_of_the_users_own_is_kept_inside_a_branch():
    def function(x, flag):
        x = torch.cond(flag, lambda x: Reversed.apply(x) * 2, lambda x: x.cos(), (x,))
        return attend(x, x, x)

    def plainly(x, flag):
        return attend(*[Reversed.apply(x) * 2] * 3)

    run = compiled(function, **TRITON)
    check_gradients(plainly, leaf(1, 1, 9, 16), torch.tensor(True), run=run)
    assert trained("attention") == [BACKWARD]


def test_writes_that_return_nothing_and_writes_before_a_detach():
    def function(x):
        filled, cut = torch.zeros_like(x), (x * 2).relu_().detach()
        torch._foreach_add_([filled], [x])
        return attend(filled, cut, cut) + by_hand(cut * 2, cut, x)

    check_gradients(function, leaf(1, 1, 9, 16), **TRITON)
    assert trained("attention") == [BACKWARD] * 2


def test_the_backward_may_be_called_inside_the_compiled_function():
    def step(x):
        attend(x, x, x).float().sum().backward()

    ours, theirs = (x := leaf(1, 1, 9, 16)), x.detach().requires_grad_()
    with torch.enable_grad(), torch.compiler.config.patch(force_disable_caches=True):
        compiled(step, with_inductor=True, **TRITON)(ours), step(theirs)
    torch.testing.assert_close(ours.grad, theirs.grad, atol=0.05, rtol=0.02)
