"""Warnings and log lines."""

import logging
import re
import sys
import warnings
from collections.abc import Sequence

log = logging.getLogger("rocmfx")

_warned: set[str] = set()


def warn_once(topic: str, message: str) -> None:
    """Warn, unless there has been a warning on this topic since `forget`."""
    if topic not in _warned:
        _warned.add(topic)
        warnings.warn(f"rocmfx: {message}", stacklevel=2)


def progress(text: str) -> None:
    """Say what is taking time: in the log, and on a terminal."""
    log.info(text)
    if sys.stderr is not None and sys.stderr.isatty():
        print(f"rocmfx: {text[:120]}", file=sys.stderr, flush=True)


def forget() -> None:
    _warned.clear()


def one_line(error: BaseException) -> str:
    first = re.sub(r":\s*\n\s*", ": ", str(error).strip()).partition("\n")[0]
    return f"{type(error).__name__}: {first[:300]}"


def failed(error: Exception, strict: bool) -> str:
    """Deal with a failure inside rocmfx: raise it if `strict`, else warn and give the reason."""
    if strict:
        raise error
    log.debug("failure inside rocmfx", exc_info=error)
    mend = 'options={"strict": True} shows the traceback; please report it'
    warn_once("failure", f"falling back to Inductor after {one_line(error)}. {mend}.")
    return f"rocmfx failed with {one_line(error)}"


def printable(text: str) -> str:
    """Text from a model, with control characters escaped."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024 or unit == "GiB":
            break
        nbytes /= 1024
    return f"{nbytes:.4g} {unit}"
