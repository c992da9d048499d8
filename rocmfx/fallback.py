"""Falling back to Inductor at run time, after the graph was compiled."""

import functools
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from rocmfx import messages, packs
from rocmfx._torch import inductor
from rocmfx.decisions import Report, handed_on

_OVER_BUDGET = "the packs of some blocks that share this graph do not fit: raise max_packed_bytes"
_PACKAGE = Path(__file__).parent
_KERNELS, _PACKS = str(_PACKAGE / "kernels"), str(_PACKAGE / "packs.py")


def guarded(
    compiled: Callable[..., Any],
    original: GraphModule,
    settings: inductor.Settings,
    record: Callable[[Report], None],
    may_repeat: bool,
) -> Callable[..., Any]:
    """`compiled`, but Inductor's `original` for weights that there is no room to pack.

    If a call `may_repeat`, `original` also takes over for good once a kernel or a pack raises.
    """
    current = compiled

    @functools.cache
    def plain() -> Callable[..., Any]:
        return torch.compile(original.forward, options=dict(settings))

    @functools.cache
    def hand_on(reason: str) -> Callable[..., Any]:
        record(Report([handed_on(reason)]))
        return plain()

    def run(*args: Any) -> Any:
        nonlocal current
        try:
            return current(*args)
        except packs.OverBudget:
            instead = hand_on(_OVER_BUDGET)
        except Exception as error:
            if not (may_repeat and _is_ours(error)):
                raise
            instead = current = hand_on(messages.failed(error, strict=False))
        return instead(*args)

    return run


def _is_ours(error: Exception) -> bool:
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    # A kernel's output would not fit under Inductor either, whereas a pack is our own expense.
    ours = (_PACKS,) if isinstance(error, torch.OutOfMemoryError) else (_KERNELS, _PACKS)
    return any(file.startswith(ours) for file in files)
