"""What the gate on AMD machine code needs to know of MXFP4 quantisation."""

import random
from collections.abc import Hashable, Iterator

import torch

from rocmfx.kernels.gate_rules import GateRules, any_size, meta_tensor
from rocmfx.problems.mxfp4_quant import Mxfp4Quant


def _sweep() -> Iterator[tuple[Hashable, Mxfp4Quant]]:
    bf16 = torch.bfloat16
    for k in (32 << n for n in range(10)):
        x = meta_tensor(512, k)
        norm = {"residual": x, "total_dtype": bf16, "eps": 1e-5, "factor": x[0], "keep_total": bf16}
        yield (), Mxfp4Quant(x, k, bf16, **norm)  # type: ignore[arg-type]
        yield (), Mxfp4Quant(x, k, bf16)


def _random_problem(rng: random.Random) -> Mxfp4Quant:
    x = meta_tensor(any_size(rng, 512), any_size(rng, 2**14, 128))
    return Mxfp4Quant(x, x.shape[1], x.dtype, eps=rng.choice([None, 1e-5]))


GATE = GateRules(sweep=_sweep, random_problem=_random_problem)
