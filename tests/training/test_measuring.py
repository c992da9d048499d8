"""Measuring a site that trains: gradients are checked, and both directions are timed together."""

import dataclasses

import pytest
import torch

import rocmfx
from rocmfx.checks import timing
from rocmfx.kernels import registry
from rocmfx.kernels.attention.reference import reference
from rocmfx.kernels.base import Kernel
from rocmfx.problems.attention import Attention
from rocmfx.selection import memory
from tests.support import applied, check, check_gradients, compiled, normal, refused, trained
from tests.training.blocks import BACKWARD, Block, attend, leaf

MEASURED = {"select": "measure", "providers": ["triton"]}


@pytest.fixture
def backward_with(monkeypatch):
    """A function that puts ours behind a backward kernel with two tiles and a fault."""

    def install(fault):
        forward = next(x for x in registry.OPERATIONS if x.problem is Attention)
        ours = next(x for x in forward.backward.kernels if x.name == BACKWARD)

        class Faulty(Kernel):
            name = "triton.faulty"

            def refusal(self, problem, target):
                return ours.refusal(problem, target)

            def tiles(self, problem, target):
                return [(1,), (2,)]

            def apply(self, problem, packs, target, tile):
                return fault(*ours.apply(problem, packs, target, ()))

        backward = dataclasses.replace(forward.backward, kernels=[Faulty()])
        changed = {
            forward.problem: dataclasses.replace(forward, backward=backward),
            backward.problem: backward,
        }
        operations = [changed.get(x.problem, x) for x in registry.OPERATIONS]
        monkeypatch.setattr(registry, "OPERATIONS", operations)

    return install


def operands():
    return [leaf(2, 2, 9, 16) for _ in "qkv"]


@pytest.mark.parametrize("is_cramped", [False, True])
@pytest.mark.parametrize("factor", [1.0, 1.1])
def test_one_wrong_gradient_rules_a_kernel_out(
    stopwatch, backward_with, monkeypatch, factor, is_cramped
):
    if is_cramped:  # then only corners of the problem are checked
        monkeypatch.setattr(memory, "scratch_bytes", lambda device: 50_000)
    backward_with(lambda dq, dk, dv: (dq, dk * factor, dv))
    check_gradients(attend, *operands(), **MEASURED)
    if factor == 1:
        assert trained("attention") == ["triton.faulty"]
    else:
        assert not applied("attention") and "failed its check" in refused("attention")[0]


def test_each_timed_call_gives_the_results_and_their_gradients(stopwatch, monkeypatch):
    (q, k, v), outcomes, time_calls = operands(), [], timing.time_calls
    monkeypatch.setattr(timing, "time_calls", lambda x: outcomes.append(x[0]()) or time_calls(x))
    check_gradients(attend, q, k.detach(), v, **MEASURED)
    (truth,) = reference(Attention(q, k, v, causal=True))
    assert len(outcomes) >= 2 and all(len(each) == 3 for each in outcomes)
    for result, *gradients in outcomes:
        torch.testing.assert_close(result, truth, atol=0.03, rtol=0)
        torch.testing.assert_close(gradients, list(outcomes[0][1:]), atol=0.05, rtol=0)
    assert q.grad is None and v.grad is None


def test_the_backwards_tiles_are_timed_too(stopwatch, backward_with):
    backward_with(lambda *gradients: gradients)
    stopwatch.times = lambda: 100.0 - 10 * stopwatch.count
    check_gradients(attend, *operands(), **MEASURED)
    (decision,) = rocmfx.report().decisions
    assert decision.tile.endswith("backward=(2,))")


def test_a_pair_that_loses_is_declined_though_its_forward_won_in_inference(stopwatch):
    q, k, v = operands()
    run = compiled(attend, **MEASURED)
    check(attend, q, k, v, run=run)
    stopwatch.count, stopwatch.times = 0, lambda: 50.0 * stopwatch.count
    check_gradients(attend, q, k, v, run=run)
    assert trained("attention") == [None] and "against Inductor's" in refused("attention")[0]


