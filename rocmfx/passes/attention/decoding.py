"""Offers for the attention of one query a sequence: its norms, RoPE and the caches' writes."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.fx import Node

from rocmfx import _torch
from rocmfx.passes import reading
from rocmfx.passes.attention import folding
from rocmfx.passes.attention.operands import Operand
from rocmfx.passes.base import LeftAlone, Match, NearMiss
from rocmfx.passes.fusions import cache_writes, heads, norms
from rocmfx.passes.fusions.cache_writes import FoundWrite
from rocmfx.passes.fusions.heads import FoundHeads
from rocmfx.passes.fusions.rotations import FoundRotation
from rocmfx.passes.nodes import value
from rocmfx.passes.reading import Inputs, Values, is_one, same
from rocmfx.problems.attention import Attention
from rocmfx.problems.decoding import Decoding, Rotation, Token

_BY_HEAD = "the rotation's tables differ between heads"


class _Writes(NamedTuple):
    k: FoundWrite
    v: FoundWrite
    key: FoundHeads


@dataclass(frozen=True)
class Offers:
    """The `joins` of a match of attention, whose inputs include the nodes of these operands."""

    plain: Match
    q: Operand
    k: Operand
    v: Operand

    def __call__(self, taken: Collection[Node]) -> Iterator[Match | LeftAlone]:
        """Nothing unless a cache is written: elsewhere the steps cost a launch in any case."""
        if not is_one(value(self.q.node).shape[self.q.rows[0]]):
            return
        k, v = (cache_writes.read(x.node, x.rows[0]) for x in (self.k, self.v))
        if k is None or v is None:
            for cache in (x for x, write in ((self.k, k), (self.v, v)) if write is None):
                yield from cache_writes.through_views(cache.node, min(self.plain.outputs))
            return
        query = self._query()
        if query.left:
            yield query.left
        if reason := self._why_not_written(k, v, taken):
            yield from (
                x if isinstance(x, LeftAlone) else LeftAlone(x.node, reason) for x in (k, v)
            )
        else:
            assert isinstance(k, FoundWrite) and isinstance(v, FoundWrite)
            key = self._key(k, query)
            if key.left:
                yield key.left
            yield self._match(query, _Writes(k, v, key))
            if query.parts or key.parts:
                yield self._match(FoundHeads(query.end), _Writes(k, v, FoundHeads(key.end)))
        if query.parts:
            yield self._match(query, None)

    def _query(self) -> FoundHeads:
        node = self.q.node
        region = norms.between(self.plain.outputs, self.plain.inputs)
        ours = [x for x in reading.readers(node) if x in region]
        if len(ours) != 1 or not heads.keeps_order(self.q.order, value(node)):
            return FoundHeads(node)
        return heads.read(node, ours[0], _why_not_shared)

    def _key(self, write: FoundWrite, query: FoundHeads) -> FoundHeads:
        def why_not(rotation: FoundRotation) -> str | None:
            if query.rotation and query.rotation.angles != rotation.angles:
                return "the key is rotated by other tables than the query"
            return _why_not_shared(rotation)

        return heads.read(write.new, write.reader, why_not)

    def _why_not_written(
        self, k: FoundWrite | LeftAlone, v: FoundWrite | LeftAlone, taken: Collection[Node]
    ) -> str | None:
        if isinstance(k, LeftAlone) or isinstance(v, LeftAlone):
            return "the other cache's write cannot join"
        if k.node is v.node:
            return "one cache holds both the keys and the values"
        if k.node in taken or v.node in taken:
            return "the write has joined another attention"
        if k.position is not v.position:
            return "the keys and the values are not written at one position"
        for cache in (self.k, self.v):
            if not heads.keeps_order(
                [x for x in cache.order if x not in cache.rows], value(cache.node)
            ):
                return "the cache holds its heads before its sequences, or its columns not last"
        return None

    def _match(self, query: FoundHeads, writes: _Writes | None) -> Match:
        inputs, plain = Inputs(), self.plain
        read_query, read_steps = query.heads_reader(inputs), query.steps_reader(inputs)
        shape = _template(value(query.end))
        stand_ins: dict[Node, Callable[[Values], Tensor]] = {}
        if query.parts:
            stand_ins[query.end] = lambda values: read_query(values).reshape(shape)
        if writes:
            stand_ins |= {x.node: inputs.read(x.cache) for x in (writes.k, writes.v)}
        operands = [stand_ins.get(node) or inputs.read(node) for node in plain.inputs]
        read_token = _token_reader(writes, inputs) if writes else None
        rotation = query.rotation or (writes.key.rotation if writes else None)
        read_rotation = _rotation_reader(rotation, inputs) if rotation else None

        def describe(*values: Tensor) -> Decoding:
            attention = plain.describe(*(read(values) for read in operands))
            assert isinstance(attention, Attention)
            if not same([attention.q.numel()], [read_query(values).numel()]):
                raise NearMiss("one query is broadcast to several sequences or heads")
            return Decoding(
                attention,
                read_steps(values),
                read_token(values, attention) if read_token else None,
                read_rotation(values, attention) if read_rotation else None,
            )

        def finish(results: tuple[Tensor, ...], *values: Tensor) -> tuple[Tensor, ...]:
            return plain.finish(results[:1], *(read(values) for read in operands))

        updates = (writes.k.node, writes.v.node) if writes else ()
        parts = (*query.parts[::-1], *(writes.key.parts[::-1] if writes else ()))
        joined = (*(part.node for part in parts), *updates)
        return Match(
            tuple(inputs.nodes), plain.outputs, describe, finish, updates=updates, joined=joined
        )


def _why_not_shared(rotation: FoundRotation) -> str | None:
    """A table may differ only along the heads' first axes, which `describe` holds to the batch."""
    lead = value(rotation.node).shape[:-1]
    for source in (rotation.angles.cos.source, rotation.angles.sin.source):
        own = [1] * (len(lead) - source.n_lead) + [*value(source.node).shape[: source.n_lead]]
        while own and is_one(own[-1]):
            own.pop()
        if not same(own, lead[: len(own)]):
            return _BY_HEAD
    return None


