"""`rocmfx check`: each kernel against its reference, in a process of its own, as Markdown."""

import argparse
import functools
import os
from typing import Any

import torch

from rocmfx import messages, targets
from rocmfx.checks import subprocesses, verify
from rocmfx.cli import doctor
from rocmfx.kernels import aiter_library
from rocmfx.kernels.base import Kernel
from rocmfx.messages import UsageError
from rocmfx.selection import aiter_probe
from rocmfx.targets import Target


def run(arguments: argparse.Namespace) -> int:
    emulated = targets.named(arguments.target or "gfx942")
    ((_, gpu),) = subprocesses.run_each([_present_gpu], aiter_probe.TIMEOUT_S)
    if isinstance(gpu, subprocesses.Crash):
        raise UsageError(f"the GPU cannot be opened ({gpu.reason}): `rocmfx doctor` may say why")
    if gpu and arguments.target and emulated != gpu:
        raise UsageError(f"this GPU is {gpu.name}: leave out --target, or hide the GPU to emulate")
    target, device = (gpu, torch.device("cuda")) if gpu else (emulated, torch.device("cpu"))
    print("```", *messages.aligned(doctor.facts()), "```", "", sep="\n")
    if not gpu:
        print(f"No GPU: each kernel's source runs one example on the CPU, as for {target.name}.\n")
    print(f"| Kernel | Result on {target.name} |\n|---|---|", flush=True)

    kernels = [
        kernel
        for operation, kernel in verify.all_kernels()
        if any(verify.legal_examples(operation, kernel, target, torch.device("meta")))
    ]
    jobs = [functools.partial(_check, kernel, target, device) for kernel in kernels]
    failures = 0
    for index, result in subprocesses.run_each(
        jobs, aiter_probe.TIMEOUT_S, min(4, len(os.sched_getaffinity(0)))
    ):
        if isinstance(result, subprocesses.Crash):
            failures, result = failures + 1, f"**FAILED**: {result.reason}"
        print(f"| `{kernels[index].name}` | {result} |", flush=True)
    print(f"\n{failures} of {len(kernels)} kernels failed.")
    return 1 if failures else 0


def _present_gpu() -> Target | None:
    return targets.of_device(torch.device("cuda")) if torch.cuda.is_available() else None


def _check(kernel: Kernel[Any], target: Target, device: torch.device) -> str:
    if reason := aiter_library.why_missing(*kernel.aiter_functions):
        return f"skipped: {reason}"
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    errors = verify.verify(kernel.name, target, device, quick=device.type == "cpu")
    return f"passed, largest error {max(errors):.1e} in {len(errors)} results"
