"""Eager, Inductor and rocmfx side by side on this GPU: time, error, memory and compile time."""

import collections
import copy
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rocmfx import _torch, accuracy, decisions, messages, packs, timing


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

    @property
    def speedup(self) -> float:
        """Of rocmfx over Inductor."""
        return self.results["inductor"].time_us / self.results["rocmfx"].time_us

    @property
    def kernels(self) -> dict[str, int]:
        return dict(collections.Counter(x.kernel for x in self.report.decisions if x.kernel))

    def __str__(self) -> str:
        kernels = ", ".join(f"{count} x {name}" for name, count in self.kernels.items())
        lines = [
            f"{self.label}: {self.speedup:.2f}x Inductor, with {kernels or 'nothing replaced'}"
        ]
        for name, x in self.results.items():
            lines.append(
                f"  {name:<16} {x.time_us:>10.1f} us +-{x.spread_us:<7.1f} error {x.error:.1e}"
                f"  peak {messages.size(x.peak_bytes):>10}  first call {x.first_call_s:5.1f} s"
            )
        return "\n".join(lines)


@torch.no_grad()
def compare(
    label: str,
    model: Callable[..., Any],
    args: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    peers: Mapping[str, Callable[..., Any]] | None = None,
    variants: Mapping[str, Mapping[str, Any]] | None = None,
    kernel_only: bool = False,
    truth: Any = None,
) -> Comparison:
    """Time `model(*args)` in eager, under Inductor, under rocmfx with `options`, and as `peers` do it.

    `variants` are further runs of rocmfx, each with more options. Whole calls are timed, host and
    all, taking turns. With `kernel_only` they are instead replayed in a CUDA graph, on enough
    copies of `args` (modules too) to defeat the cache. `truth` replaces the result in fp32.
    """
    torch.compiler.reset()
    options = {"mode": mode, **(options or {})}
    if kernel_only:  # decide as for CUDA graphs, but leave capturing them to the timer
        options |= {"mode": mode or "reduce-overhead", "inductor": {"triton.cudagraphs": False}}
    ours = {"rocmfx": options} | {name: options | dict(x) for name, x in (variants or {}).items()}
    contenders = {
        "eager": model,
        "inductor": torch.compile(model, mode=mode, dynamic=False),
        **{
            k: torch.compile(model, backend="rocmfx", options=x, dynamic=False)
            for k, x in ours.items()
        },
        **(peers or {}),
    }
    truths = _tensors(_in_fp32(model, args) if truth is None else truth)
    facts = {}
    for name, contender in contenders.items():
        messages.progress(f"{label}: running {name}")
        before = len(decisions.report().decisions)
        facts[name] = _first_calls(contender, args, truths)
        if name == "rocmfx":
            report = decisions.Report(decisions.report().decisions[before:])
    del truths
    if kernel_only:
        copies = _cold_copies(args)
        times = [
            timing.time_calls([functools.partial(f, *x) for x in copies])
            for f in contenders.values()
        ]
    else:
        times = timing.time_in_turns([functools.partial(f, *args) for f in contenders.values()])
    results = {name: Result(t.device, t.spread, *facts[name]) for name, t in zip(contenders, times)}
    return Comparison(label, results, report)


def _first_calls(
    call: Callable[..., Any], args: Sequence[Any], truths: list[Tensor]
) -> tuple[float, int, float]:
    """Error, peak memory, and the time of the first call."""
    packed_before, began = packs.total_bytes(), time.perf_counter()
    call(*args)
    torch.cuda.synchronize()
    first_call = time.perf_counter() - began
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    call(*args)  # under CUDA graphs this one records, and so still allocates
    peak = torch.cuda.max_memory_allocated() - held + packs.total_bytes() - packed_before
    error = max(map(accuracy.error, _tensors(call(*args)), truths), default=0.0)
    return error, peak, first_call


def _tensors(result: Any) -> list[Tensor]:
    return [leaf for leaf in _torch.tree_leaves(result) if isinstance(leaf, Tensor)]


def _in_fp32(model: Callable[..., Any], args: Sequence[Any]) -> Any:
    def widened(given: Any) -> Any:
        if isinstance(given, nn.Module):
            return copy.deepcopy(given).float()
        return accuracy.widened(given) if isinstance(given, Tensor) else given

    return widened(model)(*_torch.tree_map(widened, tuple(args)))


def _cold_copies(args: Sequence[Any]) -> list[Sequence[Any]]:
    def duplicate(given: Any) -> Any:
        if isinstance(given, nn.Module):
            return copy.deepcopy(given)
        return timing.copy_of(given) if isinstance(given, Tensor) else given

    modules = [leaf for leaf in _torch.tree_leaves(args) if isinstance(leaf, nn.Module)]
    tensors = _tensors([args, *(dict(module.state_dict()) for module in modules)])
    parts = [part for tensor in tensors for part in _torch.inner_tensors(tensor)]
    count = timing.cold_copies(sum(map(timing.footprint, parts)), parts[0].device)
    return [args, *(_torch.tree_map(duplicate, tuple(args)) for _ in range(count - 1))]
