"""Random problems that between them reach each kernel, weight format and row of tiles."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from rocmfx.kernels.parts.examples import random_joined
from rocmfx.problems.linear_4bit import (
    ABSMAX_GROUP,
    CodeBookWeight,
    Linear4bit,
    Mxfp4Weight,
    Weight4bit,
)


def random_bytes(*shape: int, device: torch.device, low: int = 0, high: int = 256) -> torch.Tensor:
    return torch.randint(low, high, shape, dtype=torch.uint8, device=device)


def mxfp4_weight(n: int, k: int, device: torch.device, swizzled: bool = False) -> Mxfp4Weight:
    shape = (-(-n // 128) * -(-k // 128) * 512,) if swizzled else (n, k // 32)
    scales = random_bytes(*shape, device=device, low=118, high=125)
    return Mxfp4Weight(random_bytes(n, k // 2, device=device), scales, swizzled)


def code_book_weight(
    n: int, k: int, device: torch.device, nested: bool = False, block: int = 64
) -> CodeBookWeight:
    book = tuple(((code - 7) / 8) ** 3 + (code - 7) / 100 for code in range(16))
    codes, blocks = random_bytes(n, k // 2, device=device), n * k // block
    if not nested:
        return CodeBookWeight(codes, book, block, torch.rand(blocks, device=device))
    sizes = (256,), (-(-blocks // ABSMAX_GROUP),), ()
    parts = (torch.rand(size, device=device) for size in sizes)
    return CodeBookWeight(codes, book, block, random_bytes(blocks, device=device), *parts)


def single(
    x: torch.Tensor, weight: Weight4bit, bias: torch.Tensor | None = None, mode: str | None = None
) -> Linear4bit:
    return Linear4bit(x, (weight,), (bias,), mode)


def with_parts(problem: Linear4bit, **parts: Any) -> Linear4bit:
    return replace(problem, joined=random_joined(problem.x, problem.widths, **parts))


def examples(device: torch.device) -> Iterator[Linear4bit]:
    def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

    yield single(random(1, 2048), mxfp4_weight(128, 2048, device))
    yield single(random(7, 1024), code_book_weight(128, 1024, device, nested=True), random(128))
    yield single(random(30, 640, dtype=torch.float16), mxfp4_weight(200, 640, device))
    yield single(random(150, 512), code_book_weight(256, 512, device))
    yield single(random(16, 2048), mxfp4_weight(128, 2048, device, swizzled=True), None, "rceil")
    yield single(random(50, 1024), mxfp4_weight(128, 1024, device), random(128), "even")
    yield single(random(256, 1024), mxfp4_weight(256, 1024, device), None, "even")
    weights = tuple(mxfp4_weight(n, 2048, device) for n in (64, 24, 24))
    yield with_parts(Linear4bit(random(1, 2048), weights, (None,) * 3), norm="rms")
    books = tuple(code_book_weight(40, 2048, device, nested=True) for _ in range(2))
    gate = Linear4bit(random(3, 2048), books, (None, None), activation="silu", gated=True)
    yield with_parts(gate, ranks=(8, 8), residuals=1)
