"""What the gate on AMD machine code needs to know of attention's gradients."""

import functools
import random
from collections.abc import Hashable, Iterator

import torch

from rocmfx.kernels.attention import gate
from rocmfx.kernels.attention.backward.examples import gradients_of
from rocmfx.kernels.attention.examples import hiding, random_problem
from rocmfx.kernels.base import Tile
from rocmfx.kernels.gate_rules import META, GateRules, meta_tensor
from rocmfx.problems.attention import AttentionGradients, MaskOp, Term
from rocmfx.targets import Target


def _sweep() -> Iterator[tuple[Hashable, AttentionGradients]]:
    bias, odd = (Term(MaskOp.ADD, meta_tensor(2, 1, n, n), 1.0) for n in (4000, 4001))
    terms = Term(MaskOp.ADD, bias.tensor.float(), 1.0), hiding(bias.tensor[:, :, :1].bool())
    mask = hiding(meta_tensor(1, 1, 4096, 4096, dtype=torch.bool))
    for size in (64, 128, 256):
        make = functools.partial(random_problem, META, 2, (32, 8), size=size)
        yield (size, "ragged"), gradients_of(make((4001, 4001), causal=True))
        yield (size, "edited"), gradients_of(make((4000, 4000), softcap=30.0, terms=(bias,)))
        yield (size, "masked"), gradients_of(make((4096, 4096), terms=(mask,)))
        yield (size, "odd"), gradients_of(make((4001, 4001), terms=(odd,)))
        crowded = make((4000, 4000), causal=True, terms=terms)
        yield (size, "crowded"), gradients_of(crowded, terms[0].tensor)


def _why_narrow(
    function: str, problem: AttentionGradients, tile: Tile, target: Target
) -> str | None:
    if function in ("_route", "_transpose"):
        return "it reads only a few numbers for each tile of a mask"
    return None


def _random_problem(rng: random.Random) -> AttentionGradients:
    assert gate.GATE.random_problem
    return gradients_of(gate.GATE.random_problem(rng))


GATE = GateRules(sweep=_sweep, why_narrow=_why_narrow, random_problem=_random_problem)