@pytest.mark.parametrize(
    ("device", "host", "mode", "is_taken"),
    [
        (95, 80, None, False),
        (95, 40, None, True),
        (85, 80, None, True),
        (95, 80, "reduce-overhead", True),
    ],
)
def test_a_small_gain_is_not_bought_with_a_long_launch(stopwatch, device, host, mode, is_taken):
    stopwatch.host, stopwatch.times = host, lambda: 100.0 if stopwatch.count == 1 else device
    check_gradients(attend, *operands(), mode=mode, **MEASURED)
    assert trained("attention") == [BACKWARD] * is_taken
    assert is_taken or "80 us to launch, so a busy host" in refused("attention")[0]


def test_sizes_that_vary_are_measured_around_the_first_length(stopwatch, monkeypatch):
    lengths, time_calls = set(), timing.time_calls

    def noting(calls):
        lengths.add(calls[0]()[0].shape[2])
        return time_calls(calls)

    monkeypatch.setattr(timing, "time_calls", noting)
    run = compiled(attend, dynamic=True, **MEASURED)
    for length in (18, 13):
        check_gradients(attend, *(leaf(1, 1, length, 16) for _ in "qkv"), run=run)
    assert lengths == {6, 18, 54} and trained("attention") == [BACKWARD]


@pytest.mark.parametrize(("layers", "is_taken"), [(1, False), (3, True)])
def test_work_on_a_mask_is_shared_out_among_its_layers(stopwatch, monkeypatch, layers, is_taken):
    def function(x, mask):
        for _ in range(layers):
            x = attend(x, x, x, mask)
        return x

    def time_calls(calls):  # ours takes 80 and 30 for the mask, and Inductor's 94 and 6
        results, code = calls[0](), calls[0].func.__self__.code if is_ours(calls[0]) else ""
        is_whole = any(x.shape == (1, 1, 70, 16) for x in results)
        took = (110 if is_whole else 30) if "rocmfx" in code else (100 if is_whole else 6)
        return timing.Timing(took + 0.0, 0.0, 0.0)

    def is_ours(call):
        return hasattr(call.func, "__self__")

    monkeypatch.setattr(timing, "time_calls", time_calls)
    mask = torch.ones(70, 70, dtype=torch.bool).tril()
    check_gradients(function, leaf(1, 1, 70, 16), mask, **MEASURED)
    times = rocmfx.report().decisions[0].times_us
    assert times == {"triton.attention": 80 + 30 / layers, "inductor": 94 + 6 / layers}
    assert bool(applied("attention")) == is_taken


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_default_options_with_changing_lengths_and_masks(mode):
    def function(q, k, v, mask):
        return attend(q, k, v, mask) * 2

    run = torch.compile(function, backend="rocmfx", mode=mode)
    for length, document in ((4096, 256), (4096, 4096), (3531, 100), (3000, 700), (3000, 64)):
        documents = torch.arange(length, device="cuda") // document
        mask = (documents[:, None] == documents).tril()
        operands = [leaf(1, 32, length, 128, device="cuda") for _ in "qkv"]
        check_gradients(function, *operands, mask, run=run)
    assert trained("attention") and not refused("graph"), str(rocmfx.report())


@pytest.mark.gpu
def test_default_options_inside_checkpoints_between_evaluations():
    from torch.utils.checkpoint import checkpoint

    def around(function, x):
        return checkpoint(function, x, use_reentrant=False)

    model = torch.nn.Sequential(Block(around), Block(around)).cuda()
    run = torch.compile(model, backend="rocmfx", options={"strict": True})
    for length in (512, 300):
        check_gradients(model.train(), leaf(4, length, 32, device="cuda"), run=run)
        check(model.eval(), normal(4, length, 32, device="cuda"), run=run)
    assert len(applied("attention") + refused("attention")) == 8 and not refused("graph")
