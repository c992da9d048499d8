"""What is done to each head of a query or a key on its way to attention: a norm and a rotation."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

from torch import Tensor
from torch.fx import Node

from rocmfx import _torch
from rocmfx.passes import reading
from rocmfx.passes.base import LeftAlone
from rocmfx.passes.fusions import norms, rotations
from rocmfx.passes.fusions.norms import FoundNorm
from rocmfx.passes.fusions.rotations import FoundRotation
from rocmfx.passes.nodes import operand, value
from rocmfx.passes.reading import Inputs, Values, is_one
from rocmfx.problems.decoding import HeadSteps

Part = FoundNorm | FoundRotation


@dataclass(frozen=True)
class FoundHeads:
    end: Node
    """The heads, after their steps."""
    parts: tuple[Part, ...] = ()
    """The last step comes first."""
    left: LeftAlone | None = None
    """Why the step before those cannot join."""

    @property
    def rotation(self) -> FoundRotation | None:
        return next((x for x in self.parts if isinstance(x, FoundRotation)), None)

    @property
    def norm(self) -> FoundNorm | None:
        return next((x for x in self.parts if isinstance(x, FoundNorm)), None)

    @property
    def start(self) -> Node:
        """The tensor that the first step reads."""
        if not self.parts:
            return self.end
        first = self.parts[-1]
        return first.x if isinstance(first, FoundNorm) else first.x.source.node

    def heads_reader(self, inputs: Inputs) -> Callable[[Values], Tensor]:
        """Reads the heads before their steps. Their leading axes may be others than at the end."""
        read, first = inputs.read(self.start), self.parts[-1] if self.parts else None
        if isinstance(first, FoundRotation):
            return lambda values: first.x.of(read(values))
        return read

    def steps_reader(self, inputs: Inputs) -> Callable[[Values], HeadSteps]:
        read_norm, rotated = self.norm.reader(inputs) if self.norm else None, bool(self.rotation)
        is_last = rotated and self.parts[0] is self.norm
        return lambda values: HeadSteps(read_norm(values) if read_norm else None, rotated, is_last)


def read(
    end: Node, reader: Node, why_not_angles: Callable[[FoundRotation], str | None]
) -> FoundHeads:
    """The steps that lead to `end`, as far back as only `reader` needs them."""
    found = FoundHeads(end)
    while len(found.parts) < 2 and _is_whole(found) and (part := _step_before(found)):
        if isinstance(part, LeftAlone):
            return replace(found, left=part)
        larger = replace(found, parts=(*found.parts, part))
        reason = _why_needed(larger, reader)
        if isinstance(part, FoundRotation):
            reason = reason or why_not_angles(part)
        if reason:
            return replace(found, left=LeftAlone(part.node, reason))
        found = larger
    return found


def _is_whole(found: FoundHeads) -> bool:
    """Whether the rows of its start are heads, and not something that heads are cut from."""
    return reading.same(value(found.start).shape[-1:], value(found.end).shape[-1:]) and (
        reading.same([value(found.start).numel()], [value(found.end).numel()])
    )


def _step_before(found: FoundHeads) -> Part | LeftAlone | None:
    misses = []
    for node in _same_heads(found.start):
        for part in (
            None if found.rotation else rotations.read(node),
            None if found.norm else norms.read(node),
        ):
            if isinstance(part, LeftAlone):
                misses.append(part)
            elif part:
                return part
    return misses[0] if misses else None


def _same_heads(node: Node) -> Iterator[Node]:
    """The node, and each one further back that holds the same heads in the same order."""
    yield node
    while norms.same_rows(node) or _moves_only_ones(node):
        yield (node := operand(node))


def _moves_only_ones(node: Node) -> bool:
    order = reading.permutation(node)
    return bool(order and keeps_order(order, value(operand(node))))


def keeps_order(order: list[int], tensor: Tensor) -> bool:
    """Whether permuting the tensor leaves its last axis, and moves only axes of size 1."""
    others = [axis for axis in order if not is_one(tensor.shape[axis])]
    return others == sorted(others) and order[-1] == tensor.dim() - 1


def _why_needed(found: FoundHeads, reader: Node) -> str | None:
    """Why the first of the steps would have to run anyway."""
    first, constants = found.parts[-1], (x for part in found.parts for x in _constants(part))
    inside = norms.between([found.end], {found.start, *constants})
    if isinstance(first, FoundNorm):
        name, steps = "norm", first.nodes | _downstream({first.node}, inside)
    else:
        name, steps = "rotation", _downstream(first.products, inside)
    other = norms.other_reader(steps, {*inside, reader})
    return f"the {name}'s result is also {reading.use_by(other)}" if other else None


def _constants(part: Part) -> list[Node]:
    """What a step reads besides the heads."""
    if isinstance(part, FoundNorm):
        return [x for x in part.producer.operands.values() if x is not part.x]
    return [part.angles.cos.source.node, part.angles.sin.source.node]


def _downstream(starts: Collection[Node], inside: Collection[Node]) -> set[Node]:
    found = set(starts)
    for node in sorted(inside):
        if found.intersection(_torch.operands_read(node)):
            found.add(node)
    return found
