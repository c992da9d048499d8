"""Random attention problems."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rocmfx.problems.attention import Attention, MaskOp, Term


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
    return Term(MaskOp.KEEP, mask, -math.inf)


def additive(mask: Tensor, dtype: torch.dtype = torch.bfloat16) -> Term:
    return Term(MaskOp.ADD, torch.where(mask, 0, torch.finfo(dtype).min).to(dtype), 1.0)


def paged(problem: Attention, page: int) -> Attention:
    """The same problem, with K and V cut into pages that lie in a random order."""
    batch = problem.q.shape[0]
    order = torch.randperm(batch * problem.n_keys // page, device=problem.q.device)

    def cache(tensor: Tensor) -> Tensor:
        pages = tensor.transpose(1, 2).unflatten(1, (-1, page)).flatten(0, 1)
        return pages[order.argsort()].transpose(1, 2)

    table = order.view(batch, -1)
    return dataclasses.replace(problem, k=cache(problem.k), v=cache(problem.v), table=table)


def with_sinks(problem: Attention) -> Attention:
    """The same problem with a sink for each head, high enough to take much of the weight."""
    sinks = problem.q.new_empty(1, problem.q.shape[1], 1, 1).normal_(math.log(problem.n_keys))
    return dataclasses.replace(problem, sinks=sinks)


def examples(device: torch.device) -> Iterator[Attention]:
    mask = visible(device, 400, [400, 170])
    hidden, low, last = hiding(mask), additive(mask), hiding(mask[:, :, -1:])
    yield random_problem(device, 2, (2, 2), (400, 400), 64, torch.float16, terms=(hidden,))
    yield random_problem(device, 1, (4, 2), (512, 512), 128, causal=True)
    yield random_problem(device, 2, (2, 1), (400, 400), 256, softcap=50.0, terms=(low,))
    yield random_problem(device, 2, (8, 1), (4, 1024), 64)
    yield random_problem(device, 2, (8, 2), (1, 400), 256, terms=(last,))
    yield random_problem(device, 2, (8, 2), (1, 1024), 128)
    for page in (16, 128):
        yield paged(random_problem(device, 2, (8, 2), (1, 1024), 128), page)
    window = additive(visible(device, 512, [512], window=128))
    yield with_sinks(random_problem(device, 1, (4, 1), (512, 512), 64, terms=(window,)))
    yield with_sinks(random_problem(device, 2, (16, 2), (1, 1024), 64))