def _token_reader(writes: _Writes, inputs: Inputs) -> Callable[[Values, Attention], Token]:
    read_k, read_steps = writes.key.heads_reader(inputs), writes.key.steps_reader(inputs)
    read_v, position = inputs.read(writes.v.new), writes.k.position
    read_position = inputs.read(position) if position else None

    def describe(values: Values, attention: Attention) -> Token:
        def row(new: Tensor, cache: Tensor) -> Tensor:
            shape = *cache.shape[:2], 1, cache.shape[3]
            if not same([new.numel()], [math.prod(shape)]):
                raise NearMiss("one cache is broadcast to several sequences")
            return folding.reshaped(new, shape)

        k, v = row(read_k(values), attention.k), row(read_v(values), attention.v)
        return Token(k, v, read_position(values) if read_position else None, read_steps(values))

    return describe


def _rotation_reader(
    found: FoundRotation, inputs: Inputs
) -> Callable[[Values, Attention], Rotation]:
    cos, sin, width, interleaved, by_pair = found.angles
    tables = [(columns, inputs.read(columns.source.node)) for columns in (cos, sin)]

    def describe(values: Values, attention: Attention) -> Rotation:
        rows = [columns.of(read(values)).reshape(-1, columns.length) for columns, read in tables]
        if not all(is_one(x.shape[0]) or same(x.shape[:1], attention.q.shape[:1]) for x in rows):
            raise NearMiss(_BY_HEAD)
        return Rotation(rows[0], rows[1], width, interleaved, by_pair)

    return describe


def _template(tensor: Tensor) -> list[int]:
    """Its shape for `reshape`. The first symbolic size is left open, and any others are guarded."""
    first = next((i for i, n in enumerate(tensor.shape) if _torch.is_symbolic(n)), None)
    return [-1 if i == first else _torch.guarded(n) for i, n in enumerate(tensor.shape)]
