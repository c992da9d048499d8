"""RoPE, in any spelling.

The nodes are run on symbols, one for each column of a head. Slices, joins and reshapes move the
symbols, and arithmetic builds sums of their products. It is a rotation if each column comes out as
itself times a cosine, plus or minus its partner times a sine. A complex number is an axis of two.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from rocmfx import _torch
from rocmfx.passes import nodes, reading
from rocmfx.passes.base import LeftAlone
from rocmfx.passes.nodes import aten, is_call, operand, value

_SUMS = {aten.add.Tensor: 1, aten.sub.Tensor: -1}
_COMPLEX_VIEWS = aten.view_as_complex.default, aten.view_as_real.default
_SHAPE_CHANGES = (*reading.RESHAPES, *nodes.COPIES, aten.alias.default, *_COMPLEX_VIEWS)
_SPLITS = aten.chunk.default, aten.split.Tensor, aten.split_with_sizes.default
_WIDEST = 1024  # columns of a tensor that is looked into
_DEEPEST = 24


class Source(NamedTuple):
    """A tensor whose last axes are taken as one run of columns."""

    node: Node
    n_lead: int
    """The axes before those."""


class Columns(NamedTuple):
    """An evenly spaced run of a source's columns."""

    source: Source
    start: int
    step: int
    length: int

    def of(self, tensor: Tensor) -> Tensor:
        """Their view, given the source's tensor."""
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor)
        if tensor.dim() > self.source.n_lead + 1:
            tensor = tensor.flatten(self.source.n_lead)
        stop = self.start + self.step * (self.length - 1) + 1
        is_whole = reading.same(tensor.shape[-1:], [self.length])
        return tensor if is_whole else tensor[..., self.start : stop : self.step]


class Angles(NamedTuple):
    """The tables of a rotation. The other fields are those of `problems.decoding.Rotation`."""

    cos: Columns
    sin: Columns
    width: int
    interleaved: bool
    by_pair: bool


@dataclass(frozen=True)
class FoundRotation:
    node: Node
    """Its result, for which reports give a decision."""
    x: Columns
    angles: Angles
    products: frozenset[Node]


class _Entry(NamedTuple):
    source: Source
    column: int


class _Term(NamedTuple):
    sign: int
    factors: tuple[_Entry, ...]


@dataclass(frozen=True)
class _Sum:
    terms: tuple[_Term, ...]

    def __add__(self, other: "_Sum") -> "_Sum":
        return _Sum(self.terms + other.terms)

    def __neg__(self) -> "_Sum":
        return _Sum(tuple(_Term(-x.sign, x.factors) for x in self.terms))

    def __sub__(self, other: "_Sum") -> "_Sum":
        return self + -other

    def __mul__(self, other: "_Sum") -> "_Sum":
        pairs = itertools.product(self.terms, other.terms)
        return _Sum(tuple(_Term(a.sign * b.sign, a.factors + b.factors) for a, b in pairs))


def read(node: Node) -> FoundRotation | LeftAlone | None:
    """The rotation whose result `node` is. None if it is nothing like one."""
    reader, n_lead = _Reader(), value(node).dim() - 1
    if (sums := reader.computed(node, n_lead, _DEEPEST)) is None:
        return None
    columns: list[_Sum] = list(sums)
    for source in dict.fromkeys(x.source for term in columns[0].terms for x in term.factors):
        if (found := _as_rotation(columns, source)) and _fills(source, node):
            if value(source.node).dtype != value(node).dtype:
                return LeftAlone(node, "the rotation's input is in another dtype than its result")
            return FoundRotation(node, *found, frozenset(reader.products))
    return LeftAlone(node, "its sums of products do not rotate halves or neighbours of a head")


def _fills(source: Source, result: Node) -> bool:
    return reading.same(value(source.node).shape[: source.n_lead], value(result).shape[:-1])


