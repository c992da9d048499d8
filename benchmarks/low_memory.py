"""Whether the suite's models that run under Inductor in little free memory run under rocmfx too.

Each model and backend has a process of its own. Once the model and its inputs are loaded, torch's
allocator is limited to what it holds and so much more. Exit status 1 means that only rocmfx failed.
"""

import argparse
import functools
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch

import rocmfx
from rocmfx import bench, messages
from rocmfx.bench.suite import runner
from rocmfx.checks import subprocesses

WHOLE_MODELS = ("models:", "Llama-1B", "block")
BACKENDS = ("inductor", "rocmfx")


class _Ran(Exception):
    """Ends a row once its model has run, since the rest of it only times."""


@torch.no_grad()
def attempt(row: runner.Row, label: str, backend: str, free: float) -> str:
    def run(label: str, model: Callable[..., Any], args: Sequence[Any], **given: Any) -> None:
        torch.cuda.empty_cache()
        held, total = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((held + free) / total)
        torch.cuda.reset_peak_memory_stats()
        first = given.get("first_args")
        compiled = torch.compile(
            model, backend=backend, mode=given.get("mode"), dynamic=bool(first)
        )
        for each in (first or args, args, args):  # under CUDA graphs: warm up, record, replay
            compiled(*each)
        peak = messages.size(torch.cuda.max_memory_allocated() - held)
        taken = sum(decision.applied for decision in rocmfx.report().decisions)
        raise _Ran(f"ran, peak {peak}" + (f", {taken} rewrites" if backend == "rocmfx" else ""))

    with mock.patch.object(bench, "compare", run):
        try:
            row(label)
        except _Ran as outcome:
            return str(outcome)
    return "it has no model"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="the rows that hold one of these texts")
    parser.add_argument("--gib", type=float, default=3, help="the memory left free (3)")
    # Asking CUDA whether there is a GPU would keep the forked processes from using it.
    os.environ |= {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    given, (groups, _) = parser.parse_args(), runner.suite()
    rows = runner.chosen(groups, given.only or WHOLE_MODELS)
    jobs = [
        functools.partial(attempt, groups[group][label], label, backend, given.gib * 2**30)
        for label, group in rows.items()
        for backend in BACKENDS
    ]
    results = dict(subprocesses.run_each(jobs, 900, len(os.sched_getaffinity(0))))
    table, is_worse = [("Row", *BACKENDS)], False
    for index, label in enumerate(rows):
        pair = results[2 * index], results[2 * index + 1]
        is_worse |= isinstance(pair[0], str) and not isinstance(pair[1], str)
        table.append((label, *(x if isinstance(x, str) else x.reason[:60] for x in pair)))
    print(*messages.aligned(table), sep="\n")
    sys.exit(is_worse)


if __name__ == "__main__":
    main()
