"""Timing short calls on a GPU as they run in a model: back to back, with nothing in the cache."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

_MOST_COPIES = 64
_GRAPH_US = 400  # enough work in one replay to hide the cost of starting it
_REPLAYS = 9
_WARM_UPS = 5  # the first call may compile, and a later one record its launches
_LONG_US = 50_000
_ATTEMPTS, _STEADY = 6, 0.03
_PATIENCE = 25  # for an unsteady host, in lengths of a usual burst
_HOST_BOUND = 0.8  # the share of a call's time that passes before it has all been issued


@dataclass(frozen=True)
class Timing:
    """Microseconds a call."""

    device: float
    spread: float
    """The interquartile range of `device` over the replays."""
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
    """Time calls that do the same work on different inputs, on the current device."""
    with in_a_turn(calls):
        return _time_calls(calls)


def _time_calls(calls: Sequence[Callable[[], object]]) -> Timing:
    for _ in range(_WARM_UPS):
        calls[0]()
    torch.cuda.synchronize()
    issued, began = [], time.perf_counter()
    for index in range(max(len(calls), _REPLAYS)):
        start = time.perf_counter()
        calls[index % len(calls)]()
        issued.append((time.perf_counter() - start) * 1e6)
    torch.cuda.synchronize()
    rough = (time.perf_counter() - began) * 1e6 / len(issued)
    count = len(calls) * max(1, round(_GRAPH_US / min(rough / 4, _GRAPH_US) / len(calls)))

    graph, stream = torch.cuda.CUDAGraph(), _side_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        calls[0]()  # libraries allocate a workspace on their first call in a stream
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            for index in range(count):
                calls[index % len(calls)]()
        finally:
            graph.capture_end()
        # Another process on the GPU only ever adds time, so noisy replays are made up for with
        # more, and the fastest count. Otherwise the noise would turn away a clear winner.
        samples: list[float] = []
        for _ in range(_ATTEMPTS):
            samples = sorted(samples + [us / count for us in _replayed(graph)])[:_REPLAYS]
            took = _summary(samples, issued)
            if took.spread <= _STEADY * took.device:
                break
    return took


def _replayed(graph: torch.cuda.CUDAGraph) -> list[float]:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    return [start.elapsed_time(end) * 1e3 for start, end in itertools.pairwise(marks)]


def time_in_turns(calls: Sequence[Callable[[], object]], seconds: float = 0.1) -> list[Timing]:
    """Time different calls as a program makes them, host and all, in bursts of about `seconds`.

    They take turns, so that a GPU that heats up and slows down is equally slow for each. A host's
    speed changes much sooner, so calls that wait for an unsteady one get many short bursts instead.
    """

    def burst(call: Callable[[], object], count: int) -> tuple[float, float]:
        call()  # the one before may have read weights that this one has to pack again
        return _burst(call, count)

    def turns(length: float, count: int) -> list[Timing]:
        sizes = [max(2, round(length * 1e6 / us)) for us in alone]
        rounds = [list(map(burst, calls, sizes)) for _ in range(count)]
        return [_summary(*zip(*bursts)) for bursts in zip(*rounds)]

    with in_a_turn(calls):
        alone = [time_alone(call).device for call in calls]
        times = turns(seconds, _REPLAYS)
        fastest = min(times, key=lambda took: took.device)
        if fastest.waits_for_host and fastest.spread > _STEADY * fastest.device:
            length = max(seconds / 10, 3e-6 * max(alone))
            times = turns(length, max(_REPLAYS, round(_PATIENCE * seconds / length)))
    return times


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
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(count):
        call()
    issued = time.perf_counter()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) * 1e6 / count, (issued - began) * 1e6 / count


def _summary(device: Sequence[float], host: Sequence[float]) -> Timing:
    low, median, high = statistics.quantiles(device, n=4)
    return Timing(median, high - low, statistics.median(host))


_STREAMS: dict[int, torch.cuda.Stream] = {}


def _side_stream() -> torch.cuda.Stream:
    """One for each device: BLAS keeps a workspace for every stream that it has seen."""
    device = torch.cuda.current_device()
    if device not in _STREAMS:
        _STREAMS[device] = torch.cuda.Stream()
    return _STREAMS[device]
