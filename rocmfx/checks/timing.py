"""Timing short calls on a GPU as they run in a model: back to back, with nothing in the cache."""

import contextlib
import functools
import itertools
import math
import operator
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch

from rocmfx import _torch

_MOST_COPIES = 64
_BATCH_US = 200  # enough work between two events to hide what they cost
_MOST_QUEUED = 32
_LEAST_WAIT_US, _MOST_WAITS = 100, 3
SAMPLES = 9
_WARM_UPS = 5  # the first call may compile, and a later one record its launches
_BRIEF_US, _LONG_US = 20_000, 50_000
_ATTEMPTS, _STEADY = 6, 0.03
_PATIENCE = 25  # for an unsteady host, in lengths of a usual burst
_MOST_PATIENCE, _PRECISE = 4, 0.01  # times that, until a close ratio is known this well
_HOST_BOUND = 0.8  # the share of a call's time that passes before it has all been issued

_Round = Sequence[tuple[float, float]]
"""What `_burst` gave for each of some calls in turn."""


@dataclass(frozen=True)
class Timing:
    """Microseconds a call."""

    device: float
    spread: float
    """The interquartile range of `device` over the samples."""
    host: float
    """To issue the call from Python, which a CUDA graph saves."""

    @property
    def waits_for_host(self) -> bool:
        return self.host >= _HOST_BOUND * self.device


_turn: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext


def time_within(turn: Callable[[], AbstractContextManager[object]]) -> None:
    """Make every timer run inside `turn()`, so that processes that share a GPU can take turns."""
    global _turn
    _turn = turn


@contextlib.contextmanager
def in_a_turn(calls: Sequence[Callable[[], object]]) -> Iterator[None]:
    """Make each call once, since it may compile, and then wait for this process's turn."""
    for call in calls:
        call()
    with _turn():
        yield


