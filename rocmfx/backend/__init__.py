"""What `torch.compile(model, backend="rocmfx")` calls."""

from collections.abc import Callable
from typing import Any

from rocmfx import versions

__all__ = ["Backend", "backend", "collecting_seldom"]

backend: Callable[..., Any]

if versions.why_too_old():  # the rest of rocmfx could not even be imported
    from rocmfx.backend.too_old import inductor_alone as backend
else:
    from rocmfx.backend.rewriting import Backend, collecting_seldom

    backend = Backend()
