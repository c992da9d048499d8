"""Following a tensor through views and repeats, to learn which element lands where."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from rocmfx import _torch
from rocmfx.passes import nodes, reading
from rocmfx.passes.nodes import aten, is_call, operand, value

SLICES = (aten.slice.Tensor, aten.narrow.default)
RESHAPES = (*reading.RESHAPES, aten.squeeze.default, aten.squeeze.dims, aten.view_as.default)
EXPANDS = (aten.expand.default, aten.expand_as.default, aten.broadcast_to.default)
WIDE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class _Digit(NamedTuple):
    """One place of an index, written in mixed radix."""

    size: int
    step: int
    """Among the source's elements, counted in their own order. 0 repeats an element."""


class Run(NamedTuple):
    """An axis that holds `count` elements of the source, each `repeats` times in a row."""

    count: int  # type: ignore[assignment]
    step: int
    repeats: int


@dataclass(frozen=True)
class Spread:
    """A tensor of `shape` that is made of the elements of `source`."""

    source: Node
    axes: tuple[tuple[_Digit, ...], ...]
    shape: tuple[int, ...]
    """An axis may be cut short of what its digits count to."""

    @staticmethod
    def of(source: Node) -> "Spread":
        shape = _shape(source)
        digits = (_Digit(size, math.prod(shape[i + 1 :])) for i, size in enumerate(shape))
        return Spread(source, tuple(_merged([digit]) for digit in digits), shape)

    def broadcast(self, shape: tuple[int, ...]) -> "Spread":
        added = len(shape) - len(self.shape)
        olds = zip((*[()] * added, *self.axes), (*[1] * added, *self.shape), shape)
        axes = (digits if old == new else (_Digit(new, 0),) for digits, old, new in olds)
        return Spread(self.source, tuple(axes), shape)

    def through(self, node: Node) -> "Spread | None":
        """After one of the ops that `moves` names. None if the elements are then too jumbled."""
        shape = _shape(node)
        if (order := permutation(node)) is not None:
            return Spread(self.source, tuple(self.axes[axis] for axis in order), shape)
        if is_call(node, *EXPANDS):
            return self.broadcast(shape)
        if is_call(node, *RESHAPES):
            return self._reshaped(shape)
        if is_call(node, aten.repeat_interleave.self_int):
            given = nodes.arguments(node)
            axes, again = [*self.axes], _Digit(nodes.constant(given["repeats"], "repeats"), 0)
            axes[given["dim"]] = _merged([*axes[given["dim"]], again])
            return Spread(self.source, tuple(axes), shape)
        return replace(self, shape=shape)

    def _reshaped(self, shape: tuple[int, ...]) -> "Spread | None":
        if [x for x in shape if x != 1] == [x for x in self.shape if x != 1]:
            long = iter(digits for digits, size in zip(self.axes, self.shape) if size != 1)
            return Spread(self.source, tuple(() if x == 1 else next(long) for x in shape), shape)
        if any(math.prod(x.size for x in each) != n for each, n in zip(self.axes, self.shape)):
            return None
        left, axes = [*_merged([digit for digits in self.axes for digit in digits])], []
        for size in reversed(shape):
            digits: list[_Digit] = []
            while size > 1:
                last = left.pop()
                if last.size > size and last.size % size == 0:
                    left.append(_Digit(last.size // size, last.step * size))
                    last = _Digit(size, last.step)
                if size % last.size:
                    return None
                digits.insert(0, last)
                size //= last.size
            axes.append(tuple(digits))
        return Spread(self.source, tuple(reversed(axes)), shape)

    def runs(self) -> list[Run] | None:
        """Each axis as a run. None unless they all are, and between them span the source once."""
        runs = []
        for digits in map(list, map(_merged, self.axes)):
            repeats = digits.pop().size if digits and not digits[-1].step else 1
            if len(digits) > 1:
                return None
            runs.append(Run(*(digits[0] if digits else (1, 0)), repeats))
        spanned = 1
        for run in sorted((x for x in runs if x.count > 1), key=lambda run: run.step):
            if run.step != spanned:
                return None
            spanned *= run.count
        return runs if spanned == math.prod(_shape(self.source)) else None


def arranged(source: Tensor, runs: list[Run], shape: tuple[int, ...]) -> Tensor:
    """The source with an axis for each run, and without the repeats."""
    order = sorted(range(len(runs)), key=lambda axis: -runs[axis].step)
    tensor = source.reshape([runs[axis].count for axis in order])
    if order != sorted(order):
        tensor = tensor.permute([order.index(axis) for axis in range(len(runs))])
    for axis, (run, size) in enumerate(zip(runs, shape)):
        if (kept := -(-size // run.repeats)) < run.count:
            tensor = tensor.narrow(axis, 0, kept)
    return tensor


def moves(node: Node) -> bool:
    """Whether the node only moves, repeats or drops elements, or makes them wide floats."""
    if nodes.is_cast(node):
        return value(node).dtype in WIDE
    if is_call(node, *SLICES):
        given = nodes.arguments(node)
        return given["start"] in (0, None) and given.get("step", 1) == 1
    if is_call(node, aten.repeat_interleave.self_int):
        return nodes.arguments(node)["dim"] is not None
    same = *nodes.COPIES, *reading.ALIASES, *EXPANDS, *RESHAPES
    return is_call(node, *same) or permutation(node) is not None


def origin(node: Node) -> tuple[Node, list[Node]]:
    """The node before all that only `moves`, and those steps in order."""
    steps: list[Node] = []
    while moves(node):
        steps.insert(0, node)
        node = operand(node)
    return node, steps


def followed(spread: Spread | None, steps: list[Node]) -> Spread | None:
    for step in steps:
        spread = spread and spread.through(step)
    return spread


def permutation(node: Node) -> list[int] | None:
    if is_call(node, aten.numpy_T.default):
        return list(reversed(range(value(node).dim())))
    return reading.permutation(node)


def _shape(node: Node) -> tuple[int, ...]:
    return tuple(map(_torch.guarded, value(node).shape))


def _merged(digits: "list[_Digit] | tuple[_Digit, ...]") -> tuple[_Digit, ...]:
    merged: list[_Digit] = []
    for digit in (x for x in digits if x.size != 1):
        if merged and merged[-1].step == digit.step * digit.size:
            digit = _Digit(merged.pop().size * digit.size, digit.step)
        merged.append(digit)
    return tuple(merged)
