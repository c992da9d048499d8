"""Many rows on the vendor's GEMMs: `_scaled_mm`, or a 16-bit product on a decoded weight."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rocmfx import _triton
from rocmfx.kernels import codes
from rocmfx.kernels.linear.launching import finish
from rocmfx.kernels.linear.tiles import FEW_ROWS
from rocmfx.kernels.linear_8bit import operands, product
from rocmfx.problems.linear_8bit import Linear8bit, Weight8bit, stored
from rocmfx.targets import Target

DECODING_ROWS = 256
"""From here on, decoding a weight once costs less than decoding it for each tile of rows."""

_ALIGNMENT = 16
_EXPANDED = 4096  # elements for each workgroup


def why_no_scaled_mm(problem: Linear8bit, target: Target) -> str | None:
    """The limits of `_scaled_mm` with a scale for each row."""
    x, weight = operands.formats(problem, target)
    if target.fp8 is None or target.is_rdna:
        return f"PyTorch has no FP8 product with row scales for {target.name}"
    if not x == weight == codes.own_format(target) or operands.block_depths(problem):
        return f"its operands are not both {target.fp8} with a scale for each row"
    if any(size % _ALIGNMENT for size in (problem.depth, *problem.widths)):
        return f"N and K are not both multiples of {_ALIGNMENT}"
    return None if problem.dtype == torch.bfloat16 else "with row scales, it only gives bf16"


def scaled_mm(x: Weight8bit, weight: Weight8bit, bias: Tensor | None) -> Tensor:
    return torch._scaled_mm(
        x.codes.contiguous(),
        weight.codes.contiguous().T,
        operands.by_row(x),
        operands.by_row(weight).view(1, -1),
        None if bias is None else bias.to(torch.bfloat16),
        out_dtype=torch.bfloat16,
    )


def is_faster(problem: Linear8bit, target: Target) -> bool:
    """Whether a call of these sizes should leave our GEMM, where nothing has been timed."""
    if isinstance(problem.x, Tensor):
        return problem.rows > DECODING_ROWS and problem.x.dtype == problem.dtype
    is_laid_out = all(stored(x).is_contiguous() for x in problem.weights)
    is_aligned = all(x.data_ptr() % _ALIGNMENT == 0 for x in problem.tensors())
    is_many = problem.rows > FEW_ROWS
    return is_many and is_laid_out and is_aligned and not why_no_scaled_mm(problem, target)


def solve(problem: Linear8bit, target: Target) -> list[Tensor]:
    """On real tensors, for a problem that `is_faster` here."""
    x, weights = problem.x, [each for each in problem.weights if isinstance(each, Weight8bit)]
    products = [
        F.linear(x, expanded(weight, x.dtype, target), None if bias is None else bias.to(x.dtype))
        if isinstance(x, Tensor)
        else scaled_mm(x, weight, bias)
        for weight, bias in zip(weights, problem.biases)
    ]
    if problem.activation == "none" and not problem.gated:
        return products
    outs = [torch.empty_like(y) for y in (products[:1] if problem.gated else products)]
    finish([y[None] for y in products], [None] * len(products), outs, problem.activation, 1, target)
    return outs


def expanded(weight: Weight8bit, dtype: torch.dtype, target: Target) -> Tensor:
    """The weight in 16 bits. Its scales are contiguous."""
    (width, depth), size = weight.codes.shape, weight.block[1]
    out, step = weight.codes.new_empty(width, depth, dtype=dtype), min(size & -size or 256, 256)
    _triton.launch(
        product.rocmfx_expand_8bit,
        (-(-width * step // _EXPANDED) * -(-depth // step),),
        weight.codes.view(torch.uint8),
        Scales=weight.scales,
        Out=out,
        width=width,
        depth=depth,
        n_stride=weight.codes.stride(0),
        k_stride=weight.codes.stride(1),
        D=codes.constants(weight.codes.dtype, target),
        BLOCK_ROWS=weight.block[0],
        BLOCK_DEPTH=size,
        BN=_EXPANDED // step,
        BK=step,
    )
    return out
