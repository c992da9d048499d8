"""Whole calls in turns and layers in rounds, on a scripted clock."""

import itertools
import random

import pytest

from rocmfx.bench import replays
from rocmfx.checks import timing


@pytest.mark.parametrize(
    ("host_share", "noise", "bursts"), [(1.0, 0.5, 9 + 250), (1.0, 0.0, 9), (0.1, 0.5, 9)]
)
def test_only_an_unsteady_host_gets_many_short_bursts(monkeypatch, host_share, noise, bursts):
    counts, swings = [], itertools.cycle([0, 0, noise, noise, -noise, -noise])

    def burst(call, count):
        counts.append(count)
        took = call() * (1 + next(swings))
        return took, host_share * took

    monkeypatch.setattr(timing, "_burst", burst)
    monkeypatch.setattr(timing, "time_alone", lambda call: timing.Timing(call(), 0, 0))
    times = timing.time_in_turns([lambda: 100, lambda: 200])
    assert [took.device for took in times] == [100, 200] and len(counts) == 2 * bursts


@pytest.mark.parametrize(
    ("second", "close", "bursts"),
    [(97, 0.05, 9 + 250), (103, 0.05, 9 + 250), (110, 0.05, 9), (100, 0, 9)],
)
def test_a_close_result_gets_them_too_whoever_leads(monkeypatch, second, close, bursts):
    counts = []
    monkeypatch.setattr(timing, "_burst", lambda call, n: (counts.append(n), (call(), 1))[1])
    monkeypatch.setattr(timing, "time_alone", lambda call: timing.Timing(call(), 0, 0))
    times = timing.time_in_turns([lambda: 100, lambda: second], close=close)
    assert [took.device for took in times] == [100, second] and len(counts) == 2 * bursts


def in_turns_on(monkeypatch, slowness, first, second):
    """Their ratio and the number of bursts, where the host's speed is drawn anew for each."""
    speeds = []

    def burst(call, count):
        speeds.append(slowness(len(speeds)))
        return (call() * speeds[-1],) * 2

    monkeypatch.setattr(timing, "_burst", burst)
    monkeypatch.setattr(timing, "time_alone", lambda call: timing.Timing(call(), 0, 0))
    times = timing.time_in_turns([lambda: first, lambda: second], close=0.05)
    return times[0].device / times[1].device, len(speeds)


@pytest.mark.parametrize("second", [80_000, 100_000, 125_000])
def test_a_host_that_halves_its_speed_midway_favours_neither(monkeypatch, second):
    # The long run is 9 rounds, so the first call has five quick bursts and the second four.
    ratio, _ = in_turns_on(monkeypatch, lambda burst: 1 if burst % 18 < 9 else 2, 100_000, second)
    assert ratio == pytest.approx(100_000 / second)


@pytest.mark.parametrize(("second", "rounds"), [(97, 1000), (103, 1000), (70, 250), (140, 250)])
def test_a_result_in_doubt_gets_more_rounds_whoever_leads(monkeypatch, second, rounds):
    noise = random.Random(0)
    ratio, bursts = in_turns_on(monkeypatch, lambda _: noise.uniform(1, 2), 100, second)
    assert bursts == 2 * (9 + rounds) and ratio == pytest.approx(100 / second, rel=0.05)


@pytest.mark.parametrize(
    ("ours", "median", "rounds"),
    [
        ([10.1, *[10] * 40], 10, 3),
        ([15, *[10] * 40], 10, 9),  # one stray round
        ([9, 10, 11] * 14, 10, 21),
        ([19.5] * 41, 19.5, 41),
        ([20.5] * 41, 20.5, 41),
        ([*[20.5] * 3, *[20] * 38], 20, 41),
    ],
)
def test_a_layer_takes_more_rounds_if_unsteady_or_close(ours, median, rounds, monkeypatch):
    order, times = [], {"theirs": itertools.repeat(20), "ours": iter(ours)}

    def time_replayed(name):
        order.append(name)
        return timing.Timing(next(times[name]), 0, 0)

    monkeypatch.setattr(replays, "time_replayed", time_replayed)
    assert [x.device for x in replays.time_in_rounds([*times], close=0.05)] == [20, median]
    assert len(order) == 2 * rounds and order[:4] == ["theirs", "ours", "ours", "theirs"]


@pytest.mark.parametrize(("us", "count"), [(100, 200), (100_000, 1)])
def test_a_brief_time_takes_three_short_bursts(monkeypatch, us, count):
    counts = []
    monkeypatch.setattr(timing, "_burst", lambda call, n: (counts.append(n), (us, 1))[1])
    assert timing.time_briefly(list) == timing.Timing(us, 0, 1) and counts == [1, *[count] * 3]


def test_a_host_that_slows_down_does_so_for_both_calls(monkeypatch):
    slowness = itertools.count(1, 0.05)
    monkeypatch.setattr(timing, "_burst", lambda call, count: (0, call() * next(slowness)))
    first, second = timing.host_us_in_turns([lambda: 100, lambda: 100], seconds=0)
    assert 1 < second / first < 1.05  # one after the other, they would be 1.37 apart
