"""W4A4's quantised input as bf16, which holds it exactly, for kernels with a 16-bit product."""

import torch
from torch import Tensor

from rocmfx import _triton
from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels.linear_4bit import decode
from rocmfx.kernels.ops import launcher

_BLOCKS_A_PROGRAM = 128


@triton.jit
def expand_mxfp4_kernel(
    words: tl.tensor, scales: tl.tensor, out: tl.tensor, count: int, BLOCKS: tl.constexpr
) -> None:
    block = (tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS))[:, None]
    codes = tl.load(words + block * 4 + tl.arange(0, 4)[None, :], block < count)
    factors = decode.repeated(tl.load(scales + block, block < count).to(tl.int32), 4)
    values = decode.mxfp4(codes, factors, tl.bfloat16, False)
    tl.store(out + block * 32 + tl.arange(0, 32)[None, :], values, block < count)


def _expanded_like(codes: Tensor, scales: Tensor) -> Tensor:
    return codes.new_empty((codes.shape[0], codes.shape[1] * 2), dtype=torch.bfloat16)


@launcher("triton_expand_mxfp4", _expanded_like)
def expand(codes: Tensor, scales: Tensor) -> Tensor:
    out, count = _expanded_like(codes, scales), scales.numel()
    if count:
        _triton.launch(
            expand_mxfp4_kernel,
            (-(-count // _BLOCKS_A_PROGRAM),),
            codes.view(torch.int32),
            scales=scales,
            out=out,
            count=count,
            BLOCKS=_BLOCKS_A_PROGRAM,
        )
    return out
