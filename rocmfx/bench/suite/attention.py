"""Attention in bf16 beside Inductor, FlexAttention and cuDNN. Our times include mask summaries."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from rocmfx import bench
from rocmfx.bench import Comparison
from rocmfx.bench.suite import gpu, runner
from rocmfx.bench.suite.record import LEAST_GAIN, Goal, gain_over, time_over
from rocmfx.checks import timing
from rocmfx.kernels.attention.examples import additive, visible

BATCH, HEADS, LENGTH, SIZE = 4, 32, 2048, 128
PADDED = (2048, 1348, 848, 2048)
FORCED = {"forced": {"select": "force", "providers": ["gluon", "triton"]}}
_MOVING = "moving K and V"


def operands(batch: int, heads: int, length: int) -> list[Tensor]:
    return [gpu.normal(batch, heads, length, SIZE) for _ in "qkv"]


def padded(lengths: Sequence[int], window: int | None = None) -> tuple[Tensor, ...]:
    """Q, K, V and a causal mask."""
    mask = visible(gpu.DEVICE, max(lengths), list(lengths), window)
    return *operands(len(lengths), HEADS, max(lengths)), mask


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, mask)


def _cudnn(*args: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return sdpa(*args)


def _library() -> dict[str, Callable[..., Tensor]]:
    return {} if torch.version.hip else {"cudnn": _cudnn}


def _flex(q: Tensor, rule: Callable[..., Tensor], **options: Any) -> Callable[..., Tensor]:
    """Given the mask as a function. Building its block mask is not timed."""
    blocks = create_block_mask(rule, len(q), None, q.shape[2], q.shape[2], device=q.device)
    attend = torch.compile(flex_attention, dynamic=False)
    return lambda q, k, v, mask: attend(q, k, v, block_mask=blocks, **options)


def masked(lengths: Sequence[int], window: int | None, label: str) -> Comparison:
    args, ends = padded(lengths, window), torch.tensor(lengths, device=gpu.DEVICE)
    if window:
        flex = _flex(args[0], lambda b, h, i, j: (j <= i) & (i - j < window))
    else:
        flex = _flex(args[0], lambda b, h, i, j: (j <= i) & (j < ends[b]))
    return bench.compare(label, sdpa, args, peers={"flex": flex} | _library(), kernel_only=True)


def all_true(length: int, label: str) -> Comparison:
    mask = torch.ones(BATCH, 1, length, length, dtype=torch.bool, device=gpu.DEVICE)
    return bench.compare(label, sdpa, (*operands(BATCH, HEADS, length), mask), kernel_only=True)


def capped(length: int, label: str) -> Comparison:
    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        scores = torch.tanh(q @ k.mT * SIZE**-0.5 / 50) * 50 + mask
        return scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v

    args = *operands(BATCH, HEADS, length), additive(visible(gpu.DEVICE, length, [length])).tensor
    flex = _flex(args[0], lambda b, h, i, j: j <= i, score_mod=lambda x, *_: (x / 50).tanh() * 50)
    return bench.compare(label, attend, args, peers={"flex": flex}, kernel_only=True)


def dense(heads: int, length: int, label: str) -> Comparison:
    args = operands(1, heads, length)
    return bench.compare(label, sdpa, args, peers=_library(), variants=FORCED, kernel_only=True)


def decode(batch: int, keys: int, label: str) -> Comparison:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return sdpa(q, *(x[:, :, None].expand(-1, -1, 4, -1, -1).flatten(1, 2) for x in (k, v)))

    q, (k, v) = gpu.normal(batch, 32, 1, SIZE), operands(batch, 8, keys)[1:]
    peers = {"enable_gqa": partial(F.scaled_dot_product_attention, enable_gqa=True)}
    found = bench.compare(label, attend, (q, k, v), peers=peers, kernel_only=True)
    # Negating K moves as many bytes as reading K and V, in one kernel.
    copies = [k.clone() for _ in range(timing.cold_copies(k.nbytes, gpu.DEVICE))]
    found.beside_us[_MOVING] = gpu.least_us([each.neg for each in copies])
    return found


def paged(pages: int, label: str) -> Comparison:
    def attend(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
        k, v = (cache[table].flatten(1, 2).transpose(1, 2) for cache in (k, v))
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    caches = gpu.normal(pages, 16, 8, SIZE), gpu.normal(pages, 16, 8, SIZE)
    table = torch.randperm(pages, device=gpu.DEVICE).view(16, -1)
    args = gpu.normal(16, 32, 1, SIZE), *caches, table
    return bench.compare(label, attend, args, kernel_only=True)


def latent(batch: int, keys: int, label: str, heads: int = 128) -> Comparison:
    """From the queries and the caches to the result, with DeepSeek-V3's sizes."""

    def attend(q: Tensor, latents: Tensor, rotary: Tensor, weight: Tensor) -> Tensor:
        expanded = F.linear(latents, weight).view(batch, keys, heads, -1).transpose(1, 2)
        k, v = expanded.chunk(2, -1)
        return sdpa(q, torch.cat([k, rotary.expand(-1, heads, -1, -1)], -1), v)

    caches = gpu.normal(batch, 1, keys, 512), gpu.normal(batch, 1, keys, 64)
    weight = gpu.normal(heads * 2 * SIZE, 512) * 512**-0.5
    args = gpu.normal(batch, heads, 1, SIZE + 64), *caches, weight
    return bench.compare(label, attend, args, kernel_only=True)


_long = partial(runner.costly, gib=5, seconds=50)
MASKED = {
    "causal with padding": _long(masked, PADDED, None),
    "window of 512": _long(masked, [LENGTH] * BATCH, 512),
}
DECODING = {
    f"decoding, batch {batch:02}": _long(decode, batch, 8192, gib=3 + batch * 0.75)
    for batch in (1, 16)
}
LATENT = "DeepSeek-V3's attention, a step at batch 8 on 4096 cached tokens"

GROUPS: runner.Groups = {
    "Many queries": {
        **MASKED,
        "soft-capped": _long(capped, LENGTH, gib=14),
        "all-true mask": _long(all_true, LENGTH),
        "dense": _long(dense, 24, 4608),
    },
    "One query": DECODING
    | {"paged": _long(paged, 8192, gib=16), LATENT: _long(latent, 8, 4096, gib=24)},
}
GOALS = [
    *(Goal(f"Attention, {x}: gain", goal, [x]) for x, goal in zip(MASKED, (2.3, 3))),
    *(Goal(f"Attention, {x}: gain over Flex", 1, [x], gain_over("flex")) for x in MASKED),
    Goal("Attention, soft-capped: gain", 4, ["soft-capped"]),
    Goal(
        "Attention, dense, forced: gain over cuDNN", 0.8, ["dense"], gain_over("cudnn", of="forced")
    ),
    Goal(
        "Attention, dense: gain over the faster of Inductor and forced",
        LEAST_GAIN,
        ["dense"],
        gain_over("inductor", "forced"),
    ),
    *(
        Goal(f"Attention, {x}: time over {_MOVING}", 1.5, [x], time_over(_MOVING), at_most=True)
        for x in DECODING
    ),
    Goal(f"{LATENT}: gain", 10, [LATENT]),
]

if __name__ == "__main__":
    runner.main(__doc__, GROUPS, GOALS)
