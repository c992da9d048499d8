"""Errors for misspelt names."""

import difflib
from collections.abc import Iterable


def unknown(what: str, given: object, valid: Iterable[str]) -> ValueError:
    """An error for `given`, which is not among `valid`, that names the nearest of them."""
    names = {name.lower(): name for name in valid}
    nearest = names[difflib.get_close_matches(str(given).lower(), names, n=1, cutoff=0)[0]]
    listing = f" Valid: {', '.join(names.values())}." if len(names) <= 24 else ""
    return ValueError(f"rocmfx: unknown {what} {given!r}. Did you mean {nearest!r}?{listing}")
