"""Random problems of routers."""

import random
from collections.abc import Hashable, Iterator

import torch

from rocmfx.kernels.gate_rules import META, any_size
from rocmfx.kernels.router.triton_kernel import MOST_CHOICES, MOST_EXPERTS
from rocmfx.problems.router import Router, Softmax


def random_router(
    device: torch.device,
    tokens: int,
    choice: tuple[int, int],
    softmax: Softmax = "first",
    dtype: torch.dtype = torch.bfloat16,
) -> Router:
    """`choice` is k and E."""
    scores = torch.randn(tokens, choice[1], dtype=dtype, device=device)
    scores = scores.softmax(1) if softmax == "done" else scores
    epsilon = None if softmax == "last" else 0.0
    return Router(scores, choice[0], softmax, torch.float32, dtype, epsilon)


def routers(device: torch.device) -> Iterator[Router]:
    yield random_router(device, 9, (8, 128))
    yield random_router(device, 40, (4, 32), "last", torch.float16)


def largest() -> Iterator[tuple[Hashable, Router]]:
    """The one that takes the most registers."""
    yield (), random_router(META, 64, (MOST_CHOICES, MOST_EXPERTS), dtype=torch.float32)


def of_any_size(rng: random.Random) -> Router:
    experts = any_size(rng, MOST_EXPERTS)
    return random_router(META, any_size(rng, 8192), (any_size(rng, min(experts, 8)), experts))
