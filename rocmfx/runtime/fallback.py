"""Falling back at run time, after the graph was compiled: to Inductor, or to no packs."""

import functools
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from rocmfx import messages
from rocmfx._torch.expiry import Expiry
from rocmfx.reporting.decisions import Report, handed_on, remove, withdraw
from rocmfx.runtime import packs

_OVER_BUDGET = "the packs of some blocks that share this graph do not fit: raise max_packed_bytes"
_OUT_OF_MEMORY = "a call ran out of memory beside its packs: lower max_packed_bytes"
_CHURN = (
    "a graph is compiled again without packs: its weights had to be repacked too often, as "
    "something else writes to or reads them. Set max_packed_bytes=0 to avoid that wait."
)
_PACKAGE = Path(__file__).parents[1]
_KERNELS = str(_PACKAGE / "kernels"), str(_PACKAGE / "runtime" / "launch_cache.py")


def guarded(
    compiled: Callable[..., Any],
    make_plain: Callable[[], Callable[..., Any]],
    report: Report,
    record: Callable[[Report], None],
    *,
    may_repeat: bool,
    has_packs: bool,
) -> Callable[..., Any]:
    """Wrap `compiled`, so that weights with no room for their packs go to a plain graph.

    If a call `may_repeat`, that graph also takes over for good once a kernel or a pack raises, or
    once a graph that `has_packs` runs out of memory. Its `report` is then withdrawn.
    """
    current, plain = compiled, functools.cache(make_plain)

    @functools.cache
    def hand_on(reason: str) -> Callable[..., Any]:
        record(Report([handed_on(reason)]))
        return plain()

    def for_good(reason: str) -> Callable[..., Any]:
        nonlocal current
        withdraw(report)
        current = hand_on(reason)
        return current

    def without_packs() -> Callable[..., Any]:
        packs.free_memory()
        return for_good(_OUT_OF_MEMORY)

    def run(*args: Any) -> Any:
        try:
            return current(*args)
        except packs.OverBudget:
            instead = hand_on(_OVER_BUDGET)
        except packs.Failed as failure:  # before the graph ran, so nothing is done twice
            if isinstance(failure.error, torch.OutOfMemoryError):
                instead = without_packs()
            elif may_repeat:
                instead = for_good(messages.failed(failure.error, strict=False))
            else:
                raise failure.error from None
        except torch.OutOfMemoryError:  # without packs, it would not fit under Inductor either
            if not (may_repeat and has_packs and current is compiled):
                raise
            instead = without_packs()
        except Exception as error:
            if not (may_repeat and _is_ours(error)):
                raise
            instead = for_good(messages.failed(error, strict=False))
        return instead(*args)

    return run


def retire(guard: Expiry, report: Report) -> bool:
    """Have a graph whose packs do not pay compiled again at its next call, if that is safe."""
    if is_retired := guard.expire():
        remove(report, note=_CHURN)
        messages.warn_once("retired", _CHURN)
    return is_retired


def _is_ours(error: Exception) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code.co_filename.startswith(_KERNELS) for frame, _ in frames)
