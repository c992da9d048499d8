"""Checking kernels on this machine's GPU, as `rocmfx check` does, and recording which pass."""

from pathlib import Path

import torch

from rocmfx import _triton
from rocmfx.checks import subprocesses
from rocmfx.cli import check
from rocmfx.messages import UsageError
from scripts.evidence import records
from scripts.evidence.records import Claim, Record
from scripts.evidence.sources import Sources


def renew(only: str = "", lapsed: bool = False, file: Path = records.FILE) -> int:
    """The number of kernels that failed. Each result is saved at once, so it can be cut short."""
    known, sources = records.load(file), Sources()
    if (gpu := check.present_gpu()) is None:
        raise UsageError("only a GPU can renew 'ran', and there is none: `rocmfx doctor` says why")
    digests = {
        kernel: records.digest_of(kernel, sources)
        for kernel in check.kernels_for(gpu)
        if only in kernel.name
    }
    if not digests:
        raise UsageError(f"no kernel for {gpu.name} has {only!r} in its name: see docs/amd.md")
    claims = {kernel: Claim(kernel.name, gpu.name, "ran") for kernel in digests}
    holding = {x for x in digests if claims[x] in known and known[claims[x]].digest == digests[x]}
    chosen = [kernel for kernel in digests if not (lapsed and kernel in holding)]

    machine, failures = _machine(), 0
    for kernel, outcome in check.outcomes(chosen, gpu, torch.device("cuda", 0)):
        if outcome.verdict == "passed":
            known[claims[kernel]] = Record(digests[kernel], machine)
        elif outcome.verdict == "failed" and kernel in holding:
            known[claims[kernel]] = known[claims[kernel]]._replace(digest=None)
        records.save(known, file)
        failures += outcome.verdict == "failed"
        print(f"{kernel.name}: {outcome}", flush=True)
    print(f"{failures} of {len(chosen)} kernels failed on {gpu.name}. The records are in {file}.")
    return failures


def _machine() -> str:
    # In another process, because this one has to leave the GPU to those that it forks.
    ((_, name),) = subprocesses.run_each([torch.cuda.get_device_name], seconds=300)
    if isinstance(name, subprocesses.Crash):
        raise UsageError(f"the GPU cannot be opened ({name.reason}): `rocmfx doctor` may say why")
    return "{}, torch {}, Triton {}.{}".format(name, torch.__version__, *_triton.VERSION)
