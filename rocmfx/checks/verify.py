"""Checking one kernel against its operation's reference, on that operation's examples."""

from collections.abc import Iterator
from typing import Any

import torch

from rocmfx.kernels.base import Kernel, Operation
from rocmfx.kernels.registry import OPERATIONS
from rocmfx.problems import Problem, summary
from rocmfx.targets import Target


class WrongResult(Exception):
    pass


def all_kernels() -> Iterator[tuple[Operation[Any], Kernel[Any]]]:
    return ((operation, kernel) for operation in OPERATIONS for kernel in operation.kernels)


def legal_examples(
    operation: Operation[Any], kernel: Kernel[Any], target: Target, device: torch.device
) -> Iterator[Problem]:
    return (x for x in operation.examples(device) if kernel.refusal(x, target) is None)


@torch.no_grad()
def verify(name: str, target: Target, device: torch.device, quick: bool) -> list[float]:
    """The named kernel's error in each case. Raises `WrongResult` if one is too large.

    With `quick`, the one case is its smallest example with its default tile.
    """
    operation, kernel = next(pair for pair in all_kernels() if pair[1].name == name)
    torch.manual_seed(0)
    problems = list(legal_examples(operation, kernel, target, device))
    problems.sort(key=lambda x: sum(tensor.numel() for tensor in x.tensors()))
    errors = []
    for problem in problems[: 1 if quick else None]:
        expected = operation.expected(problem)
        packs = kernel.pack(problem, target)
        for tile in kernel.tiles(problem, target)[: 1 if quick else None]:
            got = kernel.apply(problem, packs, target, tile)
            for result, wanted in zip(got, expected, strict=True):
                if miss := wanted.miss(result):
                    raise WrongResult(f"{miss}, on {summary(problem)} {tile or ''}".strip())
                errors.append(wanted.error(result))
    return errors
