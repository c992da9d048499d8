"""Splitting K among workgroups, when M and N alone would leave most of the GPU idle.

Each writes its share in fp32, and a second kernel adds the shares in a fixed order, so equal
inputs give equal bits.
"""

import torch
from torch import Tensor

from rocmfx import _triton
from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels import overlap
from rocmfx.targets import Target

_BLOCK = 512


@triton.jit
def store(
    total: tl.tensor, out: tl.tensor, bias: tl.tensor, m: tl.tensor, n: tl.tensor, sizes: tl.tuple
) -> None:
    """Write this workgroup's share of the product, at indices `m` and `n`."""
    rows, width = sizes
    if bias is not None:
        total += tl.load(bias + n, n < width).to(tl.float32)
    offsets = (tl.program_id(1).to(tl.int64) * rows + m) * width + n
    tl.store(out + offsets, total, (m < rows) & (n < width))


@triton.jit
def linear_4bit_sum(
    shares: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    size: int,
    width: int,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    overlap.wait(OVERLAP)
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(shares + at, at < size)
    for _ in tl.static_range(1, SPLITS):
        shares += size
        total += tl.load(shares + at, at < size)
    if bias is not None:
        total += tl.load(bias + at % width).to(tl.float32)
    tl.store(out + at, total, at < size)


def shares_for(out: Tensor, splits: int) -> Tensor:
    """Where `store` writes. That is `out` itself unless K is split, and then `add_up` follows."""
    return out if splits == 1 else out.new_empty((splits, *out.shape), dtype=torch.float32)


def add_up(shares: Tensor, bias: Tensor | None, out: Tensor, target: Target) -> None:
    size = out.numel()
    _triton.launch(
        linear_4bit_sum,
        (-(-size // _BLOCK),),
        shares,
        bias=bias,
        out=out,
        size=size,
        width=out.shape[1],
        SPLITS=shares.shape[0],
        BLOCK=_BLOCK,
        **overlap.options(target),
    )
