"""`rocmfx kernels`: compile every configuration that a target can be given, and read the result."""

import argparse
import dataclasses
import functools
import json
import os
import sys
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from rocmfx import _triton, messages, targets
from rocmfx._triton import cross_compile
from rocmfx.checks import machine_code, subprocesses
from rocmfx.kernels import narrow_loads, sweep
from rocmfx.kernels.base import Kernel, Tile
from rocmfx.kernels.registry import OPERATIONS
from rocmfx.messages import UsageError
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
    """Each example's tiles, then every other tile. Or only each example's first."""
    for operation in OPERATIONS:
        examples = list(operation.examples(torch.device("meta")))
        grid = [] if defaults_only else list(sweep.GRIDS[operation.problem]())
        for kernel in (x for x in operation.kernels if x.provider in ("gluon", "triton")):
            for problem in examples:
                for tile in _tiles(kernel, problem, target)[: 1 if defaults_only else None]:
                    yield kernel, problem, tile
            others: dict[Hashable, Case] = {}
            for form, problem in grid:
                for tile in _tiles(kernel, problem, target):
                    others.setdefault((form, sweep.essence(tile)), (kernel, problem, tile))
            yield from others.values()


def _tiles(kernel: Kernel[Any], problem: Problem, target: Target) -> Sequence[Tile]:
    return [] if kernel.refusal(problem, target) else kernel.tiles(problem, target)


def compile_all(chosen: list[Case], target: Target) -> tuple[list[Record], list[str]]:
    """A record for each function launched, and a line for each case that did not compile."""
    jobs = [functools.partial(_compile, *case, target) for case in chosen]
    results = {}
    cross_compile.warm_up()
    for index, result in subprocesses.run_each(jobs, _SECONDS, len(os.sched_getaffinity(0))):
        results[index] = result
        messages.progress(f"compiled {len(results)} of {len(jobs)}: {chosen[index][0].name}")
    records, failures = [], []
    for index, (kernel, problem, tile) in enumerate(chosen):
        if isinstance(results[index], subprocesses.Crash):
            failures.append(f"{kernel.name} {tile} on {summary(problem)}: {results[index].reason}")
        else:
            records += results[index]
    return records, failures


def _compile(kernel: Kernel[Any], problem: Problem, tile: Tile, target: Target) -> list[Record]:
    with _triton.cross_compiling(target) as compiled:
        kernel.apply(problem, kernel.pack(problem, target), target, tile)
    where = {"kernel": kernel.name, "problem": summary(problem), "tile": list(tile)}
    records = []
    for code in (machine_code.read(each, target) for each in compiled):
        faults, share, excuse = code.faults(target), code.wide_share(), None
        if share is not None and share <= 0.5:  # masks, scales and page numbers may be the rest
            excuse = narrow_loads.excuse(code.function, problem, tile, target)
            faults += [] if excuse else [f"loads {share:.0%} of its main loop's bytes in 128 bits"]
        verdict = {"faults": faults, "wide_share": share, "why_narrow": excuse}
        records.append(where | dataclasses.asdict(code) | verdict)
    return records


def _title(record: Record) -> str:
    return f"{record['kernel']} {record['tile']} ({record['function']}) on {record['problem']}"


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
