"""Random attention problems."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rocmfx.problems.attention import Attention, Edit, Term


def random_problem(
    device: torch.device,
    batch: int,
    heads: tuple[int, int],
    lengths: tuple[int, int],
    size: int,
    dtype: torch.dtype = torch.bfloat16,
    **fields: Any,
) -> Attention:
    """Heads and lengths are those of Q, then of K and V. Strides are those after a projection."""
    q, k, v = (
        torch.randn(batch, lengths[i], heads[i], size, dtype=dtype, device=device).transpose(1, 2)
        for i in (0, 1, 1)
    )
    return Attention(q, k, v, heads_inner=True, **fields)


def visible(device: torch.device, n: int, lengths: list[int], window: int | None = None) -> Tensor:
    """A causal mask [B, 1, n, n] for sequences that are padded on the right to `n`."""
    key = torch.arange(n, device=device)
    behind = key[:, None] - key
    unpadded = key < torch.tensor(lengths, device=device)[:, None, None, None]
    return (behind >= 0) & (behind < (window or n)) & unpadded


def hiding(mask: Tensor) -> Term:
    return Term(Edit.KEEP, mask, -math.inf)


def additive(mask: Tensor, dtype: torch.dtype = torch.bfloat16) -> Term:
    return Term(Edit.ADD, torch.where(mask, 0, torch.finfo(dtype).min).to(dtype), 1.0)


def examples(device: torch.device) -> Iterator[Attention]:
    yield random_problem(device, 1, (2, 2), (512, 512), 64, causal=True)
