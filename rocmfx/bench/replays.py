"""Timing short calls in a CUDA graph. A benchmark has its process to itself, and so may capture."""

import itertools
from collections.abc import Callable, Sequence

import torch

from rocmfx.checks import timing
from rocmfx.checks.timing import Timing

_GRAPH_US = 400  # enough work in one replay to hide the cost of starting it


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
