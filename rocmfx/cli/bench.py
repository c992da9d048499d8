"""`rocmfx bench`: one model, or the project's suite, beside eager and Inductor."""

import argparse
import contextlib
import json
import sys
from pathlib import Path

import torch

from rocmfx import bench
from rocmfx.cli import UsageError, models
from rocmfx.options import read_options

FORMAT_VERSION = 1


def run(arguments: argparse.Namespace) -> int:
    options = models.options_of(arguments) | ({"mode": arguments.mode} if arguments.mode else {})
    mode = read_options(options).mode
    if not (arguments.list or torch.cuda.is_available()):
        raise UsageError("bench needs a GPU, and torch finds none: `rocmfx explain` needs none")
    if arguments.plot:  # fail now, and not after minutes of timing
        _check_plot(Path(arguments.plot))
    with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        if arguments.model is None or arguments.list:
            suite = models.library("rocmfx.benchmarks.runner")
            comparisons = suite.run(
                suite.all_groups(models.library), arguments.only, arguments.list
            )
        else:
            loaded = models.load(arguments, "cuda")
            print(bench.machine())
            comparisons = [
                bench.compare(
                    arguments.model,
                    loaded.model,
                    loaded.args,
                    kwargs=loaded.kwargs,
                    mode=mode,
                    options=options,
                    by_pass=True,
                )
            ]
            print(comparisons[0])
    if arguments.json:
        rows = [comparison.to_dict() for comparison in comparisons]
        print(
            json.dumps(
                {"version": FORMAT_VERSION, "machine": bench.machine(), "rows": rows}, indent=1
            )
        )
    if arguments.plot:
        plot(comparisons, bench.machine(), Path(arguments.plot))
    return 0


def _check_plot(path: Path) -> None:
    models.library("matplotlib")
    if path.suffix.lower() not in (".svg", ".png", ".pdf"):
        raise UsageError(f"--plot needs a name that ends in .svg, .png or .pdf, not {path}")
    if not path.parent.is_dir():
        raise UsageError(f"the folder {path.parent} for --plot does not exist: create it")


def plot(comparisons: list[bench.Comparison], title: str, path: Path) -> None:
    """Each contender's speed as a multiple of Inductor's."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.4 + 0.6 * len(comparisons)), layout="constrained")
    axes = figure.subplots()
    colours = {"eager": "#bbbbbb", "inductor": "#4477aa", "rocmfx": "#cc3311"}
    for offset, (name, colour) in enumerate(colours.items(), start=-1):
        speeds = [x.results["inductor"].time_us / x.results[name].time_us for x in comparisons]
        places = [row + offset * 0.28 for row in range(len(comparisons))]
        axes.bar_label(
            axes.barh(places, speeds, 0.26, color=colour, label=name), fmt=" %.2fx", fontsize=8
        )
    axes.set_yticks(range(len(comparisons)), [x.label for x in comparisons], parse_math=False)
    axes.set(xlabel="speed, as a multiple of Inductor's", title=title)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    figure.legend(loc="outside lower center", ncols=len(colours))
    figure.savefig(path)
