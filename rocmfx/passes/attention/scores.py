"""From the first product to the softmax: scales, soft-capping, masks, biases and sinks."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.fx import Node

from rocmfx import _torch
from rocmfx.passes import nodes, reading
from rocmfx.passes.attention.operands import broadcast_reader
from rocmfx.passes.attention.products import PRODUCTS
from rocmfx.passes.base import NearMiss
from rocmfx.passes.nodes import aten, is_call, name_of, operand, value
from rocmfx.passes.reading import Inputs, Values, same
from rocmfx.problems.attention import MaskOp

_LONGEST = 20
_ADDS = (aten.add.Tensor, aten.add_.Tensor)
_SUBTRACTS = (aten.sub.Tensor, aten.sub_.Tensor)
_FILLS = (
    *(aten.masked_fill.Scalar, aten.masked_fill_.Scalar),
    *(aten.masked_fill.Tensor, aten.masked_fill_.Tensor),
)
_WHERES = (aten.where.self, aten.where.ScalarOther, aten.where.ScalarSelf)


@dataclass(frozen=True)
class Applied:
    """A tensor that acts on the scores after `reshapes` of their reshapes."""

    read: Callable[[Values], Tensor]
    reshapes: int
    edit: MaskOp = MaskOp.ADD
    number: float = 1.0


@dataclass(frozen=True)
class Sink:
    """A column that is joined to the scores, and multiplied by `column.number`."""

    column: Applied
    is_first: bool
    n_keys: int


@dataclass
class Scores:
    """`outer * tanh(scale * factors * q @ k.mT)` and then the terms; None is no tanh."""

    inputs: Inputs
    scale: float | None = 1.0
    outer: float | None = None
    factors: list[Applied] = field(default_factory=list)
    terms: list[Applied] = field(default_factory=list)
    reshapes: list[Callable[[Tensor, Values], Tensor]] = field(default_factory=list)
    sink: Sink | None = None

    def add(self, node: Node, edit: MaskOp, number: float) -> None:
        read = broadcast_reader(self.inputs, node)
        self.terms.append(Applied(read, len(self.reshapes), edit, number))

    def reshape(self, node: Node, holds_sink: bool) -> None:
        """Note a reshape of the leading axes. It is repeated on tensors with no sink's column."""
        repeat = self.inputs.repeater(node)

        def with_room(tensor: Tensor, values: Values) -> Tensor:
            wider = tensor.new_empty(()).expand(*tensor.shape[:-1], tensor.shape[-1] + 1)
            return repeat(wider, values)[..., 1:]

        self.reshapes.append(with_room if holds_sink else repeat)

    def multiply(self, number: float) -> None:
        if self.outer is not None:
            self.outer *= number
        elif self.scale is not None:
            self.scale *= number
        self.terms = [replace(term, number=term.number * number) for term in self.terms]
        if self.sink:
            column = replace(self.sink.column, number=self.sink.column.number * number)
            self.sink = replace(self.sink, column=column)


def trails(node: Node) -> Iterator[list[Node]]:
    """Each way from a product to this node through tensors of its size or a `cat`, in order."""
    seen: set[Node] = set()
    pending = [[node]]
    while pending:
        first, *_ = trail = pending.pop()
        if is_call(first, *PRODUCTS):
            yield trail
        elif is_call(first, *reading.JOINS) and first not in seen:
            seen.add(first)
            parts = sorted(first.all_input_nodes, key=lambda x: _torch.hint(value(x).numel()))
            pending += ([x, *trail] for x in parts)  # the largest is tried first
        elif first not in seen and len(trail) < _LONGEST and is_light(first):
            seen.add(first)
            earlier = [x for x in _torch.operands_read(first) if _holds_scores(x, first)]
            pending += ([x, *trail] for x in reversed(earlier))


def is_light(node: Node) -> bool:
    """Whether the node keeps one number for each score, so that attention may go on past it."""
    others = (*_FILLS, *_WHERES, *nodes.CASTS, *nodes.DROPOUTS, *nodes.COPIES, *reading.RESHAPES)
    return _torch.is_elementwise(node) or _torch.is_view(node) or is_call(node, *others)


def _holds_scores(node: Node, user: Node) -> bool:
    tensors = value(node), value(user)
    if not all(isinstance(x, Tensor) and x.is_floating_point() for x in tensors):
        return False
    return same([tensors[0].numel()], [tensors[1].numel()])


def unshifted(node: Node) -> Node:
    """The `x` of `x - x.amax(-1, keepdim=True)`, or of that with `max`: a softmax ignores it."""
    if not is_call(node, aten.sub.Tensor) or nodes.arguments(node)["alpha"] != 1:
        return node
    peak = node.args[1]
    while is_call(peak, *reading.ALIASES) and len(peak.users) == 1:
        peak = operand(peak)
    if is_call(peak, operator.getitem) and peak.args[1] == 0 and len(peak.users) == 1:
        peak = operand(peak)
    if not is_call(peak, aten.amax.default, aten.max.dim):
        return node
    source = operand(peak)
    if is_call(source, aten.detach.default) and len(source.users) == 1:
        source = operand(source)
    if source is not node.args[0]:
        return node
    given, last = nodes.arguments(peak), value(node).dim() - 1
    axes = [given["dim"]] if peak.target == aten.max.dim else list(given["dim"])
    is_shift = given["keepdim"] and axes in ([-1], [last])
    is_private = len(reading.readers(peak)) == 1 and len(reading.readers(operand(node))) == 2
    return operand(node) if is_shift and is_private else node


