"""Random problems that between them reach each kernel, weight format and row of tiles."""

from collections.abc import Iterator

import torch

from rocmfx.problems.linear_4bit import ABSMAX_GROUP, CodeBookWeight, Linear4bit, Mxfp4Weight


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


def examples(device: torch.device) -> Iterator[Linear4bit]:
    def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

    yield Linear4bit(random(1, 2048), mxfp4_weight(128, 2048, device))
    yield Linear4bit(random(7, 1024), code_book_weight(128, 1024, device, nested=True), random(128))
    yield Linear4bit(random(30, 640, dtype=torch.float16), mxfp4_weight(200, 640, device))
    yield Linear4bit(random(150, 512), code_book_weight(256, 512, device))
    yield Linear4bit(
        random(16, 2048), mxfp4_weight(128, 2048, device, swizzled=True), None, "rceil"
    )
    yield Linear4bit(random(50, 1024), mxfp4_weight(128, 1024, device), random(128), "even")
    yield Linear4bit(random(256, 1024), mxfp4_weight(256, 1024, device), None, "even")
