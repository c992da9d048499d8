"""Keeping Python's garbage collector out of the way of tracing."""

import contextlib
import gc
from collections.abc import Iterator

_ALLOCATIONS = 200_000


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    """Tracing makes millions of objects that stay, and Python would search them over and over."""
    youngest, *older = gc.get_threshold()
    gc.set_threshold(youngest and max(youngest, _ALLOCATIONS), *older)  # 0 is never
    try:
        yield
    finally:
        gc.set_threshold(youngest, *older)
