"""Warnings and log lines."""

import difflib
import logging
import re
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence

log = logging.getLogger("rocmfx")

_warned: set[str] = set()


class UsageError(Exception):
    """Bad input. The message names the cause and the mend."""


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


def unknown(what: str, given: object, valid: Iterable[str]) -> ValueError:
    """An error for `given`, which is not among `valid`, that names the nearest of them."""
    names = {name.lower(): name for name in valid}
    nearest = names[difflib.get_close_matches(str(given).lower(), names, n=1, cutoff=0)[0]]
    listing = f" Valid: {', '.join(names.values())}." if len(names) <= 24 else ""
    return ValueError(f"rocmfx: unknown {what} {given!r}. Did you mean {nearest!r}?{listing}")


def listing(reasons: Mapping[str, str], named: bool = False) -> str:
    """Each distinct reason once, with the kernels that gave it unless all did."""
    kernels: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        kernels.setdefault(reason, []).append(name)
    if len(kernels) == 1 and not named:
        return next(iter(kernels))
    return "; ".join(f"{', '.join(names)}: {reason}" for reason, names in kernels.items())
