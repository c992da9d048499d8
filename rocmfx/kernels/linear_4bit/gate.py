"""What the gate on AMD machine code needs to know of Linear on 4-bit weights."""

import random
from collections.abc import Hashable, Iterator

from rocmfx.kernels.gate_rules import META, GateRules, any_size, meta_tensor, without_splits
from rocmfx.kernels.linear_4bit.examples import code_book_weight, mxfp4_weight, single, with_parts
from rocmfx.problems.linear_4bit import Linear4bit, Weight4bit


def _sweep() -> Iterator[tuple[Hashable, Linear4bit]]:
    weights = code_book_weight(4096, 8192, META, nested=True), mxfp4_weight(4096, 8192, META)
    for rows in (1, 16, 32, 64, 512):
        x, bias = meta_tensor(rows, 8192), meta_tensor(4096)
        yield from enumerate(single(x, weight, bias) for weight in weights)
        yield 1, single(x, weights[1], bias, "even")
    # A norm of many rows joins only a small layer, and one of a single row any.
    large, small = [(1, 16384, 8192), (16, 16384, 8192)], [(8, 2048, 2048), (16, 2048, 1024)]
    for rows, n, k in (*large, (16, 512, 8192), *small):
        x, bias = meta_tensor(rows, k), meta_tensor(n)
        nested = code_book_weight(n, k, META, nested=True)
        pairs: list[tuple[Weight4bit, ...]] = [(nested,) * 2, (mxfp4_weight(n, k, META),) * 2]
        for kind, pair in enumerate(pairs):
            gate = Linear4bit(x, pair, (bias,) * 2, activation="silu", gated=True)
            yield (kind, "gate"), with_parts(gate, ranks=(16, 16), residuals=1)
            yield (kind, "norm", rows), with_parts(gate, branch="offset", norm="layer")


def _random_problem(rng: random.Random) -> Linear4bit:
    x = meta_tensor(any_size(rng, 512), any_size(rng, 2**14, 128))
    weight = mxfp4_weight(any_size(rng, 2**14, 16), x.shape[1], META)
    return single(x, weight, mode=rng.choice([None, "even"]))


GATE = GateRules(sweep=_sweep, tile_class=without_splits, random_problem=_random_problem)
