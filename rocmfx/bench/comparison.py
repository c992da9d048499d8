"""Eager, Inductor and rocmfx side by side on this GPU: time, error, memory and compile time."""

import collections
import contextlib
import copy
import functools
import gc
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from rocmfx import _torch, _triton, accuracy, messages, strided
from rocmfx.backend import backend
from rocmfx.bench import launches, replays
from rocmfx.bench.launches import Launch
from rocmfx.bench.training import Step, Stepped
from rocmfx.checks import timing
from rocmfx.reporting import decisions
from rocmfx.runtime import churn, packs, watching

FORMAT_VERSION = 1

_WITHOUT = "without "
# A GPU's clock alone can put the same code 3% apart, so a result this close is timed for longer.
_CLOSE = 0.05
_QUEUED_ROUNDS = 3
_FREEING_S = 0.05  # for autograd's thread to let go of the last call's gradients
_MEASURING_BYTES = 2**32  # about the most that rocmfx takes to check and time a site

memory_watchers: list[Callable[[int], None]] = []
"""Each is told about how many bytes a comparison still needs, once it has run in fp32 and eager."""


@dataclass(frozen=True)
class Result:
    time_us: float
    spread_us: float
    error: float
    """Relative L2, against the same computation in fp32."""
    peak_bytes: int
    """Beyond the model and its inputs, counting packed copies of weights."""
    first_call_s: float
    """Compiling and measuring, less whatever the caches held."""


@dataclass(frozen=True)
class Comparison:
    label: str
    results: dict[str, Result]
    report: decisions.Report
    beside_us: dict[str, float] = field(default_factory=dict)
    """Other times to judge it by, such as that of copying as many bytes."""
    notes: list[str] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)
    """What else it has shown, and is no time."""
    launches: dict[str, list[Launch]] = field(default_factory=dict)
    """Those of one call, for each contender that was profiled."""

    @property
    def speedup(self) -> float:
        """Of rocmfx over Inductor."""
        return self.results["inductor"].time_us / self.results["rocmfx"].time_us

    @property
    def kernels(self) -> dict[str, int]:
        names = (name for x in self.report.decisions for name in (x.kernel, x.backward_kernel))
        return dict(collections.Counter(filter(None, names)))

    @property
    def gain_by_pass(self) -> dict[str, float]:
        """Each pass's share of the time saved: what turning it off loses, of all such losses."""
        ours = self.results["rocmfx"].time_us
        runs = {name: x for name, x in self.results.items() if name.startswith(_WITHOUT)}
        losses = {name.removeprefix(_WITHOUT): max(x.time_us - ours, 0) for name, x in runs.items()}
        passes = {x.pass_name for x in self.report.decisions if x.applied}
        losses = dict.fromkeys(passes, 1.0) if len(passes) == 1 else losses
        total = sum(losses.values())
        return {name: loss / total for name, loss in losses.items() if total and self.speedup > 1}

    def to_dict(self) -> dict[str, Any]:
        results = {name: asdict(result) for name, result in self.results.items()}
        heading, *decided = self.report.table()
        heading = tuple(map(str.lower, heading))
        derived = {
            "speedup": self.speedup,
            "kernels": self.kernels,
            "gain_by_pass": self.gain_by_pass,
            "beside_us": self.beside_us,
            "notes": self.notes,
            "figures": self.figures,
            "launches": {name: launches.by_kernel(x) for name, x in self.launches.items()},
            "decisions": [dict(zip(heading, row)) for row in decided],
        }
        return {"label": self.label, "results": results, **derived}

    def __str__(self) -> str:
        kernels = ", ".join(f"{count} x {name}" for name, count in self.kernels.items())
        lines = [
            f"{self.label}: {self.speedup:.2f}x Inductor, with {kernels or 'nothing replaced'}"
        ]
        for name, x in self.results.items():
            lines.append(
                f"  {name:<22} {x.time_us:>10.1f} us +-{x.spread_us:<7.1f} error {x.error:.1e}"
                f"  peak {messages.size(x.peak_bytes):>10}  first call {x.first_call_s:5.1f} s"
            )
        width = max([22, *map(len, self.beside_us)])
        lines += [f"  {name:<{width}} {took:>10.1f} us" for name, took in self.beside_us.items()]
        lines += [f"  {name}: {figure:.3g}" for name, figure in self.figures.items()]
        if len(shares := self.gain_by_pass) > 1:
            lines.append(
                "  share of the gain: " + ", ".join(f"{k} {v:.0%}" for k, v in shares.items())
            )
        return "\n".join([*lines, *(f"  Note: {text}" for text in self.notes)])