def _as_rotation(columns: Sequence[_Sum], source: Source) -> tuple[Columns, Angles] | None:
    width = sum(len(x.terms) == 2 for x in columns)
    first = [x.column for term in columns[0].terms for x in term.factors if x.source == source]
    if not first or not width or width % 2:
        return None
    x = Columns(source, min(first), 1, len(columns))
    own = [_Entry(source, x.start + index) for index in range(len(columns))]
    if list(columns[width:]) != [_Sum((_Term(1, (entry,)),)) for entry in own[width:]]:
        return None
    for interleaved in (False, True):
        indices, half = range(width), width // 2
        partners = [i ^ 1 if interleaved else (i + half) % width for i in indices]
        cos = [_factor(columns[i], own[i], 1) for i in indices]
        sin = [_factor(columns[i], own[j], -1 if i < j else 1) for i, j in enumerate(partners)]
        pairs = [i // 2 if interleaved else i % half for i in indices]
        for by_pair, places in ((False, indices), (True, pairs)):
            tables = _run(cos, places), _run(sin, places)
            if tables[0] and tables[1] and source not in (tables[0].source, tables[1].source):
                return x, Angles(tables[0], tables[1], width, interleaved, by_pair)
    return None


def _factor(column: _Sum, entry: _Entry, sign: int) -> _Entry | None:
    """What `entry` is multiplied by, in the term of this sign that has it."""
    for term in column.terms:
        if term.sign == sign and len(term.factors) == 2 and entry in term.factors:
            return term.factors[1 - term.factors.index(entry)]
    return None


def _run(entries: Sequence[_Entry | None], places: Sequence[int]) -> Columns | None:
    """The run that has each entry at its place."""
    if (first := entries[0]) is None:
        return None
    second = entries[places.index(1)] if 1 in places else None
    run = Columns(*first, second.column - first.column if second else 1, max(places) + 1)
    wanted = [_Entry(run.source, run.start + run.step * place) for place in places]
    return run if run.step > 0 and wanted == list(entries) else None


def _tail(node: Node, n_lead: int) -> tuple[int, ...]:
    """The sizes of its last axes, to which the graph is then specialised."""
    tensor = value(node)
    return (*map(_torch.guarded, tensor.shape[n_lead:]), *([2] * tensor.is_complex()))


class _Reader:
    """Its methods give an array of `_Sum`s, for a node's axes after the first `n_lead`."""

    def __init__(self) -> None:
        self.products: set[Node] = set()
        self.moved = functools.cache(self._moved)

    def computed(self, node: Node, n_lead: int, depth: int) -> Any:
        """None unless some of its columns are sums of products."""
        if not depth or not _has_columns(node, n_lead):
            return None
        if is_call(node, *_SUMS) and nodes.arguments(node)["alpha"] == 1:
            left, right = (self._product(x, node, n_lead) for x in node.args[:2])
            if left is None or right is None:
                return None
            return left + right if _SUMS[node.target] > 0 else left - right  # type: ignore[index]
        if value(node).is_complex() and is_call(node, aten.mul.Tensor):
            return self._product(node, node, n_lead)
        sources = _moved_from(node, n_lead, narrows=True)
        parts = [self.computed(x, n_lead, depth - 1) for x in sources]
        if all(part is None for part in parts):
            return None
        parts = [self.moved(x, n_lead) if part is None else part for x, part in zip(sources, parts)]
        return _move(node, n_lead, parts)

    def _product(self, node: object, result: Node, n_lead: int) -> Any:
        if not is_call(node, aten.mul.Tensor) or not all(isinstance(x, Node) for x in node.args):
            return None
        whole, factors = value(result), []
        for x in (operand(node), operand(node, 1)):
            if not isinstance(value(x), Tensor) or value(x).is_complex() != whole.is_complex():
                return None
            own_lead = n_lead - (whole.dim() - value(x).dim())
            if not _has_columns(x, own_lead):
                return None
            if not reading.same(value(x).shape[own_lead:], whole.shape[n_lead:]):
                return None
            factors.append(self.moved(x, own_lead))
        self.products.add(node)
        if not whole.is_complex():
            return factors[0] * factors[1]
        (a, b), (c, d) = ((x[..., 0], x[..., 1]) for x in factors)
        return np.stack([a * c - b * d, a * d + b * c], -1)

    def _moved(self, node: Node, n_lead: int) -> Any:
        """In terms of the furthest tensors back that its columns are taken from."""
        if sources := _moved_from(node, n_lead, narrows=False):
            return _move(node, n_lead, [self.moved(x, n_lead) for x in sources])
        tail, source = _tail(node, n_lead), Source(node, n_lead)
        columns = np.empty(math.prod(tail), object)
        columns[:] = [_Sum((_Term(1, (_Entry(source, i),)),)) for i in range(len(columns))]
        return columns.reshape(tail)


def _has_columns(node: Node, n_lead: int) -> bool:
    tensor = value(node)
    if not isinstance(tensor, Tensor) or not 0 <= n_lead < tensor.dim():
        return False
    is_float = tensor.is_floating_point() and tensor.element_size() > 1
    is_narrow = 0 < math.prod(nodes.shape(node)[n_lead:]) <= _WIDEST
    return is_narrow and (is_float or (tensor.is_complex() and not tensor.is_conj()))


def _moved_from(node: Node, n_lead: int, narrows: bool) -> list[Node]:
    """The tensors whose columns the node only rearranges, negates or casts. Else none."""
    sources = list(_rearranged(node, narrows))
    lead = value(node).shape[:n_lead]
    is_alike = (
        _has_columns(x, n_lead) and reading.same(value(x).shape[:n_lead], lead) for x in sources
    )
    return sources if all(is_alike) and _axis(node, n_lead) >= 0 else []


def _rearranged(node: Node, narrows: bool) -> Iterator[Node]:
    if is_call(node, *reading.JOINS, aten.stack.default):
        tensors = nodes.arguments(node)["tensors"]
        if all(value(x).is_complex() == value(node).is_complex() for x in tensors):
            yield from (x for x in tensors if not _torch.surely(value(x).numel() == 0))
    elif reading.is_piece(node):
        if is_call(operand(node), *_SPLITS, aten.unbind.int):
            yield operand(operand(node))
    elif nodes.is_cast(node):
        old, new = value(operand(node)).dtype, value(node).dtype
        keeps = torch.promote_types(old, new) == new if old.itemsize > 1 else False
        if (narrows or keeps) and old.is_complex == new.is_complex:
            yield operand(node)
    elif is_call(node, aten.repeat_interleave.self_int):
        if nodes.arguments(node)["dim"] is not None:
            yield operand(node)
    elif is_call(node, *_SHAPE_CHANGES, aten.neg.default, aten.select.int, aten.slice.Tensor):
        yield operand(node)


def _axis(node: Node, n_lead: int) -> int:
    """Along which of the last axes it works. Negative for a leading one, and 0 if it has none."""
    call = operand(node) if reading.is_piece(node) else node
    if not _torch.is_aten(call) or is_call(call, *_SHAPE_CHANGES):
        return 0
    if not isinstance(axis := nodes.arguments(call).get("dim"), int):
        return 0
    ranked = call if is_call(call, *reading.JOINS, aten.stack.default) else operand(call)
    if is_call(call, aten.slice.Tensor) and reading.same(value(call).shape, value(ranked).shape):
        return 0
    return axis % max(value(ranked).dim(), 1) - n_lead


def _move(node: Node, n_lead: int, parts: list[Any]) -> Any:
    """Do to the arrays of its `_moved_from` what the node does to those tensors."""
    axis, tail, part = _axis(node, n_lead), _tail(node, n_lead), parts[0]
    if is_call(node, *reading.JOINS):
        return np.concatenate(parts, axis)
    if is_call(node, aten.stack.default):
        return np.stack(parts, axis)
    if is_call(node, aten.neg.default):
        return -part
    if is_call(node, aten.repeat_interleave.self_int):
        return part.repeat(tail[axis] // part.shape[axis], axis)
    if is_call(node, aten.select.int):
        return part.take(nodes.constant(node.args[2], "an index"), axis)
    if reading.is_piece(node):
        pieces, index = value(operand(node)), nodes.constant(node.args[1], "an index")
        if is_call(operand(node), aten.unbind.int):
            return part.take(index, axis)
        start = sum(_torch.guarded(x.shape[n_lead + axis]) for x in pieces[:index])
        return part.take(range(start, start + tail[axis]), axis)
    if is_call(node, aten.slice.Tensor) and part.shape != tail:
        given = nodes.arguments(node)
        bounds = (nodes.constant(given[name], "a bound") for name in ("start", "end", "step"))
        return part.take(range(part.shape[axis])[slice(*bounds)], axis)
    return part.reshape(tail)
