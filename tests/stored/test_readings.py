"""What a choice read from its process is read again before a stored graph is used."""

import copy
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rocmfx
from rocmfx.checks import timing
from rocmfx.kernels.entries import ENTRIES
from rocmfx.runtime import packs
from rocmfx.selection import aiter_probe, memory, time_site
from tests.support import applied, check, compiled, needs_gluon, normal, refused

PACKED = ["triton.linear"]


@pytest.fixture
def price(stopwatch, monkeypatch):
    """Takes `time(kernel's name, problem)`, for problems of real tensors. Inductor takes 100."""

    def price(time, host=0):
        def check_and_time(bench, trial):
            problem = bench.site.describe(bench.copies[0])
            return timing.Timing(time(trial.kernel.name, problem), 0, host)

        monkeypatch.setattr(time_site._Bench, "check_and_time", check_and_time)
        monkeypatch.setattr(time_site._Bench, "time_original", lambda _: timing.Timing(100, 0, 0))

    return price


def test_packs_follow_the_weights_of_a_stored_graph(starts, layer):
    def run():
        fast = compiled(fresh := nn.Linear(64, 32, dtype=torch.bfloat16))
        for _ in range(2):
            check(fresh, normal(3, 64), run=fast)
            fresh.weight.data.neg_()

    assert starts.repeats(run) and rocmfx.report().packed_bytes


def test_a_weight_that_cannot_be_watched_here_is_not_packed(starts, layer):
    shared, x = copy.deepcopy(layer).share_memory(), normal(3, 64)
    assert not starts.is_warm(check, layer, x) and rocmfx.report().packed_bytes
    assert not starts.is_warm(check, shared, x) and not rocmfx.report().packed_bytes
    assert not starts.is_warm(check, layer, x) and rocmfx.report().packed_bytes


def test_the_budget_is_this_processs(starts, layer, monkeypatch):
    x = normal(3, 64)
    assert not starts.is_warm(check, layer, x) and rocmfx.report().packed_bytes
    monkeypatch.setattr(memory, "free_bytes", lambda device: -packs.total_bytes())
    assert starts.is_warm(check, layer, x)  # its pack is there already
    assert starts.repeats(check, copy.deepcopy(layer), x) is True
    assert not rocmfx.report().packed_bytes


def test_aiter_is_looked_for_and_its_verdict_is_read(starts, layer, request, monkeypatch, tmp_path):
    x = normal(3, 64)
    assert not starts.is_warm(check, layer, x)
    request.getfixturevalue("aiter")
    assert starts.repeats(check, layer, x) and applied("linear") == ["aiter.hipb_mm"]
    shutil.rmtree(tmp_path / "choices" / "measurements")
    monkeypatch.setattr(aiter_probe, "_run", lambda probe: (True, "it aborted"))
    assert starts.repeats(check, layer, x) and applied("linear") == PACKED


def test_deleted_measurements_are_taken_again(starts, layer, price, tmp_path):
    price(lambda name, problem: 50)
    assert starts.repeats(check, layer, normal(3, 64), select="measure") and applied("linear")
    price(lambda name, problem: 200)
    shutil.rmtree(tmp_path / "choices" / "measurements")
    assert starts.repeats(check, layer, normal(3, 64), select="measure") and not applied("linear")


def test_a_measurement_that_could_not_be_made_is_tried_again(starts, layer, price):
    def no_memory(name, problem):
        raise torch.OutOfMemoryError

    price(no_memory)
    assert not starts.is_warm(check, layer, normal(3, 64), select="measure")
    price(lambda name, problem: 50)
    assert not starts.is_warm(check, layer, normal(3, 64), select="measure") and applied("linear")


def test_a_graph_that_lost_as_a_whole_stays_with_inductor(starts, layer, price, monkeypatch):
    price(lambda name, problem: 50, host=10)
    slow, quick = timing.Timing(1200, 0, 1100), timing.Timing(1000, 0, 900)
    monkeypatch.setattr(timing, "time_alone", lambda call: slow)
    monkeypatch.setattr(timing, "time_in_turns", lambda calls, seconds: [slow, quick])
    x = normal(3, 64)

    def run():
        assert torch.equal(compiled(layer, select="measure")(x), layer(x))

    assert starts.repeats(run) and "the whole graph waits" in refused("linear")[0]


def test_a_mask_that_hides_another_share_is_measured_anew(starts, price):
    def attend(q, length):
        return F.scaled_dot_product_attention(q, q, q, (torch.arange(16) < length)[None])

    def run(length):
        q = normal(1, 1, 16, 32)
        check(attend, q, torch.tensor([length]), select="measure", providers="triton")

    price(lambda name, problem: 50)
    assert starts.repeats(run, 4) and applied("attention")
    assert starts.is_warm(run, 5) and not starts.is_warm(run, 16)


@needs_gluon
def test_a_table_of_kernels_by_size_comes_with_its_graph(starts, price):
    def attend(q):
        return F.scaled_dot_product_attention(q, q, q)

    def run():
        ENTRIES.clear()
        fast = compiled(attend, select="measure", dynamic=None, providers=["gluon", "triton"])
        for length in (5, 70):
            torch._dynamo.mark_dynamic(q := normal(1, 1, length, 32), 2)
            check(attend, q, run=fast)

    price(lambda name, p: 50 if name.startswith("triton") == (p.q.shape[2] <= 8) else 300)
    assert starts.repeats(run) and "by size" in rocmfx.report().decisions[0].reason
