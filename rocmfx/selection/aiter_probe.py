"""Trying an aiter kernel in another process before this one calls it, or even imports aiter.

aiter may call `exit(1)`, abort, or compile for minutes. The verdict is kept with the
measurements, for this aiter on this GPU.
"""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from rocmfx import messages, targets
from rocmfx.checks import subprocesses, verify
from rocmfx.kernels import aiter_library
from rocmfx.kernels.base import Kernel
from rocmfx.selection.cache import MeasurementCache, fingerprint
from rocmfx.targets import Target

TIMEOUT_S = 1200  # its C++ modules are compiled on first use
_PASSED, _VERDICT = "passed", "rocmfx probe: "

_usable: set[object] = set()


def why_unusable(
    kernel: Kernel[Any], target: Target, device: torch.device, cache_dir: Path | None
) -> str | None:
    """None for a kernel that needs no aiter, or whose probe passed."""
    if not kernel.aiter_functions:
        return None
    if reason := aiter_library.why_absent():
        return reason
    memo = aiter_library.version(), kernel.name, target.name, device
    if memo in _usable:  # apply_swizzle asks on every call
        return None
    cache = MeasurementCache(cache_dir)
    key = fingerprint(device, ["probe", kernel.name, target.name])
    if (verdict := cache.load(key).get("probe")) is None:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return "aiter cannot be probed while a CUDA graph is captured: warm the model up first"
        messages.progress(f"trying {kernel.name} in a subprocess; aiter may compile for minutes")
        verdict = _run(kernel, target, device)
        cache.store(key, {"probe": verdict}, lambda outcome: "memory" not in str(outcome).lower())
    if verdict != _PASSED:
        return f"{verdict} (to try again, delete {cache.folder})"
    if (reason := aiter_library.why_missing(*kernel.aiter_functions)) is None:
        _usable.add(memo)
    return reason


def _run(kernel: Kernel[Any], target: Target, device: torch.device) -> str:
    process = subprocess.Popen(
        [sys.executable, "-m", __name__, kernel.name, target.name, str(device)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,  # so that its compilers can be ended with it
    )
    try:
        lines = process.communicate(timeout=TIMEOUT_S)[0].splitlines()
    except subprocess.TimeoutExpired:
        return f"its probe did not finish in {TIMEOUT_S:g} s"
    finally:
        if process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()
    verdicts = [line.removeprefix(_VERDICT) for line in lines if line.startswith(_VERDICT)]
    if verdicts:
        return verdicts[-1]
    last_words = f" after {lines[-1][:200]!r}" if lines else ""
    return f"in its probe, {subprocesses.ending(process.returncode)}{last_words}"


def _verdict(name: str, target: str, device: str) -> str:
    kernel = next(kernel for _, kernel in verify.all_kernels() if kernel.name == name)
    if reason := aiter_library.why_missing(*kernel.aiter_functions):
        return reason
    try:
        errors = verify.verify(
            name, targets.of_architecture(target), torch.device(device), quick=True
        )
    except Exception as error:
        return f"its probe failed with {messages.one_line(error)}"
    return _PASSED if errors else "there is no example to probe it with"


if __name__ == "__main__":
    print(f"\n{_VERDICT}{_verdict(*sys.argv[1:])}", flush=True)
