"""Ways to fill a tensor with random values, for checking and timing kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

Fill = Callable[[Tensor, torch.Generator], object]


def anything(tensor: Tensor, generator: torch.Generator) -> None:
    """Finite values of both signs. Integers wider than a byte are 0 or 1."""
    dtype = tensor.dtype
    if dtype == torch.float8_e8m0fnu:
        scale_bytes(tensor, generator)
    elif dtype in (torch.uint8, torch.int8, torch.float4_e2m1fn_x2):
        tensor.view(torch.uint8).random_(256, generator=generator)
    elif not (dtype.is_floating_point or dtype.is_complex):
        tensor.random_(2, generator=generator)
    elif dtype.itemsize == 1:
        tensor.copy_(torch.empty_like(tensor, dtype=torch.float16).normal_(generator=generator))
    else:
        tensor.normal_(generator=generator)


def mask(tensor: Tensor, generator: torch.Generator) -> None:
    """One that saves no work, since no tile of it is all hidden or all clear.

    Nor is any row, whichever value hides a key: PyTorch's own kernels disagree on such a row.
    """
    anything(tensor, generator)
    if tensor.dtype == torch.bool and tensor.dim():
        tensor[..., :1], tensor[..., 1:2] = True, False


def positive(tensor: Tensor, generator: torch.Generator) -> None:
    tensor.uniform_(0.5, 2, generator=generator)


def small_scales(tensor: Tensor, generator: torch.Generator) -> None:
    """For 8-bit codes, so that their products fit fp16."""
    tensor.uniform_(2**-8, 2**-6, generator=generator)


def scale_bytes(tensor: Tensor, generator: torch.Generator) -> None:
    """Biased exponents, near enough to each other that every block counts in a sum."""
    tensor.view(torch.uint8).random_(120, 125, generator=generator)


def indices(bound: int) -> Fill:
    """From 0 up to `bound`, which is left out."""
    return lambda tensor, generator: tensor.random_(bound, generator=generator)
