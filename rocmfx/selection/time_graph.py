"""Timing a whole rewritten graph beside Inductor's, where timing its sites cannot tell.

Without CUDA graphs, a graph of short kernels runs as fast as the host can issue them. Time saved
on the GPU then buys nothing, and time spent on launching is paid in full.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from rocmfx import _torch, messages
from rocmfx._torch import dynamo, inductor
from rocmfx.checks import timing
from rocmfx.checks.timing import Timing
from rocmfx.graph.capture import Captured
from rocmfx.graph.choice import Choice
from rocmfx.reporting.decisions import Report, undone
from rocmfx.runtime import churn, packs
from rocmfx.selection.cache import fingerprint
from rocmfx.selection.readings import Measurement
from rocmfx.selection.time_site import BASELINE, Measurer

Compiled = Callable[..., Any]

_OURS = "rocmfx"
_SURELY_QUICKER = 0.75  # our sites' launch time over Inductor's, with room for the host's noise
_TIE = 1.01
_NOT_TIMED = (
    "a graph's kernels are quicker on the GPU but slower to launch, and it cannot be timed whole. "
    'If it waits for its host, it may be slower than Inductor: mode="reduce-overhead" mends that.'
)


def faster_of(
    ours: Callable[[], Compiled],
    theirs: Callable[[], Compiled],
    inputs: Sequence[Any],
    captured: Captured,
    choices: Sequence[Choice],
    measurer: Measurer,
    report: Report,
) -> Compiled:
    """Compile with `ours`, or with `theirs` if that graph is faster. `report` is told of it.

    Both take `inputs`, the arguments of Dynamo's graph.
    """
    launches = [choice.launch_us for choice in choices if choice.launch_us]
    if measurer.under_graphs or len(launches) < len(choices):
        return ours()
    our_launches, their_launches = (sum(pair[side] for pair in launches) for side in (0, 1))
    if our_launches <= _SURELY_QUICKER * their_launches:
        return ours()
    if not _can_rehearse(captured):
        if our_launches > their_launches:
            report.note(_NOT_TIMED)
        return ours()
    values = [_torch.hint(value) for value in inputs]
    tensors = [value for value in captured.inputs.values() if isinstance(value, Tensor)]
    device = next(filter(measurer.can_measure, (tensor.device for tensor in tensors)), None)
    if device is None:
        return ours()
    captured.module.recompile()
    layouts = [(x.dtype, x.shape, x.stride()) for x in tensors]
    key = fingerprint(device, [captured.module.code, layouts, measurer.lasting_settings])
    ours, theirs = functools.cache(ours), functools.cache(theirs)
    times, discard_packs = measurer.cache.load(key), packs.checkpoint()
    if not times and (times := dict(_rehearse(ours(), theirs, values, device))):
        measurer.cache.store(key, times, lambda outcome: True)
    captured.readings.append(Measurement(key, times))
    mine, other = times.get(_OURS), times.get(BASELINE)
    if isinstance(mine, Timing) and isinstance(other, Timing):
        comparison = f"{mine.device:.0f} us, against Inductor's {other.device:.0f} us"
        if mine.device > _TIE * other.device:
            discard_packs()
            _withdraw(report, comparison)
            return theirs()
        report.note(f"a graph that waits for its host was timed whole: {comparison}.")
    return ours()


def _can_rehearse(captured: Captured) -> bool:
    """Whether a call is all the work, and leaves no mark: no write, collective or other's op.

    Nor may it draw random numbers. Putting the generator back would repeat another thread's draws.
    """

    def is_harmless(node: Node) -> bool:
        if not node.op.startswith("call") or _torch.is_pure(node):
            return True
        return (
            _torch.is_aten(node) and not _torch.is_random(node) and "print" not in str(node.target)
        )

    if captured.trains or captured.is_a_piece:
        return False
    is_written = any(map(captured.writers_of, captured.inputs))
    if is_written or captured.communicates or captured.boundary.is_distributed:
        return False
    nodes = captured.module.graph.nodes
    values = _torch.tree_leaves([node.meta.get("val") for node in nodes])
    gpus = {x.device for x in values if isinstance(x, Tensor) and x.is_cuda}
    # Only one GPU is waited for.
    return len(gpus) <= 1 and all(map(is_harmless, nodes))


def _rehearse(
    ours: Compiled,
    theirs: Callable[[], Compiled],
    values: Sequence[Any],
    device: torch.device,
) -> dict[str, Timing]:
    """Time our graph, and Inductor's too if ours turns out to wait for the host."""
    compiled = {_OURS: ours}

    def timed(method: Callable[[Sequence[Compiled]], list[Timing]]) -> dict[str, Timing]:
        calls = [functools.partial(run, *values) for run in compiled.values()]
        with inductor.outside_the_compile(), _torch.on_device(device), churn.excused():
            return dict(zip(compiled, method(calls)))

    try:
        times = timed(lambda calls: [timing.time_alone(calls[0])])
        if not times[_OURS].waits_for_host:
            return times
        messages.progress("timing the whole graph, which waits for its host")
        compiled[BASELINE] = theirs()
        return timed(lambda calls: timing.time_in_turns(calls, seconds=0.03))
    except dynamo.CONTROL_FLOW:
        raise
    except Exception as error:  # out of memory, or what the real call is about to raise too
        messages.log.debug("a rehearsal failed", exc_info=error)
        return {}


def _withdraw(report: Report, comparison: str) -> None:
    reason = (
        f"the whole graph waits for its host, and took {comparison}: "
        'mode="reduce-overhead" removes that wait'
    )
    report.decisions[:] = [undone(x, reason) if x.applied else x for x in report.decisions]
