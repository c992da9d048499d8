"""The parts in plain PyTorch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from rocmfx.problems.parts import Joined, Norm


def normalised(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    y = x.to(torch.promote_types(x.dtype, torch.float32))
    if norm.centred:
        y = y - y.mean(-1, keepdim=True)
    y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + norm.eps)
    if norm.weight is not None:
        y = y * (norm.weight.to(y.dtype) + norm.weight_offset)
    return (y if norm.bias is None else y + norm.bias.to(y.dtype)).to(x.dtype)


def before(x: Tensor, joined: Joined | None) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The product's input, and the results that follow the product's own."""
    if joined is None:
        return x, ()
    if branch := joined.branch:
        x = (branch.residual + normalised(x, branch.norm)).contiguous()
    return normalised(x, joined.norm), (x,) if branch else ()


def adapted(products: Sequence[Tensor], x: Tensor, joined: Joined | None) -> list[Tensor]:
    """`x` is what `before` gave."""
    sums = list(products)
    for index, each in enumerate(joined.adapters if joined else ()):
        if each:
            update = F.linear(F.linear(x.to(each.down.dtype), each.down), each.up)
            sums[index] = (sums[index] + update * each.scale).to(sums[index].dtype)
    return sums


def after(results: Sequence[Tensor], joined: Joined | None) -> tuple[Tensor, ...]:
    return tuple(sum(joined.residuals if joined else (), y) for y in results)
