"""Show that a refactor changes nothing: the kernels' launches and the zoo's decisions.

It compares the working tree with a commit, and needs no GPU. Each side runs its own copy of this
file, so modules may move between them. Exit status 1 means that something differs.
"""

import argparse
import dataclasses
import difflib
import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton.language as tl

from benchmarks.zoo import models, survey
from rocmfx import _triton, targets
from rocmfx.checks import gate, subprocesses
from rocmfx.kernels.constants import Constants
from rocmfx.problems import summary

ROOT = Path(__file__).parents[1]


def launches() -> Iterator[str]:
    """A line for each launch that the examples and the sweep make, on each target."""
    for target in (x for x in targets.TARGETS.values() if x.vendor != "cpu"):
        for kernel, problem, tile in gate.cases(target, False):
            with _triton.cross_compiling(target), mock.patch.object(_triton, "launch") as launch:
                kernel.apply(problem, kernel.pack(problem, target), target, tile)
            for call in launch.call_args_list:
                made = _launch(*call.args, **call.kwargs)
                yield f"{target.name} {kernel.name} {summary(problem)}: {made}"


def _launch(function: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> str:
    """Arguments are given by position, so that renaming one is no change."""
    named = {name: options.pop(name) for name in function.arg_names if name in options}
    bound = function.signature.bind(*args, **named)
    bound.apply_defaults()
    return f"grid {grid}, {_plain(bound.args)}, {sorted(options.items())}"


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.dtype, tuple(value.shape), value.stride(), value.storage_offset()
    if isinstance(value, tl.constexpr):
        return _plain(value.value)
    if isinstance(value, Constants):
        return [_plain(x.value) for name, x in vars(value).items() if name != "_text"]
    if isinstance(getattr(value, "base", None), torch.Tensor):  # a tensor descriptor
        return _plain(list(vars(value).values()))
    return list(map(_plain, value)) if isinstance(value, tuple | list) else value


def decisions() -> Iterator[str]:
    """A line for each decision in each model of the zoo, with every pass on."""
    models.import_libraries()
    jobs = [functools.partial(_decisions, name) for name in models.MODELS]
    results = dict(subprocesses.run_each(jobs, 900, len(os.sched_getaffinity(0))))
    for index, name in enumerate(models.MODELS):
        if isinstance(results[index], subprocesses.Crash):
            sys.exit(f"{name} failed: {results[index].reason}")
        yield from results[index]


def _decisions(name: str) -> list[str]:
    report = survey.explained(models.MODELS[name].build().loaded)
    lines = [json.dumps(dataclasses.asdict(each)) for each in report.decisions]
    return [f"{name}: {line}" for line in (*lines, report.flops, *report.notes)]


PARTS = {"launches": launches, "decisions": decisions}


def _listed_in(tree: Path, part: str) -> list[str]:
    command = sys.executable, "-m", "benchmarks.unchanged", "--only", part
    return subprocess.check_output(command, cwd=tree, text=True).splitlines()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", help="without one, this tree's lines are printed")
    parser.add_argument("--only", choices=PARTS, help="launches take seconds, decisions minutes")
    given = parser.parse_args()
    parts = [given.only] if given.only else list(PARTS)
    if given.commit is None:
        return print(*(line for part in parts for line in PARTS[part]()), sep="\n")
    differs = False
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", given.commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        for part in parts:
            before, after = (_listed_in(tree, part) for tree in (Path(folder), ROOT))
            changes = difflib.unified_diff(before, after, given.commit, "now", n=0, lineterm="")
            verdict = f"{len(after)} {part}: {'the same' if before == after else 'CHANGED'}"
            print(*changes, verdict, sep="\n", flush=True)
            differs |= before != after
    sys.exit(differs)


if __name__ == "__main__":
    main()
