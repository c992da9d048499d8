"""Launching one kernel again and again on new tensors, in less host time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rocmfx import _torch, _triton


class RepeatedLaunch:
    """`launch(kernel, grid, *tensors, *rest, **options)`, where only the tensors ever change.

    Triton works out anew on each call how every argument specialises the kernel. Here only the
    tensors' dtypes and alignments can differ, provided that their shapes and strides do not.
    """

    def __init__(self, kernel: Any, grid: tuple[int, ...], *rest: Any, **options: Any) -> None:
        self.kernel, self.grid, self.rest, self.options = kernel, grid, rest, options
        self._runners: dict[tuple[Any, ...], Any] = {}

    def __call__(self, *tensors: Any) -> None:
        """Each is a tensor or None, and the first is a tensor."""
        first: Tensor = tensors[0]
        is_direct = first.is_cuda and first.get_device() == torch.cuda.current_device()
        if not is_direct or 0 in self.grid or _triton.is_cross_compiling():
            _triton.launch(self.kernel, self.grid, *tensors, *self.rest, **self.options)
            return
        addresses = [None if x is None else x.data_ptr() for x in tensors]
        key = first.get_device(), *[at and (x.dtype, at % 16) for x, at in zip(tensors, addresses)]
        if runner := self._runners.get(key):
            runner(_torch.raw_stream(first.get_device()), *addresses, *self.rest)
        else:
            arguments = *tensors, *self.rest
            _triton.launch(self.kernel, self.grid, *arguments, **self.options)
            compiled = self.kernel.warmup(*arguments, grid=self.grid, **self.options)
            self._runners[key] = _runner(compiled, (*self.grid, 1, 1)[:3])


def _runner(compiled: Any, grid: tuple[int, ...]) -> Callable[..., None]:
    """The bare launcher. Like Inductor's, it leaves out Triton's launch hooks."""
    run, fixed = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)
    return lambda stream, *arguments: run(*grid, stream, *fixed, *arguments)
