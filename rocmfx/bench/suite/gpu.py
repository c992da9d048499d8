"""What rows of every kind need: inputs, the time of a copy, and the library's autotuning."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rocmfx.bench import replays
from rocmfx.bench.suite import workers
from rocmfx.checks import timing

DEVICE = torch.device("cuda")


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def least_us(calls: list[Callable[[], Any]]) -> float:
    return min(replays.time_replayed(calls).device for _ in range(3))


def moving_us(nbytes: int) -> float:
    """The time of a copy that reads and writes this many bytes in all.

    A CUDA graph may give a large one to the copy engine, which is slower than a kernel.
    """
    sources = [normal(nbytes // 4) for _ in range(timing.cold_copies(nbytes // 2, DEVICE))]
    return min(least_us([partial(op, x) for x in sources]) for op in (torch.clone, torch.neg))


def autotune(model: Callable[..., Any], images: Tensor, *rest: Tensor) -> None:
    """Have cuDNN or MIOpen time its convolutions, and keep the fastest for the rest of the row.

    It may take one sample of each, so other work on the GPU could leave Inductor a slow one.
    """
    torch.backends.cudnn.benchmark = True
    model(images[1:], *rest)  # loads their code, which need not keep other processes waiting
    with workers.alone():
        model(images, *rest)
