"""Work on which our kernels should lose, so that rocmfx must decline it, and sizes that change.

Dense attention and an all-true mask are with attention, and host-bound models with the models.
"""

import copy
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rocmfx import bench
from rocmfx.bench import Comparison
from rocmfx.bench.suite import attention, gpu, grouped_conv, linear, runner
from rocmfx.bench.suite.grouped_conv import Layer

SHORT = (24, 17, 9)


class Block(nn.Module):
    """A depthwise convolution, projections, and attention written by hand."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.mix = heads, nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, images: Tensor) -> Tensor:
        x = F.silu(self.mix(images)).flatten(2).mT
        q, k, v = (
            project(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for project in (self.q, self.k, self.v)
        )
        weights = (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1)
        return x + self.out((weights @ v).transpose(1, 2).flatten(2))


def block(shape: Sequence[int], dtype: torch.dtype, mode: str | None, label: str) -> Comparison:
    with gpu.DEVICE:
        model = Block(shape[1], heads=shape[1] // 64).to(dtype).eval()
    images = gpu.normal(*shape, dtype=dtype)
    truth = copy.deepcopy(model).double()(images.double())
    gpu.autotune(model, images)
    return bench.compare(label, model, (images,), mode=mode, truth=truth)


def dynamic_attention(first: Sequence[int], timed: Sequence[int], label: str) -> Comparison:
    args, first_args = attention.padded(timed), attention.padded(first)
    return bench.compare(label, attention.sdpa, args, first_args=first_args, kernel_only=True)


def dynamic_layers(first: Sequence[int], timed: Sequence[int], label: str) -> Comparison:
    from rocmfx.bench.suite import llama

    with gpu.DEVICE:
        model, width = llama.Layers(2, llama.LLAMA_1B).bfloat16(), llama.LLAMA_1B["hidden_size"]
        args, first_args = (llama.padded_batch(width, tuple(x)) for x in (timed, first))
    return bench.compare(label, model, args, first_args=first_args)


def _change(first: Sequence[int], timed: Sequence[int]) -> str:
    return f"first {len(first)} x {max(first)}, then {len(timed)} x {max(timed)}"


GROUPS: runner.Groups = {
    "Tiny tensors": {
        f"tiny block, {mode or 'default'} mode": partial(block, (2, 64, 4, 4), torch.bfloat16, mode)
        for mode in (None, "reduce-overhead")
    },
    "Square GEMMs": {
        f"GEMM M=N=K={n}": partial(linear.projections, n, [n], n) for n in (4096, 8192)
    },
    "Wide groups": grouped_conv.rows([Layer(64, 512, 28, 2, 3), Layer(64, 1024, 14, 8, 3)], "nhwc"),
    "fp32": {"fp32 block, 8 x 1024 tokens": partial(block, (8, 512, 32, 32), torch.float32, None)},
    "dynamic=True": {
        f"2 Llama-1B layers, {_change(SHORT, attention.PADDED)}": runner.Costly(
            partial(dynamic_layers, SHORT, attention.PADDED), gib=6, seconds=110
        ),
        **{
            f"masked attention, {_change(*sizes)}": runner.Costly(
                partial(dynamic_attention, *sizes), gib=5, seconds=50
            )
            for sizes in ((SHORT, attention.PADDED), (attention.PADDED, SHORT))
        },
    },
}

if __name__ == "__main__":
    runner.main(__doc__, GROUPS)
