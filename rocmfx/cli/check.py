"""`rocmfx check`: each kernel against its reference, in a process of its own, as Markdown.

A forked process can use the GPU only if its parent has not. So this one asks nothing of the GPU,
not even whether there is one, and never imports aiter, which would open it.
"""

import argparse
import functools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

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


class Outcome(NamedTuple):
    verdict: Literal["passed", "skipped", "failed"]
    detail: str

    def __str__(self) -> str:
        opening = {"passed": "passed,", "skipped": "skipped:", "failed": "**FAILED**:"}
        return f"{opening[self.verdict]} {self.detail}"


def run(arguments: argparse.Namespace) -> int:
    emulated = targets.named(arguments.target or "gfx942")
    gpu = present_gpu()
    if gpu and arguments.target and emulated.name != gpu.name:
        raise UsageError(f"this GPU is {gpu.name}: leave out --target, or hide the GPU to emulate")
    target, device = (gpu, torch.device("cuda", 0)) if gpu else (emulated, torch.device("cpu"))
    print("```", *messages.aligned(doctor.facts()), "```", "", sep="\n")
    if not gpu:
        print(f"No GPU: each kernel's source runs one example on the CPU, as for {target.name}.\n")
    print(f"| Kernel | Result on {target.name} |\n|---|---|", flush=True)

    kernels, counts = kernels_for(target), Counter[str]()
    for kernel, outcome in outcomes(kernels, target, device):
        counts[outcome.verdict] += 1
        print(f"| `{kernel.name}` | {outcome} |", flush=True)
    others = f"{counts['passed']} passed and {counts['skipped']} skipped"
    print(f"\n{counts['failed']} of {len(kernels)} kernels failed, with {others}.")
    return 1 if counts["failed"] else 0


def present_gpu() -> Target | None:
    """This machine's GPU, as another process finds it."""
    ((_, gpu),) = subprocesses.run_each([_present_gpu], aiter_probe.TIMEOUT_S)
    if isinstance(gpu, subprocesses.Crash):
        raise UsageError(f"the GPU cannot be opened ({gpu.reason}): `rocmfx doctor` may say why")
    return gpu


def kernels_for(target: Target) -> list[Kernel[Any]]:
    """The kernels that take one of their operation's examples on `target`."""
    return [
        kernel
        for operation, kernel in verify.all_kernels()
        if any(verify.legal_examples(operation, kernel, target, torch.device("meta")))
    ]


def outcomes(
    kernels: Sequence[Kernel[Any]], target: Target, device: torch.device
) -> Iterator[tuple[Kernel[Any], Outcome]]:
    """Each kernel with the outcome of its check, as they finish."""
    jobs = [functools.partial(_check, kernel, target, device) for kernel in kernels]
    at_once = min(4, len(os.sched_getaffinity(0)))
    for index, result in subprocesses.run_each(jobs, aiter_probe.TIMEOUT_S, at_once):
        crashed = isinstance(result, subprocesses.Crash)
        yield kernels[index], Outcome("failed", result.reason) if crashed else result


def _present_gpu() -> Target | None:
    return targets.of_device(torch.device("cuda")) if torch.cuda.is_available() else None


def _check(kernel: Kernel[Any], target: Target, device: torch.device) -> Outcome:
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    if isinstance(kernel, AiterKernel) and (
        reason := (aiter_library.why_absent() or "").partition(": ")[0]  # the heading has the mend
        or aiter_library.why_not_on(device)
        or aiter_library.why_missing(*kernel.aiter_functions)
        or kernel.why_not_ready(device)
    ):
        return Outcome("skipped", reason)
    errors = verify.verify(kernel.name, target, device, quick=device.type == "cpu")
    among = f" in {len(errors)} results" if len(errors) > 1 else ""
    return Outcome("passed", f"largest error {max(errors):.1e}{among}")
