"""A site's forward and backward as one function, so that measuring can treat them as one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rocmfx._torch import autograd
from rocmfx.graph.gradient_flow import as_leaves
from rocmfx.kernels.base import Tensors


def both_ways(
    forward: Callable[..., Sequence[Tensor]], needed: Sequence[bool], results: int
) -> Callable[..., Tensors]:
    """It takes a gradient for each of the `results`, and then the arguments of `forward`.

    It gives the results, and then the gradient of each argument that is `needed`.
    """

    def run(*given: Any) -> Tensors:
        upstream, arguments = given[:results], given[results:]
        with autograd.recording():
            leaves = as_leaves(arguments[: len(needed)], needed)
            outputs = forward(*leaves, *arguments[len(needed) :])
            pairs = [(x, g.to(x.dtype)) for x, g in zip(outputs, upstream) if x.requires_grad]
            sources = [x for x, need in zip(leaves, needed) if need]
            ends, seeds = zip(*pairs)
            gradients = torch.autograd.grad(ends, sources, seeds, materialize_grads=True)
        return *(x.detach() for x in outputs), *gradients

    return run


def random_gradients(results: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """One like each result, without drawing from the user's random numbers."""
    generator = torch.Generator(device).manual_seed(0)
    blanks = (torch.empty_like(x, device=device) for x in results)
    return [x.normal_(generator=generator) if x.is_floating_point() else x.zero_() for x in blanks]
