"""Several weights as one matrix: what comes before and after a library's GEMM."""

import torch
from torch import Tensor

from rocmfx.kernels.base import Tensors
from rocmfx.kernels.linear.reference import activated
from rocmfx.problems.linear import Linear


def stacked(problem: Linear) -> Tensors:
    """The weights as one matrix and, if several have to be joined, the biases as one vector."""
    if len(problem.weights) == 1:
        return problem.weights
    weight = torch.cat(problem.weights)
    if all(bias is None for bias in problem.biases):
        return (weight,)
    pairs = zip(problem.biases, problem.widths)
    biases = [weight.new_zeros(n) if bias is None else bias.to(weight.dtype) for bias, n in pairs]
    return weight, torch.cat(biases)


def stacked_bias(problem: Linear, packs: Tensors) -> Tensor | None:
    """The bias that goes with packs made from `stacked`."""
    bias = packs[1] if len(packs) > 1 else problem.biases[0]
    return None if bias is None else bias.to(problem.x.dtype)


def unstacked(problem: Linear, product: Tensor) -> Tensors:
    """The results, from the product with the stacked weight."""
    is_single = len(problem.weights) == 1
    return activated(problem, [product] if is_single else product.split(problem.widths, dim=1))


def why_not_stacked(problem: Linear) -> str | None:
    return None if problem.scale == 1 else f"it cannot apply alpha={problem.scale:g}"
