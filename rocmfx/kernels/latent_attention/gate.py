"""What the gate on AMD machine code needs to know of latent attention."""

import functools
import random
from collections.abc import Hashable, Iterator
from itertools import product

import torch

from rocmfx.kernels.attention.examples import hiding
from rocmfx.kernels.base import Tile
from rocmfx.kernels.gate_rules import META, GateRules, any_size, meta_tensor
from rocmfx.kernels.latent_attention.examples import Sizes, random_problem
from rocmfx.problems.attention import MaskOp, Term
from rocmfx.problems.latent_attention import MOST_QUERIES, LatentAttention
from rocmfx.targets import Target


def _sweep() -> Iterator[tuple[Hashable, LatentAttention]]:
    widths = (128, 32), (256, 32), (384, 48), (512, 64), (512, 128), (1024, 64)
    for sizes, (heads, queries) in product((Sizes(*x) for x in widths), ((128, 2), (16, 1))):
        make = functools.partial(random_problem, META, 2, heads, sizes=sizes)
        bias = Term(MaskOp.ADD, meta_tensor(2, heads, queries, 4001, dtype=torch.float32), 1.0)
        mask = hiding(meta_tensor(2, 1, queries, 4096, dtype=torch.bool))
        yield (sizes, "plain"), make((queries, 4001))
        yield (sizes, "masked"), make((queries, 4096), terms=(mask,))
        yield (sizes, "odd"), make((queries, 4001), terms=(bias,))


def _why_narrow(function: str, problem: LatentAttention, tile: Tile, target: Target) -> str | None:
    return "it reads only a few numbers for each tile of a mask" if function == "_route" else None


def _random_problem(rng: random.Random) -> LatentAttention:
    lengths = any_size(rng, MOST_QUERIES), any_size(rng, 4096)
    sizes = Sizes(any_size(rng, 2048, 16), rng.choice([0, any_size(rng, 256, 16)]))
    return random_problem(META, 1, any_size(rng, 128), lengths, sizes)


GATE = GateRules(sweep=_sweep, why_narrow=_why_narrow, random_problem=_random_problem)
