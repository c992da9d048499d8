"""Measured choice and failures, with injected kernels and a scripted stopwatch."""

import contextlib
import warnings

import pytest
import torch
import triton
from torch import nn

import rocmfx
from rocmfx._torch import inductor
from rocmfx.kernels import aiter_library
from rocmfx.kernels.linear.triton_kernel import InPlaceLinear
from rocmfx.passes import linear
from rocmfx.selection import cache
from tests.injected import Injected
from tests.support import applied, check, compiled, normal, poisoned, refused


@pytest.fixture
def layer():
    return nn.Linear(64, 32, dtype=torch.bfloat16)


def script(stopwatch, *times):
    stopwatch.times = lambda: times[stopwatch.count - 1]


def fail(error):
    def change(y):
        raise error

    return change


def test_the_fastest_right_candidate_is_kept_and_the_report_gives_the_times(
    offer, stopwatch, layer
):
    offer(Injected("good"), Injected("wrong", lambda y: y * 1.05), Injected("best"))
    script(stopwatch, 100, 80, 60)
    check(layer, normal(3, 64), select="measure")
    (decision,) = rocmfx.report().decisions
    assert decision.kernel == "triton.best"
    assert decision.times_us == {"inductor": 100, "triton.good": 80, "triton.best": 60}


@pytest.mark.parametrize(
    ("change", "time", "reason"),
    [
        (lambda y: y * 1.05, 1, "failed its check on this GPU"),
        (
            lambda y: y.index_fill(0, torch.tensor([2]), torch.nan),
            1,
            "failed its check on this GPU",
        ),
        (fail(RuntimeError("no such instruction")), 1, "RuntimeError: no such instruction"),
        (fail(torch.OutOfMemoryError()), 1, "not enough free memory"),
        (lambda y: y, 150, "measured 150.0 us, against Inductor's 100.0 us"),
        (lambda y: y, 98, "measured 98.0 us, against Inductor's 100.0 us"),
    ],
    ids=["wrong", "NaN", "raises", "out of memory", "slow", "within the noise"],
)
def test_a_bad_candidate_is_rejected(offer, stopwatch, layer, change, time, reason):
    offer(Injected("bad", change))
    script(stopwatch, 100, time)
    x = normal(3, 64)
    assert torch.equal(compiled(layer, select="measure")(x), layer(x))
    assert reason in refused("linear")[0]


def test_a_warm_up_batch_of_zeros_does_not_hide_a_wrong_kernel(offer, stopwatch):
    offer(Injected("wrong", lambda y: y * 2))
    layer = nn.Linear(64, 32, bias=False, dtype=torch.bfloat16)
    compiled(layer, select="measure")(torch.zeros(3, 64, dtype=torch.bfloat16))
    assert "failed its check" in refused("linear")[0]


def test_launch_time_counts_only_without_cuda_graphs(offer, stopwatch, layer):
    offer(Injected("good"))
    stopwatch.host = 120
    check(layer, normal(3, 64), select="measure")
    assert 'mode="reduce-overhead" removes that cost' in refused("linear")[0]
    check(layer, normal(3, 64), select="measure", mode="reduce-overhead")
    assert applied("linear") == ["triton.good"]


@pytest.mark.parametrize(
    ("packed", "in_place", "kernel"),
    [
        (50, 51, "triton.linear_in_place"),
        (50, 55, "triton.linear_in_place"),
        (50, 57, "triton.linear"),
        (93, 100, "triton.linear"),  # without the pack there would be no gain at all
    ],
)
def test_a_pack_is_kept_only_for_a_large_gain(
    packed, in_place, kernel, stopwatch, layer, monkeypatch
):
    monkeypatch.setattr(InPlaceLinear.__base__, "tiles", lambda *args: [()])
    script(stopwatch, 100, packed, in_place)
    check(layer, normal(3, 64), select="measure", providers="triton")
    assert applied("linear") == [kernel]


def test_identical_layers_are_measured_once_and_a_later_process_measures_nothing(offer, stopwatch):
    offer(Injected("good"))
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4))).bfloat16()
    for _ in range(2):
        check(model, normal(3, 64), select="measure")
        cache._in_memory.clear()
    assert len(applied("linear")) == 8 and stopwatch.count == 2


def test_measuring_shows_its_progress_once_for_each_problem(offer, stopwatch, caplog):
    offer(Injected("good"))
    with caplog.at_level("INFO", "rocmfx"):
        check(
            nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)).bfloat16(),
            normal(3, 64),
            select="measure",
        )
    assert sum(line.startswith("measuring Linear") for line in caplog.messages) == 1


