"""Check and time many tiles of a kernel, to fill a table of tile sizes."""

import concurrent.futures
import functools
import multiprocessing
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from rocmfx import _triton, accuracy, strided, targets
from rocmfx.checks import timing
from rocmfx.kernels.base import Kernel, Tile
from rocmfx.kernels.registry import operation_of
from rocmfx.problems import Problem


@dataclass
class Case:
    label: str
    make: Callable[[torch.device], Problem]
    """A random problem. Called for the meta device too."""
    kernel: Kernel
    tiles: Sequence[Tile]
    peers: dict[str, Callable[[Problem], object]] = field(default_factory=dict)
    """Other ways to do the work, timed on the same inputs."""


_cases: Sequence[Case] = ()  # forked workers inherit it, so cases need not be picklable


def compile_all(cases: Sequence[Case], target: targets.Target) -> None:
    """Fill Triton's disk cache, on all cores. Call it before anything touches the GPU."""
    global _cases
    _cases = cases
    jobs = [(target, i, j) for i, case in enumerate(cases) for j in range(len(case.tiles))]
    context = multiprocessing.get_context("fork")
    with concurrent.futures.ProcessPoolExecutor(len(os.sched_getaffinity(0)), context) as pool:
        for failure in filter(None, pool.map(_compile, jobs)):
            print(failure)


def _compile(job: tuple[targets.Target, int, int]) -> str | None:
    target, case, tile = job[0], _cases[job[1]], _cases[job[1]].tiles[job[2]]
    try:
        with _triton.cross_compiling(target):
            problem = case.make(torch.device("meta"))
            case.kernel.apply(problem, case.kernel.pack(problem, target), target, tile)
    except Exception as error:
        return f"{case.label} {tile} does not compile: {str(error)[-300:]}"
    return None


@torch.no_grad()
def sweep(cases: Sequence[Case], target: str = "sm_90", show: int = 8) -> None:
    """Print each case's peers, its fastest tiles, and every tile that fails or is wrong."""
    compile_all(cases, targets.named(target))
    for case in cases:
        _sweep(case, targets.named(target), show)
        torch.cuda.empty_cache()


def _sweep(case: Case, target: targets.Target, show: int) -> None:
    device, kernel = torch.device("cuda"), case.kernel
    problem = case.make(device)
    truths = operation_of(problem).reference(problem.map(accuracy.widened))
    copies = timing.cold_copies(sum(tensor.nbytes for tensor in problem.tensors()), device)
    problems = [problem, *(problem.map(strided.copy_of) for _ in range(copies - 1))]
    packs = [kernel.pack(each, target) for each in problems]
    print(f"{case.label} [{kernel.name}]")
    for name, peer in case.peers.items():
        took = timing.time_calls([functools.partial(peer, each) for each in problems])
        print(f"  {took.device:9.1f} us  {name}")
    rows = []
    for tile in case.tiles:
        calls = [functools.partial(kernel.apply, *x, target, tile) for x in zip(problems, packs)]
        try:
            error = max(map(accuracy.error, calls[0](), truths))
            rows.append((timing.time_calls(calls), error, tile))
        except Exception as failure:
            print(f"  failed: {tile}: {type(failure).__name__}: {str(failure)[-200:]}")
    rows.sort(key=lambda row: row[0].device)
    for rank, (took, error, tile) in enumerate(rows):
        if rank < show or not error < 0.02:
            print(
                f"  {took.device:9.1f} us  host {took.host:3.0f}  error {error:.1e}  {tile}",
                flush=True,
            )
