"""The versions of torch and Triton that rocmfx supports. This file imports under any of them."""

import torch

OLDEST_TORCH = 2, 9
_NEWEST_TESTED = {"torch": (2, 16), "Triton": (3, 9)}


def why_too_old() -> str | None:
    """Why the installed torch will not do, with the mend. A source build counts as its release."""
    if _release(torch.__version__) >= OLDEST_TORCH:
        return None
    oldest = ".".join(map(str, OLDEST_TORCH))
    return f"torch {torch.__version__} is too old: install torch {oldest} or later for your GPU"


def why_untested(library: str, version: str) -> str | None:
    """A caution about a torch or Triton that is newer than any which rocmfx has been tried with."""
    if _release(version) <= _NEWEST_TESTED[library]:
        return None
    newest = ".".join(map(str, _NEWEST_TESTED[library]))
    return f"rocmfx is tested only up to {newest}, so run `rocmfx check`"


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))
