"""Running rows of benchmarks, for `rocmfx bench` and for each module's own command line."""

import argparse
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType

import torch

from rocmfx import bench, messages
from rocmfx.bench import Comparison
from rocmfx.cli import UsageError

Row = Callable[[str], Comparison | None]
"""Takes its label. What it returns is printed, and counts towards its group's mean."""
Groups = Mapping[str, Mapping[str, Row]]

SUITE = ("models", "linear", "attention", "grouped_conv", "mxfp4")


def all_groups(load: Callable[[str], ModuleType]) -> Groups:
    modules = {name: load(f"{__package__}.{name}") for name in SUITE}
    return {f"{name}: {x}": rows for name in SUITE for x, rows in modules[name].GROUPS.items()}


@torch.no_grad()
def run(groups: Groups, only: Sequence[str], list_only: bool) -> list[Comparison]:
    """Run the rows whose label or group holds one of the texts in `only`; all if there are none."""
    chosen = {
        group: [x for x in rows if not only or any(text in f"{group}: {x}" for text in only)]
        for group, rows in groups.items()
    }
    if not any(chosen.values()):
        raise UsageError(f"no row holds any of {list(only)}: --list shows the rows")
    if list_only:
        print(*(f"{group}: {x}" for group, labels in chosen.items() for x in labels), sep="\n")
        return []
    print(bench.machine())
    comparisons = []
    for group, labels in chosen.items():
        found = list(filter(None, (_run_row(groups[group][label], label) for label in labels)))
        if len(speedups := [comparison.speedup for comparison in found]) > 1:
            mean = statistics.geometric_mean(speedups)
            print(f"{group}: geometric mean {mean:.2f}x Inductor, least {min(speedups):.2f}x\n")
        comparisons += found
    return comparisons


def _run_row(row: Row, label: str) -> Comparison | None:
    torch.manual_seed(0)
    try:
        if comparison := row(label):
            print(comparison, flush=True)
        return comparison
    except (ImportError, torch.OutOfMemoryError) as error:  # the other rows can still run
        print(f"{label}: skipped, after {messages.one_line(error)}", flush=True)
        return None
    finally:
        torch.compiler.reset()
        torch.cuda.empty_cache()


def main(description: str, groups: Groups) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("only", nargs="*", help="run the rows that hold one of these texts")
    parser.add_argument("--list", action="store_true", help="print the rows and run nothing")
    given = parser.parse_args()
    if not (given.list or torch.cuda.is_available()):
        sys.exit("Benchmarks need a GPU, and torch finds none.")
    try:
        run(groups, given.only, given.list)
    except UsageError as error:
        sys.exit(str(error))
