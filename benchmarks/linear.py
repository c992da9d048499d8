"""Linear with few rows, under CUDA graphs and with no weight left in the cache."""

import functools
import timeit

import torch
from torch import Tensor, nn

from rocmfx import packs, shuffle_weight
from rocmfx.bench import Comparison, compare

from . import llama, runner

SHAPES = [(2048, 2048), (4096, 4096), (6144, 4096), (14336, 4096), (4096, 14336)]


def _project(layers: nn.ModuleList, x: Tensor) -> list[Tensor]:
    return [layer(x) for layer in layers]


def projections(rows: int, widths: list[int], depth: int, label: str) -> Comparison:
    with torch.device("cuda"):
        layers = nn.ModuleList(nn.Linear(depth, width, bias=False) for width in widths).bfloat16()
        x = torch.randn(rows, depth).bfloat16()
    return compare(label, _project, (layers, x), kernel_only=True)


def decoding(batch: int, label: str) -> Comparison:
    with torch.device("cuda"):
        model, token = llama.DecodingStep(batch), torch.randint(1000, (batch, 1))
    return compare(label, model, (token,), mode="reduce-overhead")


def watching(label: str, count: int = 224) -> None:
    """What each call of a compiled graph spends on finding its packs and checking their weights."""
    weights = [nn.Parameter(torch.randn(64, 64, device="cuda").bfloat16()) for _ in range(count)]
    recipe = packs.Recipe("shuffle", lambda weight: (shuffle_weight(weight),))
    look_up = packs.Lookup([(recipe, [index]) for index in range(count)], weights)
    calls = sorted(timeit.repeat(lambda: look_up(weights), number=100, repeat=21))
    print(f"{label}: {calls[10] * 1e4 / count:.2f} us of host time a weight a call", flush=True)


GROUPS = {
    "One layer": {
        f"layer M={m} N={n} K={k}": functools.partial(projections, m, [n], k)
        for m in (1, 16)
        for n, k in SHAPES
    },
    "Q, K and V": {
        f"QKV M={m}": functools.partial(projections, m, [4096, 1024, 1024], 4096) for m in (1, 16)
    },
    "Decoding": {f"Llama-1B step, batch {b}": functools.partial(decoding, b) for b in (1, 8)},
    "Watching": {"watching 224 weights": watching},
}

if __name__ == "__main__":
    runner.main(__doc__, GROUPS)
