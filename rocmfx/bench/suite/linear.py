"""Linear with few rows, under CUDA graphs and with no weight left in the cache."""

import timeit
from functools import partial

from torch import Tensor, nn

from rocmfx import bench, shuffle_weight
from rocmfx.bench import Comparison
from rocmfx.bench.suite import gpu, runner, workers
from rocmfx.bench.suite.record import Goal
from rocmfx.runtime import packs

SHAPES = [(2048, 2048), (4096, 4096), (6144, 4096), (14336, 4096), (4096, 14336)]
_WATCHING = "us of host time a weight a call"


def _project(layers: nn.ModuleList, x: Tensor) -> list[Tensor]:
    return [layer(x) for layer in layers]


def projections(rows: int, widths: list[int], depth: int, label: str) -> Comparison:
    with gpu.DEVICE:
        layers = nn.ModuleList(nn.Linear(depth, width, bias=False) for width in widths).bfloat16()
    return bench.compare(label, _project, (layers, gpu.normal(rows, depth)), kernel_only=True)


def watching(count: int, label: str) -> dict[str, float]:
    """What each call of a compiled graph spends on finding its packs and checking their weights."""
    weights = [nn.Parameter(gpu.normal(64, 64)) for _ in range(count)]
    recipe = packs.Recipe("shuffle", lambda weight: (shuffle_weight(weight),))
    look_up = packs.Lookup([(recipe, [index]) for index in range(count)], weights)
    with workers.alone():
        calls = sorted(timeit.repeat(lambda: look_up(weights), number=100, repeat=21))
    return {_WATCHING: calls[10] * 1e4 / count}


LAYERS = {
    f"layer M={m} N={n} K={k}": partial(projections, m, [n], k) for m in (1, 16) for n, k in SHAPES
}
QKV = {f"QKV M={m}": partial(projections, m, [4096, 1024, 1024], 4096) for m in (1, 16)}
WATCHING = {"watching 224 weights": partial(watching, 224)}

GROUPS: runner.Groups = {
    "One layer": LAYERS,
    "Q, K and V": QKV,
    "Watching": WATCHING,
}
GOALS = [
    Goal("Few-row Linear layers: mean gain", 1.1, [*LAYERS], mean=True),
    Goal("Few-row Linear layers: least gain", 1, [*LAYERS]),
    *(Goal(f"{label}: gain", 1.8, [label]) for label in QKV),
    Goal(f"Watching: {_WATCHING}", 1, [*WATCHING], lambda x: x[_WATCHING], at_most=True),
]

if __name__ == "__main__":
    runner.main(__doc__, GROUPS, GOALS)