@pytest.mark.parametrize(
    ("owner", "name", "other"),
    [
        (torch, "__version__", "0.0"),
        (triton, "__version__", "0.0"),
        (aiter_library, "version", lambda: "0.0"),
        (inductor, "source_digest", lambda: "0.0"),
    ],
    ids=["torch", "triton", "aiter", "rocmfx"],
)
def test_measurements_belong_to_one_version_of_each_library(owner, name, other, monkeypatch):
    before = cache.fingerprint(torch.device("cpu"), ["a problem"])
    monkeypatch.setattr(owner, name, other)
    assert cache.fingerprint(torch.device("cpu"), ["a problem"]) != before


@pytest.mark.parametrize(("after", "is_timed"), [(torch.sin, False), (torch.t, True)])
def test_inductor_is_not_charged_for_a_tail_that_it_would_fuse(
    offer, stopwatch, layer, monkeypatch, after, is_timed
):
    timed = []
    offer(Injected("good"))
    monkeypatch.setattr(
        inductor, "compile_aside", lambda module, *_: timed.append(module.graph) or module
    )
    compiled(lambda x: after(layer(x).relu()), select="measure")(normal(3, 64))
    (result,) = timed[0].output_node().all_input_nodes
    assert (result.target is torch.ops.aten.relu.default) == is_timed


def test_deterministic_mode_is_measured_apart(offer, stopwatch, layer):
    offer(Injected("good"))
    for mode in (contextlib.nullcontext, poisoned):
        with mode():
            check(layer, normal(3, 64), select="measure")
    assert stopwatch.count == 4


def test_measuring_changes_neither_tensors_nor_random_state(offer, stopwatch, layer):
    offer(Injected("good"))
    x = normal(3, 64)
    before, state = x.clone(), torch.get_rng_state()
    compiled(lambda x: layer(layer(x.add_(1)).repeat(1, 2)), select="measure")(x)
    assert (
        stopwatch.count and torch.equal(x, before + 1) and torch.equal(torch.get_rng_state(), state)
    )


def broken(*args):
    raise KeyError("a bug")


@pytest.mark.parametrize("stage", ["recognise", "rewrite"])
def test_a_failure_inside_rocmfx_warns_once_and_falls_back(offer, monkeypatch, layer, stage):
    if stage == "recognise":
        monkeypatch.setattr(linear, "read_linear", broken)
    else:
        offer(Injected("broken", broken))
    with pytest.warns(UserWarning, match="falling back to Inductor after KeyError") as caught:
        for x in (normal(3, 64), normal(2, 3, 64)):
            assert torch.equal(compiled(layer, strict=False)(x), layer(x))
    assert len([x for x in caught if "rocmfx" in str(x.message)]) == 1
    assert all("rocmfx failed with KeyError" in d.reason for d in rocmfx.report().decisions)
    with pytest.raises(Exception, match="a bug"):
        compiled(layer, strict=True)(normal(3, 64))


def test_a_kernel_that_fails_at_run_time_falls_back(monkeypatch, layer):
    monkeypatch.setattr(rocmfx._triton, "launch", broken)
    run, x = compiled(layer, strict=False), normal(3, 64)
    with pytest.warns(UserWarning, match="falling back"):
        for _ in range(2):
            check(layer, x, run=run)
    assert len(refused("graph")) == 1


def test_a_graph_that_fell_back_no_longer_counts_as_replaced(monkeypatch, layer):
    kept, lost = (compiled(f, strict=False) for f in (lambda x: layer(x), lambda x: layer(x)))
    x = normal(3, 64)
    kept(x), lost(x)
    assert "Replaced 2 of 2 places, with 100.0%" in rocmfx.report().summary()
    monkeypatch.setattr(rocmfx._triton, "launch", broken)
    with pytest.warns(UserWarning, match="falling back"):
        lost(x)
    report = rocmfx.report()
    first, second, _ = report.decisions
    assert "Replaced 1 of 2 places, with 50.0%" in report.summary()
    assert second.reason.startswith(f"{first.kernel} was chosen, but the graph fell back")
    assert second.kernel is None and report.packed_bytes == first.packed_bytes


def test_the_models_own_error_is_not_taken_for_ours(layer):
    run = compiled(lambda x, index: layer(x)[index], strict=False)
    with warnings.catch_warnings(), pytest.raises(IndexError):
        warnings.filterwarnings("error", "rocmfx")
        run(normal(3, 64), torch.tensor([7]))


@pytest.mark.gpu
def test_real_measuring_gives_times_and_a_right_result():
    layer = nn.Linear(4096, 2048).cuda().bfloat16()
    options = {"select": "measure", "mode": "reduce-overhead", "with_inductor": True}
    check(layer, normal(4, 4096, device="cuda"), **options)
    (decision,) = rocmfx.report().decisions
    assert decision.times_us["inductor"] > 0 and decision.times_us["triton.linear_in_place"] > 0
