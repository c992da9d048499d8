"""How far a result is from the truth, and how far it may be. Each kind has its own comparison."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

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
        return int((got != truth).count_nonzero()) / got.numel()
    wide = torch.promote_types(truth.dtype, torch.float32)
    got, truth = got.to(wide), truth.to(wide)
    finite = truth.isfinite()
    if not torch.equal(got.isfinite(), finite):
        return math.inf
    gap, size = (torch.where(finite, x, 0).norm().item() for x in (got - truth, truth))
    return gap / size if size else (math.inf if gap else 0.0)


@dataclass(frozen=True)
class Expected:
    """What one result of a kernel has to be near."""

    truth: Tensor
    allowed: float
    distance: Callable[[Tensor, Tensor], float] = error

    def error(self, got: Tensor) -> float:
        return self.distance(got, self.truth) if got.shape == self.truth.shape else math.inf

    def miss(self, got: Tensor) -> str | None:
        """By how much `got` is too far off; None if it is near enough."""
        found = self.error(got)
        return None if found <= self.allowed else f"error {found:.2g}, allowed {self.allowed:.2g}"


Comparison = Callable[[Tensor, Tensor | None], Expected]
"""Takes plain PyTorch's result, and the same in fp32 where that has a meaning."""


def floats(plain: Tensor, precise: Tensor | None) -> Expected:
    """Twice plain PyTorch's own error, or one rounding."""
    rounding = torch.finfo(plain.dtype).eps
    if precise is not None and (own := error(plain, precise)) < 0.25:
        return Expected(precise, max(2 * own, rounding, 1e-5))
    return Expected(plain, max(4 * rounding, 1e-3))


def exact(plain: Tensor, precise: Tensor | None) -> Expected:
    """For indices, counts and masks, of which a single wrong one matters."""
    return Expected(plain, 0.0)


def fp8_values(plain: Tensor, precise: Tensor | None) -> Expected:
    """By value. The error allowed is that of a few values which went to the next code."""
    allowed = math.sqrt(_DIFFERING_CODES) * torch.finfo(plain.dtype).eps
    return Expected(plain, allowed, lambda got, truth: error(got.float(), truth.float()))


def rounded_steps(plain: Tensor, precise: Tensor | None) -> Expected:
    """For INT8 values and scales' exponents: a few may differ, and only by one."""

    def is_far(got: Tensor, truth: Tensor) -> Tensor:
        kind = torch.int8 if truth.dtype == torch.int8 else torch.uint8
        return (got.view(kind).short() - truth.view(kind).short()).abs() > 1

    return _few_differ(plain, is_far)


def fp4_codes(plain: Tensor, precise: Tensor | None) -> Expected:
    """For pairs of 4-bit floats: a few may differ, as they do with their scale, but not in sign."""

    def is_far(got: Tensor, truth: Tensor) -> Tensor:
        pairs = got.view(torch.uint8), truth.view(torch.uint8)
        a, b = (torch.stack([x & 15, x >> 4]) for x in pairs)
        return ((a ^ b) > 7) & (a & 7 > 0) & (b & 7 > 0)

    return _few_differ(plain, is_far)


def _few_differ(plain: Tensor, is_far: Callable[[Tensor, Tensor], Tensor]) -> Expected:
    def distance(got: Tensor, truth: Tensor) -> float:
        return math.inf if is_far(got, truth).any() else error(got, truth)

    return Expected(plain, _DIFFERING_CODES, distance)


def by_dtype(plain: Tensor, precise: Tensor | None) -> Expected:
    """The comparison that the result's dtype calls for."""
    if plain.dtype in (torch.int8, torch.float8_e8m0fnu):
        return rounded_steps(plain, precise)
    if plain.dtype == torch.float4_e2m1fn_x2:
        return fp4_codes(plain, precise)
    if not plain.is_floating_point():
        return exact(plain, precise)
    return (fp8_values if plain.element_size() == 1 else floats)(plain, precise)


def expectations(
    plain: Sequence[Tensor], precise: Sequence[Tensor] | None, comparisons: Sequence[Comparison]
) -> list[Expected]:
    """One for each result. Those beyond `comparisons` are compared `by_dtype`."""
    kinds = itertools.chain(comparisons, itertools.repeat(by_dtype))
    return [compare(x, y) for compare, x, y in zip(kinds, plain, precise or itertools.repeat(None))]


def widened(tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """A float tensor in at least `dtype`, for computing the truth. Others are left alone."""
    is_narrow = tensor.is_floating_point() and 1 < tensor.element_size() < dtype.itemsize
    return tensor.to(dtype) if is_narrow else tensor
