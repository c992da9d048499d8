"""Falling back to Inductor when a kernel fails at run time, after the graph was compiled."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from rocmfx import messages
from rocmfx._torch import inductor
from rocmfx.decisions import WHOLE_GRAPH, Decision, Report

_PACKAGE = Path(__file__).parent
_OURS = (str(_PACKAGE / "kernels"), str(_PACKAGE / "packs.py"))


def guarded(
    compiled: Callable[..., Any],
    original: GraphModule,
    settings: inductor.Settings,
    record: Callable[[Report], None],
) -> Callable[..., Any]:
    """`compiled` until one of our kernels or packs raises, and from then on Inductor's `original`.

    The failed call is made again, so the graph must not write to its inputs.
    """
    current = compiled

    def run(*args: Any) -> Any:
        nonlocal current
        try:
            return current(*args)
        except Exception as error:
            if not _is_ours(error):
                raise
            record(Report([Decision(WHOLE_GRAPH, "", False, None, messages.failed(error, False))]))
        current = torch.compile(original.forward, options=dict(settings))
        return current(*args)

    return run


def _is_ours(error: Exception) -> bool:
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    # A kernel's output would not fit under Inductor either, whereas a pack is our own expense.
    ours = _OURS[1:] if isinstance(error, torch.OutOfMemoryError) else _OURS
    return any(file.startswith(ours) for file in files)
