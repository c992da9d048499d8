"""A training step, as a call that can be timed: the forward, then every gradient."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rocmfx import _torch

_MOST_COMPARED = 2**20  # of each gradient's entries


class Stepped(NamedTuple):
    results: list[Tensor]
    gradients: tuple[Tensor, ...]

    def compared(self) -> list[Tensor]:
        """The gradients count as one tensor, since some are zero but for rounding."""
        parts = [x.flatten()[:: -(-x.numel() // _MOST_COMPARED) | 1] for x in self.gradients]
        return [*self.results, torch.cat([part.float() for part in parts])]


class Step:
    """Calls `forward`, which is `model` or its compiled form. No `.grad` is written to.

    A loss is differentiated as it is, and any other result against fixed random gradients.
    """

    def __init__(self, forward: Callable[..., Any], model: object) -> None:
        self.forward = forward
        self.weights = list(model.parameters()) if isinstance(model, nn.Module) else []
        self._upstream: list[Tensor] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Stepped:
        with torch.enable_grad():
            results = _needing_gradients(self.forward(*args, **kwargs))
        if not results:
            raise ValueError("rocmfx: no result needs a gradient: unfreeze some weights")
        self._upstream = self._upstream or list(map(_random_like, results))
        leaves = _needing_gradients((args, kwargs, self.weights))
        gradients = torch.autograd.grad(results, leaves, self._upstream, materialize_grads=True)
        return Stepped([x.detach() for x in results], gradients)


def _needing_gradients(values: Any) -> list[Tensor]:
    return [x for x in _torch.tree_leaves(values) if isinstance(x, Tensor) and x.requires_grad]


def _random_like(result: Tensor) -> Tensor:
    """The same values whatever its dtype and strides, so that contenders can be compared."""
    if result.dim() == 0:
        return torch.ones_like(result)
    generator = torch.Generator(result.device).manual_seed(0)
    values = torch.randn(result.shape, generator=generator, device=result.device)
    return torch.empty_like(result).copy_(values.bfloat16())
