"""Random problems that between them reach each form of the quantisers."""

from collections.abc import Iterator

import torch

from rocmfx.problems.mxfp4_quant import Mxfp4Quant


def examples(device: torch.device) -> Iterator[Mxfp4Quant]:
    bf16, fp16, fp32 = torch.bfloat16, torch.float16, torch.float32

    def random(*shape: int, dtype: torch.dtype = bf16) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

    yield Mxfp4Quant(random(33, 4096), 4096, bf16)
    yield Mxfp4Quant(random(132, 96, dtype=fp16), 96, fp16, "floor", shuffle=True)
    yield Mxfp4Quant(random(9, 1024, dtype=fp32), 1024, fp32, "rceil", like_torchao=True)
    yield Mxfp4Quant(random(2, 4, 9, 128).transpose(1, 2), 512, bf16)
    for k in (4096, 16384):
        yield Mxfp4Quant(
            random(5, k),
            k,
            bf16,
            residual=random(5, k),
            total_dtype=bf16,
            eps=1e-5,
            inner_dtype=bf16,
            factor=random(k),
            keep_total=bf16,
        )
    yield Mxfp4Quant(random(7, 1024), 1024, fp32, eps=1e-6, factor=random(1024), keep_value=bf16)
    gate, up = random(17, 2 * 1536).chunk(2, -1)
    yield Mxfp4Quant(gate, 1536, bf16, activation="silu", inner_dtype=bf16, factor=up)
