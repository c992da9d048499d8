"""A norm that gives a kernel its input, and that nothing else reads."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from torch.fx import Node

from rocmfx import _torch
from rocmfx.passes import nodes, producers, reading
from rocmfx.passes.base import LeftAlone
from rocmfx.passes.nodes import aten, is_call, operand, value
from rocmfx.passes.producers import Producer
from rocmfx.passes.reading import Inputs, Values
from rocmfx.problems.parts import Norm

_NAMED = aten.rms_norm.default, aten.layer_norm.default
_ROOTS = aten.rsqrt.default, aten.sqrt.default
_FARTHEST = 8  # steps back from a norm's result to its mean


@dataclass(frozen=True)
class FoundNorm:
    node: Node
    """Its result, for which reports give a decision."""
    producer: Producer

    @property
    def x(self) -> Node:
        return self.producer.x

    @property
    def nodes(self) -> set[Node]:
        return between([self.node], self.producer.operands.values())

    def steps_to(self, end: Node) -> set[Node]:
        """From its operands to `end`, a view of its result, less the other names of its input."""
        steps = between([end], self.producer.operands.values())
        for node in sorted(steps):
            if same_rows(node) and operand(node) not in steps:
                steps.remove(node)
        return steps

    def reader(self, inputs: Inputs) -> Callable[[Values], Norm]:
        """Add its weight and bias to `inputs`, and return how to describe it from their values."""
        found = self.producer
        weight, bias = (x and inputs.read(x) for x in (found.factor, found.shift))
        eps, offset, centred = found.steps.eps or 0.0, found.steps.factor_offset, found.centred

        def describe(values: Values) -> Norm:
            vectors = (read(values).reshape(-1) if read else None for read in (weight, bias))
            return Norm(eps, *vectors, centred=centred, weight_offset=offset)  # type: ignore[arg-type, misc]

        return describe


def read(node: Node) -> FoundNorm | LeftAlone | None:
    """The norm whose result `node` is. None if it is nothing like one."""
    found = next(producers.norms(node), None)
    if found is None:
        return _near_miss(node)
    for vector in filter(None, (found.factor, found.shift)):
        if not reading.same([value(vector).numel()], value(node).shape[-1:]):
            return LeftAlone(node, "the norm's weight or bias differs from row to row")
    if value(found.x).dtype != value(node).dtype:
        return LeftAlone(node, "the norm's input is in another dtype than its result")
    return FoundNorm(node, found)


def _near_miss(node: Node) -> LeftAlone | None:
    """For a norm of other axes than the last."""
    steps = [node]
    for _ in range(_FARTHEST):
        for step in steps:
            if is_call(step, *_NAMED) and len(nodes.arguments(step)["normalized_shape"]) > 1:
                return LeftAlone(node, "the norm spans several axes, and not the last alone")
            if is_call(step, *_ROOTS) and _is_of_other_axis(nodes.shape(step), nodes.shape(node)):
                return LeftAlone(node, "the norm is along another axis than the last")
        through = (x for x in steps if _torch.is_elementwise(x) or nodes.is_cast(x))
        steps = [y for x in through for y in _torch.operands_read(x) if _torch.is_aten(y)]
    return None


def _is_of_other_axis(statistic: list[int], result: list[int]) -> bool:
    return len(statistic) == len(result) > 1 and statistic != result and statistic[-1] > 1


def between(ends: Collection[Node], starts: Collection[Node]) -> set[Node]:
    """`ends` and what they are computed through, back to `starts`, which are left out."""
    inside: set[Node] = set()
    pending = list(ends)
    while pending:
        node = pending.pop()
        if not (node in inside or node in starts or node.op == "placeholder"):
            inside.add(node)
            pending += _torch.operands_read(node)
    return inside


def other_reader(steps: Collection[Node], inside: Collection[Node]) -> Node | None:
    """The first node outside that reads what `steps` compute. Those on weights do not count."""
    computed = [x for x in steps if not _is_of_weights(x)]
    return min((y for x in computed for y in reading.readers(x) if y not in inside), default=None)


def _is_of_weights(node: Node) -> bool:
    while len(operands := _torch.operands_read(node)) == 1:
        node = operands[0]
    return node.op == "placeholder" and nodes.is_weight(node)


def same_rows(node: Node) -> bool:
    """Whether it holds its operand's values, in the same order and in rows as long."""
    keeps = (*reading.RESHAPES, *nodes.COPIES, aten.alias.default, aten.slice.Tensor)
    if not (is_call(node, *keeps) or nodes.is_cast(node) or nodes.is_inactive_dropout(node)):
        return False
    new, old = value(node), value(operand(node))
    sizes = ([x.numel(), *x.shape[-1:]] for x in (new, old))
    return new.dtype == old.dtype and reading.same(*sizes)
