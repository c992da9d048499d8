"""The command line that the benchmarks share."""

import argparse
import statistics
import sys
from collections.abc import Callable, Mapping

import torch
import triton

from rocmfx.bench import Comparison

Row = Callable[[str], Comparison | None]
"""Takes its label. What it returns is printed, and counts towards its group's mean."""


def main(description: str, groups: Mapping[str, Mapping[str, Row]]) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("only", nargs="*", help="run the rows whose labels hold one of these texts")
    parser.add_argument("--list", action="store_true", help="print the labels and run nothing")
    given = parser.parse_args()
    labels = [label for rows in groups.values() for label in rows]
    chosen = [x for x in labels if not given.only or any(text in x for text in given.only)]
    if given.list:
        print(*chosen, sep="\n")
        return
    if not chosen:
        sys.exit(f"No row's label holds any of {given.only}: --list shows them.")
    if not torch.cuda.is_available():
        sys.exit("Benchmarks need a GPU, and torch finds none.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    for group, rows in groups.items():
        speedups = []
        for label in filter(chosen.__contains__, rows):
            torch.manual_seed(0)
            if comparison := rows[label](label):
                print(comparison, flush=True)
                speedups.append(comparison.speedup)
            torch.compiler.reset()
            torch.cuda.empty_cache()
        if len(speedups) > 1:
            mean = statistics.geometric_mean(speedups)
            print(f"{group}: geometric mean {mean:.2f}x Inductor, least {min(speedups):.2f}x\n")
