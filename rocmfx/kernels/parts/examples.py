"""Random parts, for an operation's examples and its tests."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rocmfx.problems.parts import Adapter, Branch, Joined, Norm


def random_joined(
    x: Tensor,
    widths: Sequence[int],
    norm: str | None = None,
    branch: str | None = None,
    ranks: Sequence[int] = (),
    residuals: int = 0,
) -> Joined:
    """A norm is "rms", "offset" (Gemma's) or "layer". A branch is one of those, or "plain".

    A rank of 0 is a weight with no adapter.
    """
    rows, depth = x.shape

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=x.dtype, device=x.device)

    def named(kind: str | None) -> Norm | None:
        if kind == "layer":
            return Norm(1e-5, normal(depth), normal(depth), centred=True)
        offsets = {"rms": 0.0, "offset": 1.0}
        return Norm(1e-6, normal(depth), weight_offset=offsets[kind]) if kind in offsets else None

    adapters = (
        Adapter(normal(rank, depth) * depth**-0.5, normal(n, rank), 0.25) if rank else None
        for rank, n in zip(ranks, widths)
    )
    return Joined(
        branch=Branch(normal(rows, depth), named(branch)) if branch else None,
        norm=named(norm),
        adapters=tuple(adapters),
        residuals=tuple(normal(rows, widths[0]) for _ in range(residuals)),
    )
