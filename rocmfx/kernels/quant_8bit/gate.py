"""What the gate on AMD machine code needs to know of 8-bit quantisation."""

import random
from collections.abc import Hashable, Iterator
from dataclasses import replace

import torch

from rocmfx.kernels.gate_rules import META, GateRules, any_size, meta_tensor
from rocmfx.problems.quant_8bit import WHOLE, Quant8bit, our_rule


def _alone(rows: int, k: int, block: int = WHOLE) -> Quant8bit:
    x = meta_tensor(rows, k)
    return Quant8bit(x, x.dtype, torch.float8_e4m3fn, our_rule(448.0, META), block)


def _sweep() -> Iterator[tuple[Hashable, Quant8bit]]:
    """A row with all that can be fused takes the most registers, and has the tiles of the rest."""
    bf16 = torch.bfloat16
    for k in (32 << n for n in range(10)):
        x = meta_tensor(512, k)
        summed = replace(_alone(512, k), residual=x, total_dtype=bf16, keep_total=bf16)
        yield (), replace(summed, eps=1e-5, centred=True, factor=x[0], shift=x[0])


def _random_problem(rng: random.Random) -> Quant8bit:
    problem = _alone(any_size(rng, 512), any_size(rng, 2**14, 128), rng.choice([WHOLE, 128]))
    return replace(problem, eps=rng.choice([None, 1e-5]))


GATE = GateRules(sweep=_sweep, random_problem=_random_problem)
