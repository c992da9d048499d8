"""`rocmfx explain`: the dry run, for a model that is only named."""

import argparse
import contextlib
import gc
import sys
from collections.abc import Iterator

from rocmfx import messages, targets
from rocmfx.cli import models
from rocmfx.dry_run import dry_run
from rocmfx.options import read_options


def run(arguments: argparse.Namespace) -> int:
    options = models.options_of(arguments)
    read_options(options)  # mistakes should not wait for the model
    target = targets.named(arguments.target) if arguments.target else None
    with contextlib.redirect_stdout(sys.stderr), _collecting_seldom():  # a model may print
        loaded = models.load(arguments, "meta")
        messages.progress(f"tracing {arguments.model}")
        report = dry_run(loaded.model, loaded.args, loaded.kwargs, target, options)
    print(report.to_json() if arguments.json else report)
    return 0


@contextlib.contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Tracing makes millions of objects that stay, and Python would search them over and over."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
