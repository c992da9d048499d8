"""The launches of one call as the profiler sees them, inside CUDA graphs too."""

import collections
import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import profiler

from rocmfx.checks import timing

DEVICE_TYPE = "CUDA"
"""As the profiler names it, on ROCm too."""


class Launch(NamedTuple):
    name: str
    us: float


def of_each(calls: Sequence[Callable[[], object]]) -> list[list[Launch]]:
    """Each call's kernels and copies, in order. None are found where the GPU cannot be profiled.

    The profiler may leave the process slower at launching, so nothing should be timed after this.
    """
    _profiled(calls[0])  # it takes seconds to start, for which other processes need not wait
    with timing.in_a_turn(calls):
        return list(map(_profiled, calls))


def _profiled(call: Callable[[], object]) -> list[Launch]:
    call()  # the one before may have read weights that this one has to pack again
    torch.cuda.synchronize()
    with profiler.profile(activities=[getattr(profiler.ProfilerActivity, DEVICE_TYPE)]) as profile:
        call()
        torch.cuda.synchronize()
    events = [x for x in profile.events() or () if x.device_type.name == DEVICE_TYPE]
    events.sort(key=lambda x: x.time_range.start)
    return [Launch(x.name, x.time_range.elapsed_us()) for x in events if not x.is_user_annotation]


def a_layer(launches: Sequence[Launch], layers: int) -> float:
    """How many each of a model's equal layers makes, without those made once for all of them.

    It is the larger of two counts, since each can miss some: the kernels that come about once a
    layer or more, and the usual distance from such a kernel to the same one of the next layer.
    """
    places = collections.defaultdict[str, list[int]](list)
    for place, launch in enumerate(launches):
        places[launch.name].append(place)
    repeated = sum(round(len(x) / layers) for x in places.values())
    once = (x for x in places.values() if len(x) == layers > 1)
    distances = (statistics.median(b - a for a, b in itertools.pairwise(x)) for x in once)
    return max([repeated, *distances])


def by_kernel(launches: Sequence[Launch]) -> list[dict[str, Any]]:
    """Each kernel's count and whole time, in the order of their first launches."""
    times = collections.defaultdict[str, list[float]](list)
    for name, us in launches:
        times[name].append(us)
    return [{"name": name, "count": len(us), "us": sum(us)} for name, us in times.items()]