def cold_copies(nbytes: int, device: torch.device) -> int:
    """How many sets of inputs of this size to take in turn, so that none stays in the cache."""
    # Instinct cards from MI300 on have a 256 MiB cache behind the L2, which torch does not report.
    cache = 2**28 if torch.version.hip else torch.cuda.get_device_properties(device).L2_cache_size
    return min(_MOST_COPIES, -(-3 * cache // max(nbytes, 1)))


def time_calls(calls: Sequence[Callable[[], object]]) -> Timing:
    """Time calls that do the same work on different inputs, on the current device.

    They are queued on a stream of our own, behind a kernel that only waits, so the GPU runs them
    back to back however slow the host is. A CUDA graph would do that too, but capturing one
    breaks other threads that draw random numbers or synchronise.
    """
    with in_a_turn(calls), on_side_stream():
        host, cycle = host_us(calls), itertools.cycle(calls)
        first = _queued(cycle, 1, host)
        count = max(1, min(round(_BATCH_US / first), _MOST_QUEUED))
        return steadiest(lambda: [_queued(cycle, count, host) for _ in range(SAMPLES)], host)


def host_us(calls: Sequence[Callable[[], object]]) -> float:
    """The time that the host takes to issue one of these calls, once they are warm."""
    for _ in range(_WARM_UPS):
        calls[0]()
    issued = [_burst(call, 1)[1] for call in itertools.islice(itertools.cycle(calls), SAMPLES)]
    return statistics.median(issued)


def host_us_in_turns(calls: Sequence[Callable[[], object]], seconds: float = 1.0) -> list[float]:
    """The time to issue each of these. They alternate call by call, as a host's speed drifts."""

    def issued(call: Callable[[], object]) -> float:
        call()  # so that it follows its like, as in a program
        return _burst(call, 1)[1]

    with in_a_turn(calls):
        rounds, end = list[list[float]](), time.perf_counter() + seconds
        while len(rounds) < SAMPLES or time.perf_counter() < end:
            rounds.append([issued(call) for call in calls])
    return [statistics.median(times) for times in zip(*rounds)]


def steadiest(sample: Callable[[], list[float]], host: float) -> Timing:
    """From rounds of `sample()`, which gives `SAMPLES` times, until the fastest of them agree.

    Other work on the GPU only ever adds time, and its noise would turn away a clear winner.
    """
    samples: list[float] = []
    for _ in range(_ATTEMPTS):
        samples = sorted(samples + sample())[:SAMPLES]
        if (took := _summary(samples, [host])).spread <= _STEADY * took.device:
            break
    return took


def _queued(calls: Iterator[Callable[[], object]], count: int, host: float) -> float:
    """The GPU's microseconds for each of `count` calls."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    wait = _LEAST_WAIT_US + 1.5 * (count + 1) * host
    for _ in range(_MOST_WAITS):  # a call that synchronises outlasts any wait
        _torch.spin(round(wait * _cycles_per_us(torch.cuda.current_device())))
        next(calls)()  # so that the first to be timed follows its like, as the others do
        start.record()
        for _ in range(count):
            next(calls)()
        end.record()
        was_ahead = not start.query()
        end.synchronize()
        if was_ahead:
            break
        wait *= 2
    return start.elapsed_time(end) * 1e3 / count


@functools.cache
def _cycles_per_us(device: int) -> float:
    marks, cycles = [torch.cuda.Event(enable_timing=True) for _ in range(5)], 2**19
    for mark in marks:
        _torch.spin(cycles)
        mark.record()
    marks[-1].synchronize()
    return cycles / min(start.elapsed_time(end) * 1e3 for start, end in itertools.pairwise(marks))


def time_in_turns(
    calls: Sequence[Callable[[], object]], seconds: float = 0.1, close: float = 0.0
) -> list[Timing]:
    """Time different calls as a program makes them, host and all, in bursts of about `seconds`.

    They take turns, so that a GPU that heats up and slows down is equally slow for each. A host's
    speed changes much sooner, so calls that wait for an unsteady one get many short bursts instead.
    So do all, if the first two are less than the share `close` apart, and they get more while noise
    leaves that in doubt.
    """

    def burst(call: Callable[[], object], count: int) -> tuple[float, float]:
        call()  # the one before may have read weights that this one has to pack again
        return _burst(call, count)

    def turns(length: float, count: int) -> list[_Round]:
        sizes = [max(2, round(length * 1e6 / us)) for us in alone]
        return [list(map(burst, calls, sizes)) for _ in range(count)]

    with in_a_turn(calls):
        alone = [time_alone(call).device for call in calls]
        times = _at_one_pace(turns(seconds, SAMPLES))
        fastest = min(times, key=lambda took: took.device)
        is_unsteady = fastest.waits_for_host and fastest.spread > _STEADY * fastest.device
        if not (is_unsteady or are_close(times, close)):
            return times
        length = max(seconds / 10, 3e-6 * max(alone))
        count = max(SAMPLES, round(_PATIENCE * seconds / length))
        rounds = turns(length, count)
        while close and len(rounds) < _MOST_PATIENCE * count and _is_in_doubt(rounds, close):
            rounds += turns(length, count)
    return _at_one_pace(rounds)


def _at_one_pace(rounds: Sequence[_Round]) -> list[Timing]:
    """Each call's median, once every round is scaled to the usual one's length.

    A host can halve its speed for a while. Plain medians might then come one from a slow round and
    one from a quick one, whereas these are in the ratio that the calls have within a round.
    """
    paces = [statistics.geometric_mean(whole for whole, _ in each) for each in rounds]
    usual = statistics.median(paces)
    scales = [usual / pace for pace in paces]
    return [
        replace(_summary(whole, issued), device=statistics.median(map(operator.mul, whole, scales)))
        for whole, issued in (zip(*bursts) for bursts in zip(*rounds))
    ]


def _is_in_doubt(rounds: Sequence[_Round], share: float) -> bool:
    """Whether the first two calls may be within this share, and their ratio is still rough."""
    ratios = [each[0][0] / each[1][0] for each in rounds]
    low, median, high = statistics.quantiles(ratios, n=4)
    margin = 1.57 * (high - low) / math.sqrt(len(ratios))  # a median's, with 95% confidence
    return margin > _PRECISE and abs(median - 1) < share + margin


def are_close(times: Sequence[Timing], share: float) -> bool:
    """Whether the first two differ by less than this share."""
    return len(times) > 1 and abs(times[0].device - times[1].device) < share * times[0].device


def time_briefly(call: Callable[[], object]) -> Timing:
    """In three short bursts, host and all, for a time that is only shown."""
    with in_a_turn([call]):
        count = max(1, round(_BRIEF_US / _burst(call, 1)[0]))
        return _summary(*zip(*(_burst(call, count) for _ in range(3))))


def time_alone(call: Callable[[], object]) -> Timing:
    """A quick time for single calls on an idle GPU, host and all."""
    with in_a_turn([call]):
        samples = [_burst(call, 1)]
        while len(samples) < _WARM_UPS and samples[-1][0] < _LONG_US:
            samples.append(_burst(call, 1))
    whole, issued = min(samples)
    return Timing(whole, 0.0, issued)


def _burst(call: Callable[[], object], count: int) -> tuple[float, float]:
    """The microseconds a call until all have finished, and until all have been issued."""
    torch.cuda.current_stream().synchronize()
    began = time.perf_counter()
    for _ in range(count):
        call()
    issued = time.perf_counter()
    torch.cuda.current_stream().synchronize()
    return (time.perf_counter() - began) * 1e6 / count, (issued - began) * 1e6 / count


def _summary(device: Sequence[float], host: Sequence[float]) -> Timing:
    low, median, high = statistics.quantiles(device, n=4)
    return Timing(median, high - low, statistics.median(host))


@contextlib.contextmanager
def on_side_stream() -> Iterator[None]:
    """Run after what the current stream holds, without holding up what it is given next."""
    stream = _side_stream(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        stream.synchronize()


@functools.cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """One for each device: BLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)
