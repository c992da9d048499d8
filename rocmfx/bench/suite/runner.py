"""Running rows of benchmarks, for `rocmfx bench` and for each module's own command line."""

import argparse
import contextlib
import functools
import gc
import importlib
import signal
import sys
import time
import traceback
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from rocmfx import bench, messages
from rocmfx.bench import Comparison
from rocmfx.bench.suite import workers
from rocmfx.bench.suite.record import Found, Goal, Outcome, Record
from rocmfx.checks.subprocesses import Crash
from rocmfx.messages import UsageError
from rocmfx.selection.time_site import NO_MEMORY

Row = Callable[[str], Found]
"""Takes its label, which no other row has."""
Groups = Mapping[str, Mapping[str, Row]]

SUITE = (
    *("models", "decoding", "linear", "attention", "experts", "mxfp4", "linear_8bit"),
    *("grouped_conv", "training", "never_slower"),
)

_SHARE_OF_MEMORY = 0.9


@dataclass(frozen=True)
class Costly:
    """A row, with rough figures for running it beside others. The costliest start first."""

    row: Row
    gib: float = 4
    """Of GPU memory, at its peak."""
    seconds: float = 20
    """On one core, with empty caches. A row that repeats another's measuring is given fewer."""

    def __call__(self, label: str) -> Found:
        return self.row(label)


def costly(row: Callable[..., Found], *args: Any, gib: float, seconds: float) -> Row:
    """The row that takes these arguments before its label."""
    return Costly(functools.partial(row, *args), gib, seconds)


def suite() -> tuple[Groups, list[Goal]]:
    modules = {name: importlib.import_module(f"{__package__}.{name}") for name in SUITE}
    groups = {f"{name}: {x}": rows for name in SUITE for x, rows in modules[name].GROUPS.items()}
    return groups, [x for module in modules.values() for x in getattr(module, "GOALS", ())]


def chosen(groups: Groups, only: Sequence[str]) -> dict[str, str]:
    """The group of each row whose label or group holds one of the texts; of all if none."""
    found = {
        label: group
        for group, rows in groups.items()
        for label in rows
        if not only or any(text in f"{group}: {label}" for text in only)
    }
    if not found:
        raise UsageError(f"no row holds any of {list(only)}: --list shows the rows")
    return found


def listing(groups: Groups, only: Sequence[str]) -> str:
    return "\n".join(f"{group}: {label}" for label, group in chosen(groups, only).items())


def run(
    groups: Groups,
    goals: Sequence[Goal],
    only: Sequence[str],
    jobs: int | None,
    output: Path | None = None,
) -> Record:
    """Print each row as it ends, and then the tables, even if the run is interrupted.

    Rows run in `jobs` other processes, or with None in this one.
    """
    record = Record(bench.machine(), chosen(groups, only), goals, jobs or 1)
    rows = {label: groups[group][label] for label, group in record.groups.items()}
    outcomes = _in_workers(rows, jobs) if jobs else ((x, attempt(rows[x], x)) for x in rows)
    print(record.machine, flush=True)
    began, handler = time.monotonic(), signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt), contextlib.closing(outcomes):
            for label, outcome in outcomes:
                record.outcomes[label], record.seconds = outcome, time.monotonic() - began
                if output:
                    record.save(output)
                progress = f"[{len(record.outcomes)}/{len(rows)}, {record.seconds:.0f} s]"
                print(progress, _described(label, outcome), flush=True)
    finally:
        signal.signal(signal.SIGTERM, handler)
    print(f"\n{record}", flush=True)
    return record


def _in_workers(rows: Mapping[str, Row], jobs: int) -> Generator[tuple[str, Outcome], None, None]:
    """A row that had too little memory beside others comes again at the end, with twice as much."""
    costs = {label: x if isinstance(x, Costly) else Costly(x) for label, x in rows.items()}
    again = {}
    with contextlib.closing(_side_by_side(costs, jobs)) as outcomes:
        for label, outcome in outcomes:
            if jobs > 1 and _lacked_memory(outcome):
                again[label] = replace(costs[label], gib=2 * costs[label].gib)
            yield label, outcome
    if again:
        yield from _side_by_side(again, jobs)


