"""Linear in plain PyTorch."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from rocmfx.kernels.activations import REFERENCES
from rocmfx.kernels.base import Tensors
from rocmfx.kernels.parts import reference as parts
from rocmfx.problems.linear import Linear
from rocmfx.problems.linear_8bit import Linear8bit


def reference(problem: Linear) -> Tensors:
    x, totals = parts.before(problem.x, joined := problem.joined)
    products = [F.linear(x, weight) * problem.scale for weight in problem.weights]
    biased = [
        y if bias is None else y + bias.to(y.dtype) for y, bias in zip(products, problem.biases)
    ]
    return parts.after(activated(problem, parts.adapted(biased, x, joined)), joined) + totals


def activated(problem: Linear | Linear8bit, products: Sequence[Tensor]) -> Tensors:
    activation = REFERENCES[problem.activation]
    if problem.gated:
        return (activation(products[0]) * products[1],)
    return tuple(map(activation, products))
