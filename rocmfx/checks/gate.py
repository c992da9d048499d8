"""The gate: compiling our kernels for an AMD target, and finding faults in the machine code."""

import dataclasses
import functools
import os
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from rocmfx import _triton, messages
from rocmfx.checks import machine_code, subprocesses
from rocmfx.kernels.base import Kernel, Operation, Tile
from rocmfx.kernels.registry import OPERATIONS, operation_of
from rocmfx.problems import Problem, summary
from rocmfx.targets import Target

Case = tuple[Kernel[Any], Problem, Tile]
Record = dict[str, Any]

_SECONDS = 300
_CASES_A_PROCESS = 6  # a new process adds about a third to the time of its first case


def cases(
    target: Target, defaults_only: bool, operations: Sequence[Operation[Any]] = OPERATIONS
) -> Iterator[Case]:
    """Each example's tiles, then every other tile. Or only each example's first."""
    for operation in operations:
        examples = list(operation.examples(torch.device("meta")))
        grid = [] if defaults_only else list(operation.gate.sweep())
        for kernel in (x for x in operation.kernels if x.provider in ("gluon", "triton")):
            for problem in examples:
                for tile in _tiles(kernel, problem, target)[: 1 if defaults_only else None]:
                    yield kernel, problem, tile
            others: dict[Hashable, Case] = {}
            for variant, problem in grid:
                for tile in _tiles(kernel, problem, target):
                    others.setdefault(
                        (variant, operation.gate.tile_class(tile)), (kernel, problem, tile)
                    )
            yield from others.values()


def _tiles(kernel: Kernel[Any], problem: Problem, target: Target) -> Sequence[Tile]:
    return [] if kernel.why_illegal(problem, target) else kernel.tiles(problem, target)


def compile_all(chosen: list[Case], target: Target) -> tuple[list[Record], list[str]]:
    """A record for each function launched, and a line for each case that did not compile."""
    from rocmfx._triton import cross_compile  # which too old a Triton cannot import

    cross_compile.warm_up()
    results: dict[int, Any] = {}
    for size in (_CASES_A_PROCESS, 1):  # one by one, a crash is traced to its case
        left = [index for index in range(len(chosen)) if index not in results]
        groups = [left[start : start + size] for start in range(0, len(left), size)]
        jobs = [functools.partial(_compile_each, [chosen[i] for i in x], target) for x in groups]
        for job, found in subprocesses.run_each(jobs, _SECONDS, len(os.sched_getaffinity(0))):
            if not isinstance(found, subprocesses.Crash):
                results.update(zip(groups[job], found))
            elif len(groups[job]) == 1:
                results[groups[job][0]] = found
            name = chosen[groups[job][-1]][0].name
            messages.progress(f"compiled {len(results)} of {len(chosen)}: {name}")
    records, failures = [], []
    for index, (kernel, problem, tile) in enumerate(chosen):
        if isinstance(results[index], subprocesses.Crash):
            failures.append(f"{kernel.name} {tile} on {summary(problem)}: {results[index].reason}")
        else:
            records += results[index]
    return records, failures


def _compile_each(chosen: list[Case], target: Target) -> list[list[Record]]:
    return [_compile(*case, target) for case in chosen]


def _compile(kernel: Kernel[Any], problem: Problem, tile: Tile, target: Target) -> list[Record]:
    with _triton.cross_compiling(target) as compiled:
        kernel.apply(problem, kernel.pack(problem, target), target, tile)
    where = {"kernel": kernel.name, "problem": summary(problem), "tile": list(tile)}
    records = []
    for code in (machine_code.read(each, target) for each in compiled):
        faults, share, excuse = code.faults(target), code.wide_share(), None
        if share is not None and share <= 0.5:  # masks, scales and page numbers may be the rest
            excuse = operation_of(problem).gate.why_narrow(code.function, problem, tile, target)
            faults += [] if excuse else [f"loads {share:.0%} of its main loop's bytes in 128 bits"]
        verdict = {"faults": faults, "wide_share": share, "why_narrow": excuse}
        records.append(where | dataclasses.asdict(code) | verdict)
    return records
