"""`rocmfx kernels`: compile every configuration that a target can be given, and read the result."""

import argparse
import dataclasses
import functools
import json
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch

from rocmfx import _triton, isolation, machine_code, messages, targets, verify
from rocmfx.cli import UsageError
from rocmfx.kernels.base import Kernel, Tile
from rocmfx.problems import Problem, summary
from rocmfx.targets import Target

Case = tuple[Kernel[Any], Problem, Tile]
Record = dict[str, Any]

_SECONDS = 300
_KINDS = ("matrix", "vector", "lds", "memory")


def run(arguments: argparse.Namespace) -> int:
    target = targets.named(arguments.target)
    if target.vendor != "amd":
        raise UsageError(f"{target.name} is not an AMD target: try --target gfx942")
    chosen = [case for case in cases(target, arguments.defaults) if arguments.only in case[0].name]
    if not chosen:
        raise UsageError(f"no kernel for {target.name} has {arguments.only!r} in its name")
    records, failures = compile_all(chosen, target)
    print(json.dumps(records, indent=1) if arguments.json else _table(records))
    failures += [f"{_title(x)} {fault}" for x in records for fault in x["faults"]]
    for failure in failures:
        print(f"rocmfx: {failure}", file=sys.stderr)
    return 1 if failures else 0


def cases(target: Target, defaults_only: bool) -> Iterator[Case]:
    for operation, kernel in verify.all_kernels():
        if kernel.provider in ("gluon", "triton"):
            for problem in verify.legal_examples(operation, kernel, target, torch.device("meta")):
                for tile in kernel.tiles(problem, target)[: 1 if defaults_only else None]:
                    yield kernel, problem, tile


def compile_all(chosen: list[Case], target: Target) -> tuple[list[Record], list[str]]:
    """A record for each function launched, and a line for each case that did not compile."""
    jobs = [functools.partial(_compile, *case, target) for case in chosen]
    results = {}
    for index, result in isolation.run_each(jobs, _SECONDS, len(os.sched_getaffinity(0))):
        results[index] = result
        messages.progress(f"compiled {len(results)} of {len(jobs)}: {chosen[index][0].name}")
    records, failures = [], []
    for index, (kernel, problem, tile) in enumerate(chosen):
        if isinstance(results[index], isolation.Crash):
            failures.append(f"{kernel.name} {tile} on {summary(problem)}: {results[index].reason}")
        else:
            records += results[index]
    return records, failures


def _compile(kernel: Kernel[Any], problem: Problem, tile: Tile, target: Target) -> list[Record]:
    with _triton.cross_compiling(target) as compiled:
        kernel.apply(problem, kernel.pack(problem, target), target, tile)
    where = {"kernel": kernel.name, "problem": summary(problem), "tile": list(tile)}
    codes = [machine_code.read(each, target) for each in compiled]
    return [where | dataclasses.asdict(code) | {"faults": code.faults(target)} for code in codes]


def _title(record: Record) -> str:
    return f"{record['kernel']} {record['tile']} ({record['function']})"


def _table(records: list[Record]) -> str:
    rows = [
        ("Kernel", "Function", "Tile", "VGPRs", "Spills", "LDS", "Waves", *map(str.title, _KINDS))
    ]
    for x in records:
        loop = machine_code.by_kind(x["main_loop"] or x["instructions"])
        figures = x["vgprs"], x["spills"], x["lds_bytes"], f"{x['waves_per_simd']:g}"
        names = x["kernel"], x["function"], ",".join(map(str, x["tile"]))
        rows.append(tuple(map(str, (*names, *figures, *(loop[kind] for kind in _KINDS)))))
    legend = "Waves are per SIMD. Instructions are counted in the main loop, if there is one."
    return "\n".join([*messages.aligned(list(dict.fromkeys(rows))), "", legend])