@contextlib.contextmanager
def sharing_weights() -> Iterator[None]:
    """For contenders on one model. Each reads the weights, which to another looks like a write.

    In here that costs one repack, in the untimed call with which each turn begins.
    """
    with churn.excused(), watching.as_sole_user():
        yield


@torch.no_grad()
@sharing_weights()
def compare(
    label: str,
    model: Callable[..., Any],
    args: Sequence[Any],
    *,
    kwargs: Mapping[str, Any] | None = None,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    peers: Mapping[str, Callable[..., Any]] | None = None,
    variants: Mapping[str, Mapping[str, Any]] | None = None,
    others: Mapping[str, Callable[..., Any]] | None = None,
    by_pass: bool = False,
    kernel_only: bool = False,
    gpu_time: bool = False,
    profiles: bool = False,
    truth: Any = None,
    first_args: Sequence[Any] | None = None,
    trains: bool = False,
) -> Comparison:
    """Time `model(*args)` in eager, under Inductor, under rocmfx, and as `peers` do it.

    `variants` are further runs of rocmfx, each with more options, and `by_pass` adds one without
    each pass. Whole calls are timed, host and all: eager briefly, and the rest taking turns. With
    `kernel_only` they are instead replayed in a CUDA graph, on enough copies of `args` (modules
    too) to defeat the cache. `gpu_time` puts beside them each compiled call's time when it need not
    wait for the host, and that of `others`: models that rocmfx compiles too, whose results are not
    compared. Peers and variants are then judged by that time, so their whole calls get a brief one.
    `profiles` adds each one's host time and launches, and leaves the process unfit for timing.
    `truth` replaces the result in fp32. With `first_args`, the model is compiled with
    `dynamic=True` by a call on those. If it `trains`, each call also computes every gradient.
    """
    torch.compiler.reset()
    options = {"mode": mode, **(options or {})}
    if kernel_only:  # decide as for CUDA graphs, but leave capturing them to the timer
        options |= {"mode": mode or "reduce-overhead", "inductor": {"triton.cudagraphs": False}}
    kwargs = dict(kwargs or {})
    truths = _tensors(_in_fp32(model, args, kwargs, trains) if truth is None else truth)
    torch.cuda.empty_cache()
    calls, facts, notes, dynamic = {}, {}, [], first_args is not None

    def enter(name: str, contender: Callable[..., Any]) -> None:
        messages.progress(f"{label}: running {name}")
        calls[name] = functools.partial(Step(contender, model) if trains else contender, **kwargs)
        packed_before, began = packs.total_bytes(), time.perf_counter()
        calls[name](*(args if first_args is None else first_args))
        torch.cuda.synchronize()
        first_call = time.perf_counter() - began
        if dynamic and _compiles_again(calls[name], args):
            notes.append(f"{name} compiled again for the sizes that are timed.")
        error, peak = _error_and_peak(calls[name], args, truths)
        facts[name] = error, peak + packs.total_bytes() - packed_before, first_call

    def ours(which: Callable[..., Any] = model, **more: Any) -> Callable[..., Any]:
        return torch.compile(which, backend=backend, options=options | more, dynamic=dynamic)

    def whole(name: str) -> Callable[[], Any]:
        return functools.partial(calls[name], *args)

    enter("eager", model)
    times = {}
    if not kernel_only:
        times["eager"] = timing.time_briefly(whole("eager"))
        _settle(facts["eager"][1])
    enter("inductor", torch.compile(model, mode=mode, dynamic=dynamic))
    before = len(decisions.report().decisions)
    enter("rocmfx", ours())
    made = decisions.report().decisions[before:]
    report = decisions.Report(
        made, flops=sum(x.flops for x in made), weight_bytes=sum(x.weight_bytes for x in made)
    )
    passes = dict.fromkeys(x.pass_name for x in report.decisions if x.applied and by_pass)
    without = {_WITHOUT + name: {name: False} for name in passes if len(passes) > 1}
    for name, more in {**(variants or {}), **without}.items():
        enter(name, ours(**more))
    for name, peer in (peers or {}).items():
        enter(name, peer)
    truths.clear()
    if kernel_only:
        copies = _cold_copies(args)
        each = {name: [functools.partial(calls[name], *x) for x in copies] for name in calls}
        times["eager"] = replays.time_replayed(each.pop("eager"))
        times.update(zip(each, replays.time_in_rounds([*each.values()], _CLOSE)))
    else:
        rivals = ["inductor", "rocmfx"] if gpu_time else [x for x in calls if x not in times]
        times.update(zip(rivals, timing.time_in_turns([*map(whole, rivals)], close=_CLOSE)))
        times |= {x: timing.time_briefly(whole(x)) for x in calls if x not in times}
    results = {x: Result(times[x].device, times[x].spread, *facts[x]) for x in calls}
    calls |= {name: functools.partial(ours(x), **kwargs) for name, x in (others or {}).items()}
    queued = {x: whole(x) for x in calls if gpu_time and x != "eager"}
    found = Comparison(label, results, report, _queued(queued, profiles) if queued else {}, notes)
    if profiles:
        found.launches.update(x for x in zip(queued, launches.of_each([*queued.values()])) if x[1])
        notes += ["the profiler saw no launch on this GPU."] * (not found.launches)
    return found