def read_scores(trail: list[Node], inputs: Inputs) -> Scores:
    scores = Scores(inputs)
    if trail[0].target == aten.baddbmm.default:
        given = nodes.arguments(trail[0])
        scores.multiply(nodes.constant(given["alpha"], "alpha"))
        if beta := nodes.constant(given["beta"], "beta"):  # with 0, even NaN in it is ignored
            scores.add(given["self"], MaskOp.ADD, float(beta))
    for before, node in itertools.pairwise(trail):
        if others := [x for x in reading.readers(before) if x is not node]:
            raise NearMiss(f"its scores are also used by {name_of(others[0])}")
        _read_step(scores, before, node)
    return scores


def _read_step(scores: Scores, before: Node, node: Node) -> None:
    if reading.keeps_matrices(node):
        scores.reshape(node, holds_sink=scores.sink is not None)
        return
    if is_call(node, *reading.JOINS):
        _read_sink(scores, before, node)
        return
    if reading.permutation(node) or not same(value(node).shape, value(before).shape):
        raise NearMiss(f"{name_of(node)} moves the axes of its scores before the softmax")
    if sum(argument is before for argument in node.args) > 1:
        raise _unsupported(node)
    if is_transparent(node) and node.args[0] is before:
        return
    if number := reading.multiplier(node, before):
        scores.multiply(number)
    elif scores.sink:
        raise NearMiss(f"{name_of(node)} acts on its sink too: join the sink to the scores last")
    elif is_call(node, *reading.MULTIPLIES, *reading.DIVIDES):
        _read_factor(scores, before, node)
    elif is_call(node, aten.tanh.default, aten.tanh_.default):
        if scores.terms or scores.outer is not None:
            raise NearMiss("tanh comes after a mask, a bias or another tanh, not before them")
        scores.outer = 1.0
    elif is_call(node, *_ADDS, *_SUBTRACTS):
        _read_sum(scores, before, node)
    elif is_call(node, *_FILLS) and node.args[0] is before:
        _read_choice(scores, node, operand(node, 1), MaskOp.DROP, node.args[2])
    elif is_call(node, *_WHERES):
        edit, other = (MaskOp.KEEP, 2) if node.args[1] is before else (MaskOp.DROP, 1)
        _read_choice(scores, node, operand(node), edit, node.args[other])
    else:
        raise _unsupported(node)


def is_transparent(node: Node) -> bool:
    """Whether the node changes nothing but the precision, which is 16 bits or more, or strides."""
    if nodes.is_cast(node):
        return value(node).is_floating_point() and value(node).element_size() > 1
    return is_call(node, *nodes.COPIES, *reading.ALIASES) or nodes.is_inactive_dropout(node)


def _unsupported(node: Node) -> NearMiss:
    return NearMiss(f"its scores pass through {name_of(node)}, which no kernel applies")


def _other_tensor(before: Node, node: Node) -> Node:
    other = node.args[1 if node.args[0] is before else 0]
    if not (isinstance(other, Node) and isinstance(value(other), Tensor)):
        raise _unsupported(node)
    return other


def _read_sink(scores: Scores, before: Node, node: Node) -> None:
    given, rank = nodes.arguments(node), value(node).dim()
    parts, n_keys = given["tensors"], value(before).shape[-1]
    if nodes.constant(given["dim"], "dim") % rank != rank - 1:
        raise NearMiss("its scores are joined to others along an axis that is not the keys")
    others = [x for x in parts if x is not before]
    is_one_more = len(parts) == 2 and len(others) == 1
    if scores.sink or not is_one_more or not same(value(node).shape[-1:], [n_keys + 1]):
        raise NearMiss("its scores are joined to more than the one column of a sink")
    if not value(others[0]).is_floating_point():
        raise NearMiss("its sink is not a floating-point tensor")
    column = Applied(broadcast_reader(scores.inputs, others[0]), len(scores.reshapes))
    scores.sink = Sink(column, is_first=parts[0] is not before, n_keys=n_keys)


def _read_factor(scores: Scores, before: Node, node: Node) -> None:
    other, divides = _other_tensor(before, node), node.target in reading.DIVIDES
    if divides and node.args[0] is not before:
        raise _unsupported(node)
    if value(other).dim() and not reading.is_one(value(other).shape[-1]):
        raise NearMiss("its scores are scaled by a tensor that differs from key to key")
    if scores.terms or scores.outer is not None:
        raise NearMiss("a tensor scales its scores after a mask or tanh: scale them first")
    read = broadcast_reader(scores.inputs, other)
    factor = (lambda values: read(values).float().reciprocal()) if divides else read
    scores.factors.append(Applied(factor, len(scores.reshapes)))


def _read_sum(scores: Scores, before: Node, node: Node) -> None:
    if node.args[1] == 0:  # a default for "no bias"
        return
    other = _other_tensor(before, node)
    alpha = nodes.constant(nodes.arguments(node)["alpha"], "alpha")
    weight = float(-alpha if node.target in _SUBTRACTS else alpha)
    if node.args[0] is not before:
        if not weight:
            raise _unsupported(node)
        scores.multiply(weight)
        weight = 1.0
    scores.add(other, MaskOp.ADD, weight)


def _read_choice(scores: Scores, node: Node, mask: Node, edit: MaskOp, fill: object) -> None:
    if (number := reading.number_in(fill)) is not None:
        if math.isnan(number):
            raise NearMiss("its scores are filled with NaN")
        scores.add(mask, edit, reading.rounded(number, value(node).dtype))
        return
    assert isinstance(fill, Node)
    scores.add(mask, edit, 0.0)
    read_mask, read_fill = scores.inputs.read(mask), scores.inputs.read(fill)

    def filling(values: Values) -> Tensor:
        kept = read_mask(values) if edit == MaskOp.KEEP else ~read_mask(values)
        return torch.where(kept, 0, read_fill(values))

    scores.terms.append(Applied(filling, len(scores.reshapes)))
