"""The router in plain PyTorch, and how a kernel's results are compared with it."""

from dataclasses import replace

import torch
from torch import Tensor

from rocmfx import accuracy
from rocmfx.accuracy import Expected
from rocmfx.kernels.base import Tensors
from rocmfx.problems.router import Router


def router(problem: Router) -> Tensors:
    """A stable sort stands for a GPU's `topk`, since a CPU's breaks ties otherwise."""
    wide = torch.promote_types(problem.scores.dtype, torch.float32)
    scores = problem.scores.to(wide)
    if problem.softmax == "first":
        scores = scores.softmax(1).to(problem.ranked).to(wide)
    shares, ids = (x[:, : problem.k] for x in scores.sort(dim=1, descending=True, stable=True))
    if problem.softmax == "last":
        shares = shares.softmax(1)
    if problem.epsilon is not None:
        shares = shares / (shares.sum(1, keepdim=True) + problem.epsilon)
    return ids.contiguous(), (shares * problem.scale).to(problem.dtype).contiguous()


def _in_any_order(comparison: accuracy.Comparison) -> accuracy.Comparison:
    def ordered(tensor: Tensor) -> Tensor:
        return tensor.sort(-1).values

    def compare(plain: Tensor, precise: Tensor | None) -> Expected:
        expected = comparison(ordered(plain), None if precise is None else ordered(precise))
        return replace(expected, distance=lambda got, truth: accuracy.error(ordered(got), truth))

    return compare


same_ids, same_shares = _in_any_order(accuracy.exact), _in_any_order(accuracy.floats)
