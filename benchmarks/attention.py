"""Attention in bf16 beside Inductor, FlexAttention and cuDNN. Our times include mask summaries.

python -m benchmarks.attention [TEXT ...]
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from rocmfx import bench, timing
from rocmfx.bench import Comparison
from rocmfx.kernels.attention.examples import additive, visible

from . import runner

GPU = torch.device("cuda")
LENGTH, PADDED = 2048, [2048, 1348, 848, 2048]
FORCED = {"forced": {"select": "force", "providers": ["gluon", "triton"]}}

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
GEMMA_9B = {"hidden_size": 3584, "intermediate_size": 14336, "num_attention_heads": 16}
GEMMA_9B |= {"head_dim": 256, "sliding_window": 4096, "attn_implementation": "eager"}


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=GPU)


def _operands(batch: int = 4, heads: int = 32, length: int = LENGTH) -> list[Tensor]:
    return [_normal(batch, heads, length, 128) for _ in "qkv"]


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, mask)


def _cudnn(*args: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return sdpa(*args)


def _library() -> dict[str, Callable[..., Tensor]]:
    return {} if torch.version.hip else {"cudnn": _cudnn}


def _flex(rule: Callable[..., Tensor], **options: Any) -> Callable[..., Tensor]:
    """Given the mask as a function. Building its block mask is not timed."""
    blocks = create_block_mask(rule, len(PADDED), None, LENGTH, LENGTH, device=GPU)
    attend = torch.compile(flex_attention, dynamic=False)
    return lambda q, k, v, mask: attend(q, k, v, block_mask=blocks, **options)


def masked(lengths: list[int], window: int, label: str) -> Comparison:
    ends = torch.tensor(lengths, device=GPU)
    flex = _flex(lambda b, h, i, j: (j <= i) & (j < ends[b]))
    if window < LENGTH:
        flex = _flex(lambda b, h, i, j: (j <= i) & (i - j < window))
    args = *_operands(), visible(GPU, LENGTH, lengths, window)
    return bench.compare(label, sdpa, args, peers={"flex": flex} | _library(), kernel_only=True)


def all_true(label: str) -> Comparison:
    args = *_operands(), torch.ones(4, 1, LENGTH, LENGTH, dtype=torch.bool, device=GPU)
    return bench.compare(label, sdpa, args, kernel_only=True)


def capped(label: str) -> Comparison:
    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        scores = torch.tanh(q @ k.mT * 128**-0.5 / 50) * 50 + mask
        return scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v

    flex = _flex(lambda b, h, i, j: j <= i, score_mod=lambda x, *_: torch.tanh(x / 50) * 50)
    args = *_operands(), additive(visible(GPU, LENGTH, [LENGTH])).tensor
    return bench.compare(label, attend, args, peers={"flex": flex}, kernel_only=True)


def dense(label: str) -> Comparison:
    args, flops = _operands(1, 24, 4608), 4 * 24 * 4608**2 * 128
    found = bench.compare(label, sdpa, args, peers=_library(), variants=FORCED, kernel_only=True)
    rates = (f"{name} {flops / x.time_us / 1e6:.0f}" for name, x in found.results.items())
    print(f"{label}, in TFLOP/s: {', '.join(rates)}")
    return found


def _least(calls: list[Callable[[], Tensor]]) -> float:
    return min(timing.time_calls(calls).device for _ in range(3))


def decode(batch: int, label: str) -> Comparison:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return sdpa(q, *(x[:, :, None].expand(-1, -1, 4, -1, -1).flatten(1, 2) for x in (k, v)))

    args = _normal(batch, 32, 1, 128), _normal(batch, 8, 8192, 128), _normal(batch, 8, 8192, 128)
    peers = {"enable_gqa": functools.partial(F.scaled_dot_product_attention, enable_gqa=True)}
    found = bench.compare(label, attend, args, peers=peers, kernel_only=True)
    # Negating K moves as many bytes as reading K and V. A long run of it hides the start-up.
    keys = [args[1].clone() for _ in range(timing.cold_copies(args[1].nbytes, GPU))]
    large = _normal(2**29)
    floors = {
        "in one kernel": _least([each.neg for each in keys]),
        "at full bandwidth": _least([large.neg]) * args[1].nbytes / large.nbytes,
    }
    for name, floor in floors.items():
        ratio = found.results["rocmfx"].time_us / floor
        print(f"{label}: moving K and V {name} takes {floor:.1f} us, and rocmfx {ratio:.2f}x that")
    return found


def paged(label: str) -> Comparison:
    def attend(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
        k, v = (cache[table].flatten(1, 2).transpose(1, 2) for cache in (k, v))
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    caches = _normal(8192, 16, 8, 128), _normal(8192, 16, 8, 128)
    args = _normal(16, 32, 1, 128), *caches, torch.randperm(8192, device=GPU).view(16, -1)
    return bench.compare(label, attend, args, kernel_only=True)


def layers(
    name: str, lengths: list[int], config: dict[str, Any], mode: str | None, label: str
) -> Comparison:
    import transformers

    sizes = {"vocab_size": 1024, "num_hidden_layers": 4, "num_key_value_heads": 8}
    settings = transformers.AutoConfig.for_model(name, use_cache=False, **sizes, **config)
    with GPU:
        model = transformers.AutoModel.from_config(settings, dtype=torch.bfloat16).eval()
        tokens = torch.randint(1024, (len(lengths), max(lengths)))
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return bench.compare(label, model, (tokens, mask), mode=mode)


def _model_rows(mode: str | None) -> dict[str, runner.Row]:
    rows = {"Llama-8B": ("llama", PADDED, LLAMA_8B), "Gemma-2-9B": ("gemma2", [8192], GEMMA_9B)}
    return {
        f"{name} layers, {mode or 'default'}": functools.partial(layers, *row, mode)
        for name, row in rows.items()
    }


GROUPS = {
    "Many queries": {
        "causal with padding": functools.partial(masked, PADDED, LENGTH),
        "window of 512": functools.partial(masked, [LENGTH] * 4, 512),
        "soft-capped": capped,
        "all-true mask": all_true,
        "dense": dense,
    },
    "One query": {
        **{f"decoding, batch {batch:02}": functools.partial(decode, batch) for batch in (1, 16)},
        "paged": paged,
    },
    "Models": _model_rows(None) | _model_rows("reduce-overhead"),
}

if __name__ == "__main__":
    runner.main(__doc__, GROUPS)
