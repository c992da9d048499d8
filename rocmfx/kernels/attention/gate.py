"""What the gate on AMD machine code needs to know of attention."""

import functools
import random
from collections.abc import Hashable, Iterator
from itertools import product

import torch

from rocmfx.kernels.attention.examples import hiding, paged, random_problem, with_sinks
from rocmfx.kernels.base import Tile
from rocmfx.kernels.gate_rules import META, GateRules, any_size, meta_tensor
from rocmfx.problems.attention import Attention, MaskOp, Term
from rocmfx.targets import Target


def _sweep() -> Iterator[tuple[Hashable, Attention]]:
    for size, queries in product((64, 128, 256), (4096, 8, 1)):
        make = functools.partial(random_problem, META, 2, (32, 8), size=size)
        bias, odd = (Term(MaskOp.ADD, meta_tensor(2, 1, queries, n), 1.0) for n in (4000, 4001))
        yield (size, "plain"), make((queries, 4096), causal=queries > 8)
        yield (size, "edited"), make((queries, 4000), softcap=30.0, terms=(bias,))
        yield (size, "odd"), make((queries, 4001), terms=(odd,))
        if queries > 8:
            terms = Term(MaskOp.ADD, bias.tensor.float(), 1.0), hiding(bias.tensor.bool())
            padding = hiding(bias.tensor[:, :, :1].bool())
            yield (size, "crowded"), make((queries, 4000), causal=True, terms=terms)
            yield (size, "padded"), make((queries, 4000), causal=True, terms=(padding,))
            yield (size, "ragged"), make((4001, 4001), causal=True)
        yield (size, "paged"), paged(make((queries, 4096)), 16)
        yield (size, "sinks"), with_sinks(make((queries, 4000), terms=(bias,)))
        yield (size, "odd, with sinks"), with_sinks(make((queries, 4001), terms=(odd,)))
        yield (size, "paged, with sinks"), with_sinks(paged(make((queries, 4096)), 16))


def _why_narrow(function: str, problem: Attention, tile: Tile, target: Target) -> str | None:
    return "it reads only a few numbers for each tile of a mask" if function == "_route" else None


def _random_problem(rng: random.Random) -> Attention:
    lengths, group = (any_size(rng, 4096), any_size(rng, 4096)), any_size(rng, 8)
    dtypes = rng.choices([torch.bfloat16, torch.float32], k=rng.randrange(3))
    terms = tuple(Term(MaskOp.ADD, meta_tensor(1, 1, *lengths, dtype=x), 1.0) for x in dtypes)
    return random_problem(META, 1, (group, 1), lengths, any_size(rng, 256, 8), terms=terms)


GATE = GateRules(sweep=_sweep, why_narrow=_why_narrow, random_problem=_random_problem)
