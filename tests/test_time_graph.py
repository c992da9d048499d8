"""Timing a whole graph, where our kernels win on the GPU but are no quicker to launch."""

import types
import warnings

import pytest
import torch
from torch import nn

import rocmfx
from rocmfx import messages
from rocmfx.checks import timing
from rocmfx.kernels.linear.triton_kernel import ShuffledLinear
from rocmfx.runtime import packs
from rocmfx.selection import cache
from tests.support import applied, check, compiled, normal, refused


@pytest.fixture
def whole(stopwatch, offer, monkeypatch):
    """What whole graphs take: `ours`, of which `host` is issuing, and 1000 for Inductor's."""
    offer(ShuffledLinear())
    stopwatch.host, watch = 10.0, types.SimpleNamespace(ours=1200, host=1100, timed=[])

    def time(calls, seconds=None):
        watch.timed.append(len([call() for call in calls]))
        return [timing.Timing(watch.ours, 0, watch.host), timing.Timing(1000, 0, 900)]

    monkeypatch.setattr(timing, "time_in_turns", time)
    monkeypatch.setattr(timing, "time_alone", lambda call: time([call])[0])
    return watch


@pytest.fixture
def layer():
    return nn.Linear(64, 32, dtype=torch.bfloat16)


def test_a_graph_that_is_slower_as_a_whole_goes_back_with_its_packs_and_is_remembered(whole, layer):
    before, x = packs.total_bytes(), normal(3, 64)
    for _ in range(2):
        run = compiled(layer, select="measure")
        assert torch.equal(run(x), layer(x)) and packs.total_bytes() == before
        cache._in_memory.clear()
    assert whole.timed == [1, 2] and not applied("linear")
    assert all("took 1200 us, against Inductor's 1000 us" in x for x in refused("linear"))


def test_a_graph_that_is_faster_as_a_whole_is_kept(whole, layer):
    whole.ours = whole.host = 900
    check(layer, normal(3, 64), select="measure")
    assert applied("linear") and "900 us, against Inductor's 1000" in rocmfx.report().notes[0]


def test_repacks_in_a_rehearsal_do_not_cost_the_graph_its_packs(whole, layer, monkeypatch):
    def time_in_turns(calls, seconds):
        for _ in range(20):
            layer.weight.data_ptr()  # as Inductor's kernels may
            calls[0]()
        return [timing.Timing(900, 0, 900), timing.Timing(1000, 0, 900)]

    monkeypatch.setattr(timing, "time_in_turns", time_in_turns)
    messages.forget()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "rocmfx: .*repacked")
        check(layer, normal(3, 64), select="measure")
    assert applied("linear") == ["triton.linear"] and "900 us" in rocmfx.report().notes[0]


def test_a_graph_that_waits_for_the_gpu_is_not_compiled_twice(whole, layer):
    whole.host = 100
    check(layer, normal(3, 64), select="measure")
    assert applied("linear") and whole.timed == [1]


@pytest.mark.parametrize("options", [{"mode": "reduce-overhead"}, {"select": "force"}])
def test_cuda_graphs_and_forced_choices_need_no_rehearsal(whole, layer, options):
    check(layer, normal(3, 64), **{"select": "measure"} | options)
    assert applied("linear") and not whole.timed


def test_a_graph_that_writes_to_its_input_is_run_only_by_its_caller(whole, layer):
    x = torch.ones(3, 64, dtype=torch.bfloat16)
    compiled(lambda x: layer(x.add_(1)), select="measure")(x)
    assert applied("linear") and not whole.timed and (x == 2).all()


@pytest.mark.parametrize(
    ("host", "mode", "is_said"),
    [(10.0, None, True), (0.0, None, False), (10.0, "reduce-overhead", False)],
)
def test_a_longer_launch_that_cannot_be_weighed_is_noted(
    whole, stopwatch, layer, host, mode, is_said
):
    stopwatch.host = host
    compiled(lambda x: layer(x.add_(1)), select="measure", mode=mode)(normal(3, 64))
    assert applied("linear")
    assert any("cannot be timed whole" in x for x in rocmfx.report().notes) == is_said


@pytest.mark.parametrize("training", [False, True])
def test_running_statistics_are_updated_once(whole, layer, training):
    def normalised(x, mean, variance):
        return torch.native_batch_norm(
            layer(x).float(), None, None, mean, variance, training, 0.5, 1e-5
        )

    x, (ours, eager) = normal(3, 64), torch.ones(2, 2, 32)
    compiled(normalised, select="measure")(x, *ours)
    normalised(x, *eager)
    torch.testing.assert_close(ours, eager, atol=0.02, rtol=0)
    assert bool(whole.timed) != training


def test_a_rehearsal_uses_up_no_random_numbers(whole, layer):
    def noisy(x):
        return layer(x), torch.rand(4)

    x = normal(3, 64)
    state = torch.get_rng_state()
    got = compiled(noisy, select="measure")(x)[1]
    torch.set_rng_state(state)
    assert not whole.timed and torch.equal(got, noisy(x)[1])


def test_a_graph_that_takes_torchaos_weights_apart_is_timed_whole_too(whole, layer):
    from tests.linear_8bit.torchao_models import quantised

    model, x = quantised(nn.Sequential(layer), "int8_weights"), normal(3, 64)
    assert torch.equal(compiled(model, select="measure")(x), model(x))
    assert whole.timed == [1, 2] and "against Inductor's" in refused("linear_8bit")[0]
