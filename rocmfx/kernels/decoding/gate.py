"""What the gate on AMD machine code needs to know of a decoding step's attention."""

import random
from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import product

import torch

from rocmfx.kernels.attention.examples import hiding, with_sinks
from rocmfx.kernels.decoding.examples import normed, random_problem, rotated
from rocmfx.kernels.decoding.tiles import largest_group
from rocmfx.kernels.gate_rules import META, GateRules, any_size, meta_tensor, without_splits
from rocmfx.problems.attention import MaskOp, Term
from rocmfx.problems.decoding import Decoding


def _sweep() -> Iterator[tuple[Hashable, Decoding]]:
    mask = hiding(meta_tensor(2, 1, 1, 4096, dtype=torch.bool))
    bias = Term(MaskOp.ADD, meta_tensor(2, 1, 1, 4001), 1.0)
    for size, position in product((64, 128, 256), (0, None)):
        masked = random_problem(META, 2, (8, 2), 4096, size, position, terms=(mask,))
        yield (size, position, "masked"), normed(rotated(masked))
        for group in sorted({16, largest_group(size)}):
            odd = random_problem(META, 2, (group, 1), 4001, size, position, terms=(bias,))
            odd = replace(odd, attention=with_sinks(replace(odd.attention, softcap=30.0)))
            odd = normed(rotated(odd, size // 2, True, True), centred=True)
            yield (size, position, "odd"), odd
            if position is not None:
                yield (size, "plain"), random_problem(META, 2, (group, 1), 4096, size, position)


def _random_problem(rng: random.Random) -> Decoding:
    n_keys, position = any_size(rng, 4096), rng.choice([0, None])
    terms = (Term(MaskOp.ADD, meta_tensor(1, 1, 1, n_keys), 1.0),) * rng.randrange(2)
    heads, size = (any_size(rng, 32), 1), any_size(rng, 256, 8)
    return random_problem(META, any_size(rng, 64), heads, n_keys, size, position, terms=terms)


GATE = GateRules(sweep=_sweep, tile_class=without_splits, random_problem=_random_problem)