def _side_by_side(
    rows: Mapping[str, Costly], jobs: int
) -> Generator[tuple[str, Outcome], None, None]:
    def cost(label: str) -> float:
        """Its time by its share of the jobs or, if that is larger, of the memory."""
        return rows[label].seconds * max(1 / jobs, rows[label].gib / gib)

    gib = _free_gib()
    order = sorted(rows, key=cost, reverse=True) if jobs > 1 else rows
    todo = {x: workers.Job(functools.partial(attempt, rows[x], x), rows[x].gib) for x in order}
    with contextlib.closing(workers.run_each(todo, jobs, gib, spoils=_spoils)) as results:
        for label, result in results:
            is_crash = isinstance(result, Crash)
            yield label, Outcome(None, result.reason, result.reason) if is_crash else result


def _spoils(outcome: Outcome) -> bool:
    """An error on the GPU can break its process's later calls, and the profiler can slow them."""
    was_profiled = isinstance(outcome.found, Comparison) and outcome.found.launches
    return bool(outcome.traceback or was_profiled)


def _lacked_memory(outcome: Outcome) -> bool:
    """Whether it failed for that, or rocmfx left a site that it had no room to measure."""
    made = outcome.found.report.decisions if isinstance(outcome.found, Comparison) else ()
    # The driver and cuBLAS say so in words, with errors that are no OutOfMemoryError.
    has_failed = any(words in outcome.traceback for words in ("out of memory", "ALLOC_FAILED"))
    return has_failed or any(NO_MEMORY in decision.reason for decision in made)


def _free_gib() -> float:
    return _SHARE_OF_MEMORY * torch.cuda.mem_get_info()[0] / 2**30


@torch.no_grad()
def attempt(row: Row, label: str) -> Outcome:
    turns, began = workers.turns, time.monotonic()
    found, failure, trace, turns.seconds, turns.disturbed = None, "", "", 0.0, 0
    torch.manual_seed(0)
    try:
        found = row(label)
    except ModuleNotFoundError as error:
        failure = f"it needs {error.name}, which is not installed"
    except Exception as error:
        failure, trace = messages.one_line(error), traceback.format_exc()
    if turns.disturbed and isinstance(found, Comparison):
        found.notes.append(f"other work was on the GPU in {turns.disturbed} of its timings.")
    with contextlib.suppress(RuntimeError):  # after an error on the GPU
        torch.backends.cudnn.benchmark = False
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
    return Outcome(found, failure, trace, time.monotonic() - began, turns.seconds)


def _described(label: str, outcome: Outcome) -> str:
    if outcome.failure:
        return f"{label}: {'FAILED' if outcome.traceback else 'skipped'}: {outcome.failure}"
    if isinstance(outcome.found, dict):
        return f"{label}: " + ", ".join(f"{x:.4g} {name}" for name, x in outcome.found.items())
    return str(outcome.found or f"{label}: done")


def main(description: str, groups: Groups, goals: Sequence[Goal] = ()) -> None:
    """A module's command line. Its rows run in this process, for profilers and debuggers."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("only", nargs="*", help="run the rows that hold one of these texts")
    parser.add_argument("--list", action="store_true", help="print the rows and run nothing")
    given = parser.parse_args()
    try:
        if given.list:
            return print(listing(groups, given.only))
        if not torch.cuda.is_available():
            sys.exit("Benchmarks need a GPU, and torch finds none.")
        record = run(groups, goals, given.only, jobs=None)
    except UsageError as error:
        sys.exit(str(error))
    if not record.is_whole:
        sys.exit("".join(x.traceback for x in record.outcomes.values()) or 1)
