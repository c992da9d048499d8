"""Trying aiter's code in another process before this one calls it, or even imports aiter.

aiter may call `exit(1)`, abort, hang, or compile for minutes. Each variant of a kernel has a probe
and a verdict of its own. Verdicts are kept with the measurements, for this aiter on this GPU.
"""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rocmfx import messages
from rocmfx.checks import subprocesses
from rocmfx.kernels import aiter_library
from rocmfx.kernels.aiter_base import AiterKernel, Variant
from rocmfx.problems import Problem
from rocmfx.selection.cache import MeasurementCache, fingerprint
from rocmfx.targets import Target

TIMEOUT_S = 1200  # its C++ modules are compiled on first use

_PASSED, _IMPORTED, _PREFIX = "passed", "imported", "rocmfx probe: "
# A busy machine, a full GPU or a signal from outside says nothing about aiter.
_TRANSIENT = re.compile(
    r"did not finish|out ?of ?memory|MemoryError|(bad_|cannot |failed to )alloc"
    r"|SIG(KILL|TERM|INT|HUP)",
    re.IGNORECASE,
)

_passed: set[object] = set()  # apply_swizzle asks on every call


class Trouble(NamedTuple):
    reason: str
    is_general: bool
    """It rules the kernel out at every site, and not just at those that reach one variant."""


class _Probe(NamedTuple):
    kernel: AiterKernel[Any]
    variant: Variant[Any]
    target: Target
    device: torch.device


def why_unusable(
    kernel: AiterKernel[Any],
    problem: Problem,
    target: Target,
    *,
    device: torch.device,
    cache_dir: Path | None,
    is_tuned: bool,
) -> Trouble | None:
    """None once every variant that `problem` can reach has passed, and aiter is ready to call."""
    variants = () if aiter_library.why_absent() else kernel.variants(problem, target, is_tuned)
    return why_variants_unusable(kernel, variants, target, device, cache_dir)


def why_variants_unusable(
    kernel: AiterKernel[Any],
    variants: Sequence[Variant[Any]],
    target: Target,
    device: torch.device,
    cache_dir: Path | None,
) -> Trouble | None:
    if reason := aiter_library.why_absent() or aiter_library.why_not_on(device):
        return Trouble(reason, is_general=True)
    for variant in variants:
        probe = _Probe(kernel, variant, target, device)
        if (memo := (aiter_library.version(), probe)) not in _passed:
            if trouble := _why_failed(probe, MeasurementCache(cache_dir)):
                return trouble
            _passed.add(memo)
    if reason := aiter_library.why_missing(*kernel.aiter_functions) or kernel.why_not_ready(device):
        return Trouble(reason, is_general=True)
    return None


def _why_failed(probe: _Probe, cache: MeasurementCache) -> Trouble | None:
    """By the stored verdict, else by a new one. An aiter that cannot be imported is tried once."""
    kernel, variant, target, device = probe
    facts = "probe", target.name, aiter_library.switches()
    import_key = fingerprint(device, facts)
    variant_key = fingerprint(device, [*facts, kernel.name, variant])
    if not cache.load(import_key) and not cache.load(variant_key):
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            reason = (
                "aiter cannot be probed while a CUDA graph is captured: warm the model up first"
            )
            return Trouble(reason, is_general=False)
        messages.progress(f"trying {kernel.name} ({variant}); aiter may compile for minutes")
        was_imported, found = _run(probe)
        cache.store(variant_key if was_imported else import_key, {"probe": found}, _lasts)
    own = cache.load(variant_key).get("probe")
    if (verdict := own or cache.load(import_key).get("probe")) == _PASSED:
        return None
    again = f"delete {cache.folder}" if _lasts(verdict) else "start a new process"
    reason = f"{verdict} (to try again, {again})"
    return Trouble(f"for {variant}: {reason}" if own else reason, is_general=not own)


def _lasts(verdict: object) -> bool:
    return not _TRANSIENT.search(str(verdict))


def _run(probe: _Probe) -> tuple[bool, str]:
    """Whether the subprocess got as far as importing aiter, and its verdict."""
    lines, exit_code = subprocesses.run_afresh(functools.partial(_try, probe), TIMEOUT_S)
    said = [line.removeprefix(_PREFIX) for line in lines if line.startswith(_PREFIX)]
    if verdicts := [text for text in said if text != _IMPORTED]:
        verdict = verdicts[-1]
    elif exit_code is None:
        verdict = f"its probe did not finish in {TIMEOUT_S:g} s"
    else:
        others = [line for line in lines if line.strip() and not line.startswith(_PREFIX)]
        last_words = f" after {others[-1][:200]!r}" if others else ""
        verdict = f"in its probe, {subprocesses.ending(exit_code)}{last_words}"
    return _IMPORTED in said, verdict


def _try(probe: _Probe) -> None:
    """The subprocess's side."""

    def say(text: str) -> None:
        print(f"\n{_PREFIX}{' '.join(text.split())}", flush=True)

    if probe.device.type == "cuda":
        torch.cuda.set_device(probe.device)
    if reason := aiter_library.why_not_importable():
        say(reason)
    else:
        say(_IMPORTED)
        say(_verdict(probe))


def _verdict(probe: _Probe) -> str:
    from rocmfx.checks import verify  # which imports every kernel

    kernel, variant, target, device = probe
    try:
        reason = aiter_library.why_missing(*kernel.aiter_functions) or kernel.why_not_ready(device)
        if reason:
            return reason
        verify.verify_variant(kernel, variant, target, device)
    except Exception as error:
        return f"its probe failed with {messages.one_line(error)}"
    return _PASSED
