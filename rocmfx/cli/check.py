"""`rocmfx check`: each kernel against its reference, in a process of its own, as Markdown.

A forked process can use the GPU only if its parent has not. So this one asks nothing of the GPU,
not even whether there is one, and never imports aiter, which would open it.
"""

import argparse
import functools
import os
from typing import Any

import torch

from rocmfx import messages, targets
from rocmfx.checks import subprocesses, verify
from rocmfx.cli import doctor
from rocmfx.kernels import aiter_library
from rocmfx.kernels.aiter_base import AiterKernel
from rocmfx.kernels.base import Kernel
from rocmfx.messages import UsageError
from rocmfx.selection import aiter_probe
from rocmfx.targets import Target


def run(arguments: argparse.Namespace) -> int:
    emulated = targets.named(arguments.target or "gfx942")
    ((_, gpu),) = subprocesses.run_each([_present_gpu], aiter_probe.TIMEOUT_S)
    if isinstance(gpu, subprocesses.Crash):
        raise UsageError(f"the GPU cannot be opened ({gpu.reason}): `rocmfx doctor` may say why")
    if gpu and arguments.target and emulated.name != gpu.name:
        raise UsageError(f"this GPU is {gpu.name}: leave out --target, or hide the GPU to emulate")
    target, device = (gpu, torch.device("cuda", 0)) if gpu else (emulated, torch.device("cpu"))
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
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    if isinstance(kernel, AiterKernel) and (
        reason := aiter_library.why_absent()
        or aiter_library.why_not_on(device)
        or aiter_library.why_missing(*kernel.aiter_functions)
        or kernel.why_not_ready(device)
    ):
        return f"skipped: {reason}"
    errors = verify.verify(kernel.name, target, device, quick=device.type == "cpu")
    return f"passed, largest error {max(errors):.1e} in {len(errors)} results"
