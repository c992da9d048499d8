"""What passes that read many nodes share: families of ops, constants, and the inputs of a match."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from rocmfx import _torch
from rocmfx.passes import nodes
from rocmfx.passes.nodes import aten, is_call, operand, value

ALIASES = (aten.alias.default, aten.detach.default, aten.detach_.default)
RESHAPES = (*nodes.RESHAPES, aten.unsqueeze.default, aten.squeeze.dim)
JOINS = (aten.cat.default, aten.concat.default, aten.concatenate.default)
MULTIPLIES = (aten.mul.Tensor, aten.mul.Scalar, aten.mul_.Tensor, aten.mul_.Scalar)
DIVIDES = (aten.div.Tensor, aten.div.Scalar, aten.div_.Tensor, aten.div_.Scalar)
SCALINGS = (aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar)
"""Those products and quotients that leave their operand as it was."""

Values = Sequence[Any]
"""The values of a match's inputs."""


class Inputs:
    """Collects the nodes that a match reads."""

    def __init__(self, first: Sequence[Node] = ()) -> None:
        self.nodes = [*first]

    def read(self, node: Node) -> Callable[[Values], Any]:
        if node not in self.nodes:
            self.nodes.append(node)
        index = self.nodes.index(node)
        return lambda values: values[index]

    def repeater(self, node: Node) -> Callable[[Tensor, Values], Tensor]:
        """The view or copy that `node` makes, of another tensor, whatever its strides."""
        target: Any = aten.reshape.default if node.target in nodes.SHAPE_SETTERS else node.target
        given = _torch.tree_map_only(Node, self.read, (node.args[1:], dict(node.kwargs)))

        def apply(tensor: Tensor, values: Values) -> Tensor:
            args, kwargs = _torch.tree_map(lambda x: x(values) if callable(x) else x, given)
            return target(tensor, *args, **kwargs)

        return apply


def same(left: Sequence[int], right: Sequence[int]) -> bool:
    """Whether two shapes are equal. Only a yes adds guards, so a no never costs a recompile."""
    pairs = list(zip(left, right))
    alike = all(_torch.surely(a == b) or _torch.hint(a) == _torch.hint(b) for a, b in pairs)
    return len(left) == len(right) and alike and all(a == b for a, b in pairs)


def is_one(size: int) -> bool:
    return _torch.surely(size == 1)


def keeps_matrices(node: Node) -> bool:
    """A reshape of the axes before the last two."""
    return is_call(node, *RESHAPES) and same(
        value(node).shape[-2:], value(operand(node)).shape[-2:]
    )


def is_piece(node: Node) -> bool:
    """Whether the node picks one of the views that `split` or `chunk` gives."""
    return is_call(node, operator.getitem) and _torch.is_view(operand(node))


def first_column(part: Tensor, whole: Tensor) -> int | None:
    """Where a view of `whole` starts, if it is a run of its columns with all its rows."""
    if not same(part.shape[:-1], whole.shape[:-1]) or not is_one(whole.stride(-1)):
        return None
    axes = [axis for axis, size in enumerate(part.shape) if not is_one(size)]
    if not same(*([x.stride(axis) for axis in axes] for x in (part, whole))):
        return None
    return _torch.guarded(part.storage_offset() - whole.storage_offset())


def permutation(node: Node) -> list[int] | None:
    """For each axis of a permuted tensor, the axis that it was."""
    if is_call(node, aten.permute.default):
        return [axis % value(node).dim() for axis in nodes.arguments(node)["dims"]]
    if is_call(node, aten.transpose.int, aten.swapaxes.default, aten.swapdims.default):
        first, second = nodes.constant(node.args[1:], "an axis")
    elif is_call(node, aten.mT.default, aten.t.default) and value(node).dim() > 1:
        first, second = -2, -1
    else:
        return None
    order = list(range(value(node).dim()))
    order[first], order[second] = order[second], order[first]
    return order


def varies(argument: object) -> bool:
    """Whether this is a number that later calls may change, so that reading it costs a guard."""
    return isinstance(argument, Node) and _torch.is_symbolic(argument.meta.get("val"))


def number_in(argument: Any) -> float | None:
    """The value of a number, or of a tensor of no axes that the graph makes from one."""
    if not (isinstance(argument, Node) and isinstance(value(argument), Tensor)):
        return float(nodes.constant(argument, "a number"))
    node, number = argument, None
    if value(node).dim() > 0:
        return None
    if nodes.is_cast(node) or is_call(node, aten.lift_fresh_copy.default, *ALIASES):
        number = number_in(operand(node))
    elif is_call(node, aten.full.default, aten.scalar_tensor.default):
        number = number_in(node.args[1 if node.target == aten.full.default else 0])
    elif node.op == "get_attr":
        with _torch.unset_fake_temporarily():
            literal = getattr(node.graph.owning_module, str(node.target))
            number = None if literal.is_meta else float(literal)
    return None if number is None else rounded(number, value(node).dtype)


def rounded(number: float, dtype: torch.dtype) -> float:
    with _torch.unset_fake_temporarily():
        return float(torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype))


def multiplier(node: Node, of: Node) -> float | None:
    """The finite, non-zero number by which `node` multiplies its operand `of`."""
    if is_call(node, aten.neg.default):
        return -1.0
    if not is_call(node, *MULTIPLIES, *DIVIDES) or node.args[0] is node.args[1]:
        return None
    if node.target in DIVIDES and node.args[0] is not of:
        return None
    number = number_in(node.args[1 if node.args[0] is of else 0])
    if not number or not math.isfinite(number):
        return None
    return 1 / number if node.target in DIVIDES else number


def readers(node: Node) -> list[Node]:
    """The nodes that use this one's values, less those whose own results are thrown away."""
    return [user for user in node.users if node in _torch.operands_read(user) and _is_live(user, 4)]


def use_by(reader: Node) -> str:
    """What this reader does with a value, in words that follow "is also"."""
    return "returned" if reader.op == "output" else f"used by {nodes.name_of(reader)}"


def _is_live(node: Node, depth: int) -> bool:
    return not depth or not _torch.is_pure(node) or any(_is_live(x, depth - 1) for x in node.users)
