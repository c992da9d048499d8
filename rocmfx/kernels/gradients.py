"""The reference of any operation's gradients: autograd, through the reference of its forward."""

from collections.abc import Callable
from typing import Any

import torch

from rocmfx._torch import autograd
from rocmfx.kernels.base import Tensors
from rocmfx.problems.gradients import Gradients


def by_autograd(reference: Callable[[Any], Tensors]) -> Callable[[Gradients[Any]], Tensors]:
    def gradients(problem: Gradients[Any]) -> Tensors:
        wanted = iter(problem.wanted)
        forward = problem.forward.map(lambda x: x.detach().requires_grad_(next(wanted)))
        with autograd.recording():
            results = reference(forward)
        leaves = [x for x in forward.tensors() if x.requires_grad]
        pairs = [(x, g.to(x.dtype)) for x, g in zip(results, problem.upstream) if x.requires_grad]
        outputs, upstream = zip(*pairs)
        return torch.autograd.grad(outputs, leaves, upstream, materialize_grads=True)

    return gradients
