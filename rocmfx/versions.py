"""The versions of torch that rocmfx supports. This file imports under any of them."""

import torch

OLDEST_TORCH = 2, 9


def why_too_old() -> str | None:
    """Why the installed torch will not do, with the mend. A source build counts as its release."""
    if tuple(map(int, torch.__version__.split(".")[:2])) >= OLDEST_TORCH:
        return None
    oldest = ".".join(map(str, OLDEST_TORCH))
    return f"torch {torch.__version__} is too old: install torch {oldest} or later for your GPU"
