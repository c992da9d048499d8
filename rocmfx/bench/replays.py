"""Timing short calls in a CUDA graph. A benchmark has its process to itself, and so may capture."""

import bisect
import itertools
from collections.abc import Callable, Sequence

import torch

from rocmfx.checks import timing
from rocmfx.checks.timing import Timing

_GRAPH_US = 400  # enough work in one replay to hide the cost of starting it
_FEWEST_ROUNDS, _ENOUGH_ROUNDS, _MOST_ROUNDS, _STEADY = 3, 9, 21, 1.02
_CLOSE_ROUNDS = 41


def time_in_rounds(
    contenders: Sequence[Sequence[Callable[[], object]]], close: float
) -> list[Timing]:
    """The median of rounds in which they take turns, since a GPU's clock follows its load.

    Each round reverses the order. More rounds follow while those so far disagree: any of them at
    first, and then their middle half, since one stray round would never agree with the rest. More
    still follow while the first two contenders are less than the share `close` apart.
    """
    rounds: list[list[Timing]] = [[] for _ in contenders]
    for count in range(1, _CLOSE_ROUNDS + 1):
        for calls, times in [*zip(contenders, rounds)][:: 1 if count % 2 else -1]:
            bisect.insort(times, time_replayed(calls), key=lambda took: took.device)
        medians = [times[count // 2] for times in rounds]
        strays = count // 4 if count >= _ENOUGH_ROUNDS else 0
        agree = all(x[-1 - strays].device <= _STEADY * x[strays].device for x in rounds)
        is_enough = count >= (_FEWEST_ROUNDS if agree else _MOST_ROUNDS)
        if is_enough and not timing.are_close(medians, close):
            break
    return medians


def time_replayed(calls: Sequence[Callable[[], object]]) -> Timing:
    """Time calls that do the same work on different inputs, on the current device."""
    with timing.in_a_turn(calls), timing.on_side_stream():
        host, rough = timing.host_us(calls), timing.time_alone(calls[0]).device
        count = len(calls) * max(1, round(_GRAPH_US / min(rough / 4, _GRAPH_US) / len(calls)))
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            for call in itertools.islice(itertools.cycle(calls), count):
                call()
        finally:
            graph.capture_end()
        return timing.steadiest(lambda: [us / count for us in _replayed(graph)], host)


def _replayed(graph: torch.cuda.CUDAGraph) -> list[float]:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(timing.SAMPLES + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    return [start.elapsed_time(end) * 1e3 for start, end in itertools.pairwise(marks)]
