"""Small readers of pre-dispatch ATen graphs, shared by the passes."""

from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeGuard

import torch
from torch.fx import Node

from rocmfx import _torch
from rocmfx._torch import retrace
from rocmfx.options import Options, covers
from rocmfx.passes.base import NearMiss

aten = torch.ops.aten

CASTS = (aten.to.dtype, aten.to.dtype_layout, aten.to.device, aten.type_as.default)
DROPOUTS = (aten.dropout.default, aten.dropout_.default)
COPIES = (aten.contiguous.default, aten.clone.default)
SHAPE_SETTERS = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)
"""The reshapes that are given the whole new shape."""
RESHAPES = (*SHAPE_SETTERS, aten.flatten.using_ints, aten.unflatten.int)

_ACTIVATIONS: dict[object, str] = {
    **dict.fromkeys((aten.relu.default, aten.relu_.default), "relu"),
    **dict.fromkeys((aten.relu6.default, aten.relu6_.default), "relu6"),
    **dict.fromkeys((aten.silu.default, aten.silu_.default), "silu"),
    **dict.fromkeys((aten.hardswish.default, aten.hardswish_.default), "hardswish"),
}


def is_call(node: object, *targets: object) -> TypeGuard[Node]:
    return isinstance(node, Node) and node.op == "call_function" and node.target in targets


def name_of(node: Node) -> str:
    """Its op, as reasons name it."""
    return str(node.target).removeprefix("aten.").partition(".")[0]


def value(node: Node) -> Any:
    """The node's fake tensor, or its symbolic number."""
    return node.meta["val"]


def shape(node: Any) -> list[int]:
    """The shape of the node's tensor in the call being compiled. It adds no guard."""
    return [_torch.hint(size) for size in value(node).shape]


def arguments(node: Node) -> dict[str, Any]:
    """The node's arguments by their names in the op's schema, with defaults filled in."""
    return _torch.bind_arguments(node)


def constant(argument: Any, name: str) -> Any:
    """A number, or a list of them, as plain Python. A symbolic one is guarded to its value."""
    if isinstance(argument, list | tuple):
        return tuple(constant(item, name) for item in argument)
    number = value(argument) if isinstance(argument, Node) else argument
    if isinstance(number, torch.Tensor):
        raise NearMiss(f"{name} is a tensor, not a number")
    return _torch.guarded(number)


def sole_user(node: Node) -> Node | None:
    """The one node that reads this one's values. Nodes that ask for a size do not count."""
    readers = [user for user in node.users if not _torch.reads_only_metadata(user)]
    return readers[0] if len(readers) == 1 else None


def is_inactive_dropout(node: object) -> bool:
    if not is_call(node, *DROPOUTS):
        return False
    given = arguments(node)
    return not given["train"] or given["p"] == 0


def is_cast(node: object) -> TypeGuard[Node]:
    """A change of dtype, or of nothing, on one device."""
    return is_call(node, *CASTS) and value(node).device == value(operand(node)).device


def operand(node: Node, index: int = 0) -> Node:
    argument = node.args[index]
    assert isinstance(argument, Node), f"argument {index} of {node} is a constant"
    return argument


def activation(node: Node | None, allowed: Collection[str] | None = None) -> str | None:
    """The name, as in `kernels.activations`, of the activation that this node applies."""
    name = None
    if is_call(node, aten.gelu.default, aten.gelu_.default):
        name = "gelu_tanh" if arguments(node)["approximate"] == "tanh" else "gelu"
    elif is_call(node, aten.hardtanh.default, aten.hardtanh_.default):
        given = arguments(node)
        name = "relu6" if (given["min_val"], given["max_val"]) == (0, 6) else None
    elif is_call(node, *_ACTIVATIONS):
        name = _ACTIVATIONS[node.target]
    return name if allowed is None or name in allowed else None


def einsum_sides(equation: str) -> tuple[list[str], str]:
    """The term of each operand, and that of the result, which an equation may leave implicit."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    if not arrow:
        right = "..." + "".join(sorted(x for x in left if x.isalpha() and left.count(x) == 1))
    return left.split(","), right


def excluding(node: Node, options: Options) -> str | None:
    """The glob in `exclude` that covers this node."""
    return next(
        (glob for glob in options.exclude if covers(glob, node.meta.get("module", ""))), None
    )


def is_weight(node: Node) -> bool:
    """Whether this is a parameter or buffer, or a view or cast of one."""
    while _torch.is_view(node):
        node = operand(node)
    return retrace.is_static(node)


class Late(Collection[Any]):
    """Anchors that are listed anew each time, as a library may register its ops at any moment."""

    def __init__(self, ops: Callable[[], Collection[Any]]) -> None:
        self._ops = ops

    def __iter__(self) -> Iterator[Any]:
        return iter(self._ops())

    def __len__(self) -> int:
        return len(self._ops())

    def __contains__(self, op: object) -> bool:
        return any(op is each for each in self)
