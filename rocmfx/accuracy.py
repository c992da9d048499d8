"""How far a result is from the truth."""

import math

import torch
from torch import Tensor

# Fusing a quantiser moves the points at which its input is rounded, and with them a few codes.
_DIFFERING_CODES = 0.05


def error(got: Tensor, truth: Tensor) -> float:
    """The relative L2 error of floats, or the share of differing bytes for anything else.

    It is infinite where the shapes differ, or where one side is finite and the other is not.
    """
    if got.shape != truth.shape:
        return math.inf
    if got.numel() == 0:
        return 0.0
    if got.element_size() == 1 or not got.is_floating_point():
        if got.element_size() == truth.element_size() == 1:
            got, truth = got.view(torch.uint8), truth.view(torch.uint8)
        return (got != truth).float().mean().item()
    wide = torch.promote_types(truth.dtype, torch.float32)
    got, truth = got.to(wide), truth.to(wide)
    finite = truth.isfinite()
    if not torch.equal(got.isfinite(), finite):
        return math.inf
    gap, size = (torch.where(finite, x, 0).norm().item() for x in (got - truth, truth))
    return gap / size if size else (math.inf if gap else 0.0)


def tolerance(plain: Tensor, precise: Tensor | None) -> tuple[Tensor, float]:
    """What to compare a kernel's result with, and the error allowed: twice plain PyTorch's own.

    `precise` is the same computation in fp32, where that has a meaning.
    """
    if plain.element_size() == 1 or not plain.is_floating_point():
        return plain, _DIFFERING_CODES
    rounding = torch.finfo(plain.dtype).eps
    if precise is not None and (own := error(plain, precise)) < 0.25:
        return precise, max(2 * own, rounding, 1e-5)
    return plain, max(4 * rounding, 1e-3)


def widened(tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """A float tensor in at least `dtype`, for computing the truth. Others are left alone."""
    is_narrow = tensor.is_floating_point() and 1 < tensor.element_size() < dtype.itemsize
    return tensor.to(dtype) if is_narrow else tensor
