"""How much of a GPU's memory rocmfx may use while it compiles."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.fx import Node

from rocmfx import _torch

_MOST_SCRATCH = 2**31


def free_bytes(device: torch.device) -> float:
    """What torch could still allocate there."""
    if device.type != "cuda":
        return math.inf
    free, total = torch.cuda.mem_get_info(device)
    allowed = torch.cuda.get_per_process_memory_fraction(device) * total
    reachable = min(free + torch.cuda.memory_reserved(device), allowed)
    return max(reachable - torch.cuda.memory_allocated(device), 0)


def scratch_bytes(device: torch.device) -> float:
    """What measuring may take for work that it can cut down. Other threads need room too."""
    return min(free_bytes(device) / 2, _MOST_SCRATCH)


def sizes_of(nodes: Iterable[Node]) -> list[int]:
    """The bytes of each tensor that these nodes give, at the sizes now assumed."""
    values = _torch.tree_leaves([node.meta.get("val") for node in nodes])
    return [_torch.nbytes(x) for x in values if isinstance(x, Tensor)]


def ran_out(error: BaseException | None) -> bool:
    """Whether this error is one of too little memory, even if a compiler has wrapped it."""
    while error and not isinstance(error, torch.OutOfMemoryError):
        error = error.__cause__ or error.__context__
    return error is not None
