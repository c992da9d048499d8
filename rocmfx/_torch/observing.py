"""Watching what a launcher asks of torch, and the fast calls that repeat it."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten

_EMPTY = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
_ZEROED = (aten.zeros, aten.new_zeros)


class Observer(TorchDispatchMode):
    """Lets every op run, and sorts those that are not views into allocations and the rest."""

    def __init__(self) -> None:
        super().__init__()
        self.allocations: list[tuple[Tensor, bool]] = []
        """Each tensor, and whether it began as zeros."""
        self.computes = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket in _EMPTY + _ZEROED:
            self.allocations.append((result, op.overloadpacket in _ZEROED))
        elif not op.is_view or _storage(result) != _storage(args[0]):  # `reshape` may copy
            self.computes = True
        return result


def _storage(given: Any) -> int | None:
    return given.untyped_storage()._cdata if isinstance(given, Tensor) else None


def share_storage(first: Tensor, second: Tensor) -> bool:
    return _storage(first) == _storage(second)


def empty_on_gpu(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """On the current device, in a third of `torch.empty_strided`'s time."""
    return torch._C._dynamo.guards._empty_strided_cuda(shape, strides, dtype)


def current_gpu() -> int:
    return torch._C._cuda_getDevice()


def raw_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)
