"""`rocmfx bench`: one model, or the project's suite, beside eager and Inductor."""

import argparse
import contextlib
import json
import sys
from pathlib import Path
from typing import Any

import torch

from rocmfx import bench
from rocmfx.bench import plots
from rocmfx.bench.suite import runner
from rocmfx.cli import models
from rocmfx.cli.loading import library
from rocmfx.messages import UsageError
from rocmfx.options import read_options


def run(arguments: argparse.Namespace) -> int:
    options = models.options_of(arguments) | ({"mode": arguments.mode} if arguments.mode else {})
    read_options(options)
    if arguments.list:
        print(runner.listing(runner.suite()[0], arguments.only))
        return 0
    if options and arguments.model is None:
        raise UsageError("the suite runs with default options: give a MODEL for -o and --mode")
    if arguments.phase != "forward" and arguments.model is None:
        raise UsageError("the suite's rows have their own phases: give a MODEL for --phase")
    if not torch.cuda.is_available():
        raise UsageError("bench needs a GPU, and torch finds none: `rocmfx explain` needs none")
    if arguments.plot:  # fail now, and not after minutes of timing
        _check_plot(arguments.plot)
    if arguments.output:
        _check_file("--output", arguments.output)
    with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        if arguments.model is None:
            record = runner.run(*runner.suite(), arguments.only, arguments.jobs, arguments.output)
            comparisons, text, is_whole = record.comparisons, record.to_json(), record.is_whole
        else:
            comparisons, is_whole = [_compare(arguments, options)], True
            content = {"version": bench.FORMAT_VERSION, "machine": bench.machine()}
            text = json.dumps(content | {"rows": [comparisons[0].to_dict()]}, indent=1)
            if arguments.output:
                arguments.output.write_text(text, encoding="utf-8")
    if arguments.json:
        print(text)
    if arguments.plot and comparisons:
        plots.contenders(comparisons, bench.machine(), arguments.plot)
    return 0 if is_whole else 1


def _compare(arguments: argparse.Namespace, options: dict[str, Any]) -> bench.Comparison:
    loaded = models.load(arguments, "cuda")
    print(bench.machine())
    comparison = bench.compare(
        arguments.model,
        loaded.model,
        loaded.args,
        kwargs=loaded.kwargs,
        mode=read_options(options).mode,
        options=options,
        by_pass=True,
        trains=arguments.phase == "train",
    )
    comparison.notes.extend(loaded.notes)
    print(comparison)
    return comparison


def _check_file(flag: str, path: Path) -> None:
    if not path.parent.is_dir():
        raise UsageError(f"the folder {path.parent} for {flag} does not exist: create it")
    if path.exists() and not path.is_file():
        raise UsageError(f"{flag} needs the name of a file, which {path} is not")


def _check_plot(path: Path) -> None:
    library("matplotlib")
    if path.suffix.lower() not in (".svg", ".png", ".pdf"):
        raise UsageError(f"--plot needs a name that ends in .svg, .png or .pdf, not {path}")
    _check_file("--plot", path)
