"""Random Linear problems."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from rocmfx.kernels.parts.examples import random_joined
from rocmfx.problems.linear import Linear


def random_linear(
    device: torch.device,
    rows: int,
    widths: Sequence[int],
    depth: int,
    bias: bool = False,
    dtype: torch.dtype = torch.bfloat16,
    **epilogue: Any,
) -> Linear:
    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

    weights = tuple(normal(width, depth) * depth**-0.5 for width in widths)
    biases = tuple(normal(width) if bias else None for width in widths)
    return Linear(normal(rows, depth), weights, biases, **epilogue)


def with_parts(problem: Linear, **parts: Any) -> Linear:
    return replace(problem, joined=random_joined(problem.x, problem.widths, **parts))


def examples(device: torch.device) -> Iterator[Linear]:
    yield random_linear(device, 1, [2048, 512, 512], 2048)
    yield random_linear(device, 7, [256], 4096, bias=True, dtype=torch.float16, activation="gelu")
    yield random_linear(device, 16, [8192, 8192], 1024, activation="silu", gated=True)
    yield random_linear(device, 48, [4096], 1056, bias=True)
    yield random_linear(device, 300, [1024], 1024)
    projections = random_linear(device, 1, [1024, 256, 256], 2048)
    yield with_parts(projections, branch="offset", norm="offset", ranks=(16, 0, 8))
    yield with_parts(random_linear(device, 8, [1024], 1024, bias=True), norm="layer", residuals=2)
