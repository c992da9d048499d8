"""Repeating a launcher's allocations and launches on new tensors, without running its Python.

Picking a tile, binding arguments and finding the compiled kernel take the host longer than most
of our kernels take the GPU. All that depends only on the tensors' geometry and the other
arguments. So a kind of call that keeps coming is recorded, and from then on repeated.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from rocmfx import _triton
from rocmfx._torch import observing

Repeat = Callable[[list[Tensor], list[int], int], Any]
"""Takes a call's tensors, their addresses, and the stream."""

_MOST_KEPT = 512  # with dynamic shapes, there is no end to the kinds of call
_CALLS_BEFORE_RECORDING = 4  # recording costs as much as a few calls


class _Unrepeatable(Exception):
    """The launcher did more than allocate and launch, or it is unclear what it launched on."""


def with_launch_cache(launcher: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `launcher`, which may depend on its tensors' geometry and 16-byte alignment alone."""
    seen = collections.Counter[tuple[Any, ...]]()
    repeats: dict[tuple[Any, ...], Repeat | None] = {}

    @functools.wraps(launcher)
    def call(*args: Any) -> Any:
        if (device := _gpu_of(args)) is None:
            return launcher(*args)
        tensors: list[Tensor] = []
        kind = _kind(args, tensors)
        addresses = list(map(Tensor.data_ptr, tensors))
        key = device, kind, *[address & 15 for address in addresses]
        if repeat := repeats.get(key):
            return repeat(tensors, addresses, observing.raw_stream(device))
        if len(seen) >= _MOST_KEPT and key not in seen:
            seen.clear()
            repeats.clear()
        seen[key] += 1
        if seen[key] != _CALLS_BEFORE_RECORDING:
            return launcher(*args)
        result, repeats[key] = _record(launcher, args, tensors)
        return result

    return call


def _gpu_of(args: Sequence[Any]) -> int | None:
    """The first tensor's device, if that is the current GPU."""
    first = args[0] if isinstance(args[0], Tensor) else args[0][0]
    return (
        device
        if first.is_cuda and (device := first.get_device()) == observing.current_gpu()
        else None
    )


def _kind(args: Sequence[Any], tensors: list[Tensor]) -> tuple[Any, ...]:
    """The arguments with each tensor's geometry in its place. The tensors go in `tensors`."""
    kind = []
    for each in args:
        if isinstance(each, Tensor):
            tensors.append(each)
            each = each.shape, each.stride(), each.dtype
        elif isinstance(each, _SEQUENCES):
            each = tuple(each) if not each or type(each[0]) in _NUMBERS else _kind(each, tensors)
        kind.append(each)
    return tuple(kind)


_SEQUENCES, _NUMBERS = (list, tuple), (int, float)


def _record(
    launcher: Callable[..., Any], args: Sequence[Any], tensors: list[Tensor]
) -> tuple[Any, Repeat | None]:
    """Call the launcher. Gives its result, and a function that repeats it, or None."""
    with observing.Observer() as observer, _triton.recording() as launches:
        result = launcher(*args)
    try:
        if observer.computes or not launches:
            raise _Unrepeatable
        return result, _Script(tensors, observer.allocations).write(launches, result)
    except _Unrepeatable:
        return result, None


class _Script:
    """Writes out a recorded call as straight-line Python, which holds none of its tensors."""

    def __init__(self, tensors: list[Tensor], allocations: list[tuple[Tensor, bool]]) -> None:
        self.tensors, self.allocations = tensors, allocations
        self.names: dict[str, Any] = {"empty": observing.empty_on_gpu, "rebased": _rebased}

    def write(self, launches: Sequence[_triton.Launch], result: Any) -> Repeat:
        results = [result] if isinstance(result, Tensor) else result
        made = [tensor for tensor, _ in self.allocations]
        places = [_only(made, x, observing.share_storage) for x in results]
        if None in places or len(set(places)) < len(places):
            raise _Unrepeatable
        lines = []
        for index, (tensor, is_zeroed) in enumerate(self.allocations):
            shown = results[places.index(index)] if index in places else tensor  # may be a view
            if shown.storage_offset() or shown.nbytes != tensor.nbytes:
                raise _Unrepeatable
            layout = self._constant((tuple(shown.shape), shown.stride(), shown.dtype))
            lines.append(f"made{index} = empty(*{layout}){'.zero_()' if is_zeroed else ''}")
        for launch in launches:
            run, grid, fixed = map(self._constant, (launch.run, launch.grid, launch.fixed))
            arguments = ", ".join(map(self._argument, launch.arguments))
            lines.append(f"{run}(*{grid}, stream, *{fixed}, {arguments})")
        returned = ", ".join(f"made{place}" for place in places)
        lines.append(f"return {returned if isinstance(result, Tensor) else f'[{returned}]'}")
        source = "\n    ".join(["def repeat(tensors, addresses, stream):", *lines])
        exec(compile(source, __file__, "exec"), self.names)
        return self.names["repeat"]

    def _constant(self, value: Any) -> str:
        name = f"constant{len(self.names)}"
        self.names[name] = value
        return name

    def _argument(self, given: Any) -> str:
        if isinstance(given, Tensor):
            return self._address(given)
        if isinstance(getattr(given, "base", None), Tensor):  # a tensor descriptor
            if (index := _only(self.tensors, given.base, _same)) is None:
                raise _Unrepeatable
            return f"rebased({self._constant(_rebased(given, None))}, tensors[{index}])"
        if isinstance(given, tuple):
            return f"({''.join(self._argument(each) + ', ' for each in given)})"
        return self._constant(given)

    def _address(self, tensor: Tensor) -> str:
        # Arguments that share a storage now may not in the next call, so identity comes first.
        if (index := _only(self.tensors, tensor, _same)) is not None:
            return f"addresses[{index}]"
        if (index := _only(self.tensors, tensor, observing.share_storage)) is not None:
            return f"addresses[{index}] + {tensor.data_ptr() - self.tensors[index].data_ptr()}"
        made = [each for each, _ in self.allocations]
        if (index := _only(made, tensor, observing.share_storage)) is not None:
            return f"made{index}.data_ptr() + {tensor.data_ptr() - made[index].data_ptr()}"
        raise _Unrepeatable


def _same(first: Tensor, second: Tensor) -> bool:
    return first is second


def _only(
    tensors: Sequence[Tensor], wanted: Tensor, matches: Callable[[Tensor, Tensor], bool]
) -> int | None:
    """The position of the one tensor that matches; None if none or several do."""
    found = [index for index, tensor in enumerate(tensors) if matches(tensor, wanted)]
    return found[0] if len(found) == 1 else None


def _rebased(descriptor: Any, base: Tensor | None) -> Any:
    duplicate = object.__new__(type(descriptor))  # in a third of `copy.copy`'s time
    vars(duplicate).update(vars(descriptor), base=base)
    return duplicate
