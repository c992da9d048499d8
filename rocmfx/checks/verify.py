"""Checking one kernel against its operation's reference."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from rocmfx.accuracy import Expected
from rocmfx.kernels.aiter_base import Variant
from rocmfx.kernels.base import Kernel, Operation, Tensors
from rocmfx.kernels.registry import OPERATIONS, operation_of
from rocmfx.problems import Problem, summary
from rocmfx.targets import Target


class WrongResult(Exception):
    pass


def all_kernels() -> Iterator[tuple[Operation[Any], Kernel[Any]]]:
    return ((operation, kernel) for operation in OPERATIONS for kernel in operation.kernels)


def legal_examples(
    operation: Operation[Any], kernel: Kernel[Any], target: Target, device: torch.device
) -> Iterator[Problem]:
    return (x for x in operation.examples(device) if kernel.why_illegal(x, target) is None)


@torch.no_grad()
def verify(name: str, target: Target, device: torch.device, quick: bool) -> list[float]:
    """The named kernel's error on each example. Raises `WrongResult` if one is too large.

    With `quick`, the one case is its smallest example with its default tile.
    """
    operation, kernel = next(pair for pair in all_kernels() if pair[1].name == name)
    torch.manual_seed(0)
    problems = list(legal_examples(operation, kernel, target, device))
    problems.sort(key=lambda x: sum(tensor.numel() for tensor in x.tensors()))
    errors = []
    for problem in problems[: 1 if quick else None]:
        packs, tiles = kernel.pack(problem, target), kernel.tiles(problem, target)
        # The reference comes last, and no result is freed before. Else an output that a kernel
        # fails to write could be given memory that still holds the right answer.
        solved = {
            tile: kernel.apply(problem.disposable(), packs, target, tile)
            for tile in tiles[: 1 if quick else None]
        }
        expected = operation.expected(problem)
        for tile, results in solved.items():
            errors += _errors(results, expected, f"{summary(problem)} {tile or ''}")
    return errors


@torch.no_grad()
def verify_variant(
    kernel: Kernel[Any], variant: Variant[Any], target: Target, device: torch.device
) -> None:
    """Raises `WrongResult` unless each case is right, and on a GPU also in a replayed graph."""
    torch.manual_seed(0)
    for problem, tile in variant.cases(device):
        solve = functools.partial(kernel.apply, problem, kernel.pack(problem, target), target, tile)
        results, case = solve(), f"{summary(problem)} {tile or ''}".strip()
        expected = operation_of(problem).expected(problem)
        _errors(results, expected, case)
        if device.type == "cuda":
            for results in _replays(solve):
                _errors(results, expected, f"{case} in a replayed CUDA graph")


def _replays(solve: Callable[[], Tensors]) -> Iterator[Tensors]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = solve()
    for _ in range(2):  # the second meets whatever state the first has left
        for result in results:
            result.zero_()
        graph.replay()
        yield results


def _errors(results: Tensors, expected: Sequence[Expected], case: str) -> list[float]:
    for result, wanted in zip(results, expected, strict=True):
        if miss := wanted.miss(result):
            raise WrongResult(f"{miss}, on {case}".strip())
    return [wanted.error(result) for result, wanted in zip(results, expected)]
