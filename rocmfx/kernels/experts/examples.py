"""Random problems of experts."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rocmfx.kernels.experts.tiles import Layout
from rocmfx.kernels.linear_8bit.examples import BLOCKS, E4M3
from rocmfx.problems.experts import Bank, Experts, Gating, RoutedLinear
from rocmfx.problems.quant_8bit import WHOLE

Coding = tuple[torch.dtype, tuple[int, int]]
"""The format of 8-bit codes, and the block of them that shares a scale."""

CHECKPOINT: Coding = E4M3, BLOCKS
SWIGLU = Gating("silu")
CLAMPED_SWIGLU = Gating(
    "silu", 1.702, (-math.inf, 7.0), up_bounds=(-7.0, 7.0), up_offset=1.0, interleaved=True
)


def random_bank(
    device: torch.device,
    sizes: tuple[int, int, int],
    layout: Layout = "nk",
    bias: bool = False,
    dtype: torch.dtype = torch.bfloat16,
    coding: Coding = CHECKPOINT,
) -> Bank:
    """`sizes` are E, N and K. `coding` is for the 8-bit layouts."""
    experts, width, depth = sizes
    biases = torch.randn(experts, width, dtype=dtype, device=device) if bias else None
    if layout == "mxfp4":
        codes, scales = (
            torch.randint(*span, (experts, width, depth // each), dtype=torch.uint8, device=device)
            for span, each in (((0, 256), 2), ((120, 124), 32))
        )
        return Bank(codes, scales, biases)
    is_along_k = layout in ("nk", "nk_8bit")
    weight = torch.randn(sizes if is_along_k else (experts, depth, width), device=device)
    weight = weight if is_along_k else weight.mT
    if layout in ("nk", "kn"):
        return Bank((weight * depth**-0.5).to(dtype), None, biases)
    format, block = coding
    counts = (1 if each == WHOLE else -(-size // each) for size, each in zip(sizes[1:], block))
    scales = (torch.rand(experts, *counts, device=device) * 3 + 1) * depth**-0.5 / 64
    return Bank((weight * 32).clamp(-127, 127).to(format), scales, biases, block)


def _ids(device: torch.device, tokens: int, k: int, experts: int) -> Tensor:
    return torch.rand(tokens, experts, device=device).topk(k).indices


def random_experts(
    device: torch.device,
    tokens: int,
    choice: tuple[int, int],
    widths: tuple[int, int],
    gating: Gating = SWIGLU,
    *,
    layout: Layout = "nk",
    bias: bool = False,
    has_up: bool = True,
    dtype: torch.dtype = torch.bfloat16,
    coding: Coding = CHECKPOINT,
    **fields: Any,
) -> Experts:
    """`choice` is k and E. `widths` are those of the model and of one expert."""
    (k, experts), (outer, inner) = choice, widths

    def bank(width: int, depth: int) -> Bank:
        return random_bank(device, (experts, width, depth), layout, bias, dtype, coding)

    gate, up = bank((1 + has_up) * inner, outer), None
    if has_up and not gating.interleaved and fields.get("gate_half") is None:
        gate, up = gate.outputs(0, inner), gate.outputs(inner, 2 * inner)
    x = torch.randn(tokens, outer, dtype=dtype, device=device)
    shares = torch.randn(tokens, k, device=device).softmax(1).to(dtype)
    ids = _ids(device, tokens, k, experts)
    fields = {"are_ids_top_k": True} | fields
    return Experts(x, ids, shares, gate, up, bank(outer, inner), gating, **fields)


def random_routed(
    device: torch.device,
    tokens: int,
    sizes: tuple[int, int, int],
    k: int | None = None,
    layout: Layout = "nk",
    dtype: torch.dtype = torch.bfloat16,
    coding: Coding = CHECKPOINT,
) -> RoutedLinear:
    """Without `k`, the rows come sorted by expert, and the last few have none."""
    bank = random_bank(device, sizes, layout, dtype=dtype, coding=coding)
    x = torch.randn(tokens, sizes[2], dtype=dtype, device=device)
    if k:
        return RoutedLinear(x, bank, ids=_ids(device, tokens, k, sizes[0]))
    ends = torch.randint(tokens + 1, sizes[:1], dtype=torch.int32, device=device)
    return RoutedLinear(x, bank, ends=ends.sort().values)


def experts(device: torch.device) -> Iterator[Experts]:
    yield random_experts(device, 1, (4, 16), (1024, 512))
    yield random_experts(device, 24, (2, 4), (256, 128), dtype=torch.float16)
    yield random_experts(device, 300, (2, 4), (576, 320), CLAMPED_SWIGLU, layout="kn", bias=True)
    yield random_experts(device, 100, (2, 4), (512, 256), layout="mxfp4")
    yield random_experts(device, 24, (2, 4), (512, 384), layout="nk_8bit")


def routed_linear(device: torch.device) -> Iterator[RoutedLinear]:
    yield random_routed(device, 40, (4, 128, 256))
    yield random_routed(device, 2, (8, 512, 1024), k=2, layout="kn", dtype=torch.float16)
