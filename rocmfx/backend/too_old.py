"""The backend for a torch that rocmfx does not support. It uses only torch's public API."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from rocmfx import messages, versions
from rocmfx.reporting import decisions


def inductor_alone(
    graph: torch.fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    reason = str(versions.why_too_old())
    messages.warn_once("torch", f"every graph is left to Inductor, since {reason}.")
    decisions.record(decisions.Report([decisions.handed_on(reason, is_counted=False)]))
    return torch.compile(graph.forward, mode=(options or {}).get("mode", mode))
