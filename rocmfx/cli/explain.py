"""`rocmfx explain`: the dry run, for a model that is only named."""

import argparse
import contextlib
import sys
import warnings

from rocmfx import messages, targets
from rocmfx.backend import collecting_seldom
from rocmfx.cli import models
from rocmfx.dry_run import dry_run
from rocmfx.options import read_options


def run(arguments: argparse.Namespace) -> int:
    options = models.options_of(arguments)
    read_options(options)  # mistakes should not wait for the model
    target = targets.named(arguments.target) if arguments.target else None
    quiet = contextlib.redirect_stdout(sys.stderr)  # a model may print
    with quiet, warnings.catch_warnings(), collecting_seldom():
        if not arguments.verbose:  # Dynamo warns of libraries' code, and the report has the breaks
            warnings.filterwarnings("ignore", "(?!rocmfx)", module=r"torch\._dynamo")
        loaded = models.load(arguments, "meta")
        messages.progress(f"tracing {arguments.model}")
        trains = arguments.phase == "train"
        report = dry_run(loaded.model, loaded.args, loaded.kwargs, target, options, trains)
    for text in loaded.notes:
        report.note(text)
    print(report.to_json() if arguments.json else report)
    return 0
