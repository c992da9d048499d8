"""Linear on 8-bit weights in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rocmfx.kernels import codes
from rocmfx.kernels.base import Tensors
from rocmfx.kernels.linear.reference import activated
from rocmfx.kernels.linear_8bit import quantising
from rocmfx.kernels.parts import reference as parts
from rocmfx.kernels.quant_8bit import reference as quantiser
from rocmfx.problems.linear_8bit import Linear8bit, Weight8bit, stored
from rocmfx.problems.quant_8bit import WHOLE


def reference(problem: Linear8bit) -> Tensors:
    """In fp32, or in float64 if an operand is. Each product is rounded to the results' dtype."""
    is_double = any(x.dtype == torch.float64 for x in problem.tensors())
    wide = torch.float64 if is_double else torch.float32

    def values(matrix: Tensor | Weight8bit, is_quantised: bool) -> Tensor:
        if isinstance(matrix, Tensor) and is_quantised:
            pair = codes.quantize_rows(matrix, torch.float8_e4m3fn, codes.LIMIT)
            matrix = Weight8bit(*pair, (1, WHOLE))
        return matrix.to(wide) if isinstance(matrix, Tensor) else codes.dequantize(matrix, wide)

    given, joined = stored(problem.x), problem.joined
    normalised, totals = parts.before(given, joined)
    if quantizer := problem.quantizer:
        alone = quantising.by_itself(
            quantizer, (*totals, given)[0], joined.norm if joined else None
        )
        raw, scales = quantiser.reference(alone)
        x = values(quantising.as_input(raw, scales, quantizer.block), False)
    else:
        x = values(normalised if given is problem.x else problem.x, problem.quantizes_x)
    products = [
        F.linear(x, values(problem.weights[index], True), None if bias is None else bias.to(wide))
        for index, bias in enumerate(problem.biases)
    ]
    products = [y if is_double else y.to(problem.dtype) for y in products]
    results = activated(problem, parts.adapted(products, normalised, joined))
    return parts.after(results, joined) + totals