def on_gpu(contender: str) -> str:
    """The key in `beside_us` of what `gpu_time` measures."""
    return f"{contender}, GPU time"


def on_host(contender: str) -> str:
    """The key in `beside_us` of the time to issue a call, which `profiles` adds."""
    return f"{contender}, host time"


def machine() -> str:
    card, triton = torch.cuda.get_device_name(), _triton.triton.__version__
    return f"{card}, torch {torch.__version__}, Triton {triton}"


def _settle(eagers_peak: int) -> None:
    torch.cuda.empty_cache()
    for tell in memory_watchers:
        tell(torch.cuda.memory_allocated() + max(eagers_peak, _MEASURING_BYTES))


def _queued(calls: Mapping[str, Callable[[], Any]], with_host: bool) -> dict[str, float]:
    """Each call's GPU time. Where its host time is wanted too, that is the median of rounds."""
    with timing.in_a_turn([*calls.values()]):
        count = _QUEUED_ROUNDS if with_host else 1
        rounds = [[timing.time_calls([call]) for call in calls.values()] for _ in range(count)]
        host = timing.host_us_in_turns([*calls.values()]) if with_host else []
    device = [statistics.median(took.device for took in times) for times in zip(*rounds)]
    return dict(zip(map(on_gpu, calls), device)) | dict(zip(map(on_host, calls), host))


def _compiles_again(call: Callable[..., Any], args: Sequence[Any]) -> bool:
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            call(*args)
    except RuntimeError:  # any other cause raises again
        call(*args)
        return True
    return False


def _error_and_peak(
    call: Callable[..., Any], args: Sequence[Any], truths: list[Tensor]
) -> tuple[float, int]:
    # What an earlier call left would come off the peak, if it were freed during this one.
    gc.collect()
    time.sleep(_FREEING_S)
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    call(*args)  # under CUDA graphs the second call records, and so still allocates
    peak = torch.cuda.max_memory_allocated() - held
    return max(map(accuracy.error, _tensors(call(*args)), truths), default=0.0), peak


def _tensors(result: Any) -> list[Tensor]:
    if isinstance(result, Stepped):
        return result.compared()
    return [leaf for leaf in _torch.tree_leaves(result) if isinstance(leaf, Tensor)]


def _in_fp32(
    model: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], trains: bool
) -> Any:
    def widened(given: Any) -> Any:
        if isinstance(given, nn.Module):
            return copy.deepcopy(given).float()
        if not isinstance(given, Tensor):
            return given
        return accuracy.widened(given).detach().requires_grad_(given.requires_grad)

    args, kwargs = _torch.tree_map(widened, (tuple(args), kwargs))
    cudnn = torch.backends.cudnn
    autotunes, cudnn.benchmark = cudnn.benchmark, False  # this call is not timed
    try:
        wide = widened(model)
        return (Step(wide, wide) if trains else wide)(*args, **kwargs)
    finally:
        cudnn.benchmark = autotunes


def _cold_copies(args: Sequence[Any]) -> list[Sequence[Any]]:
    def duplicate(given: Any) -> Any:
        if isinstance(given, nn.Module):
            return copy.deepcopy(given)
        return strided.copy_of(given) if isinstance(given, Tensor) else given

    modules = [leaf for leaf in _torch.tree_leaves(args) if isinstance(leaf, nn.Module)]
    tensors = _tensors([args, *(dict(module.state_dict()) for module in modules)])
    parts = [part for tensor in tensors for part in _torch.inner_tensors(tensor)]
    count = timing.cold_copies(sum(map(strided.footprint, parts)), parts[0].device)
    return [args, *(_torch.tree_map(duplicate, tuple(args)) for _ in range(count - 1))]
