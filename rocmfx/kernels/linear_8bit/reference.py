"""Linear on 8-bit weights in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rocmfx.kernels import codes
from rocmfx.kernels.base import Tensors
from rocmfx.kernels.linear.reference import activated
from rocmfx.problems.linear_8bit import WHOLE, Linear8bit, Weight8bit


def reference(problem: Linear8bit) -> Tensors:
    """In fp32, or in float64 if an operand is. Each product is rounded to the results' dtype."""
    is_double = any(x.dtype == torch.float64 for x in problem.tensors())
    wide = torch.float64 if is_double else torch.float32

    def values(matrix: Tensor | Weight8bit, is_quantised: bool) -> Tensor:
        if isinstance(matrix, Tensor) and is_quantised:
            pair = codes.quantize_rows(matrix, torch.float8_e4m3fn, codes.LIMIT)
            matrix = Weight8bit(*pair, (1, WHOLE))
        return matrix.to(wide) if isinstance(matrix, Tensor) else codes.dequantize(matrix, wide)

    x = values(problem.x, problem.quantizes_x)
    products = [
        F.linear(x, values(problem.weights[index], True), None if bias is None else bias.to(wide))
        for index, bias in enumerate(problem.biases)
    ]
    return activated(problem, [y if is_double else y.to(problem.dtype) for y in products])
