"""Reading K and V back to the linear maps that made them, and K back to its parts."""

from dataclasses import dataclass, replace

from torch import Tensor
from torch.fx import Node

from rocmfx import _torch
from rocmfx.passes import nodes, reading
from rocmfx.passes.attention import operands
from rocmfx.passes.attention.operands import Leeway, Operand
from rocmfx.passes.base import NearMiss
from rocmfx.passes.nodes import aten, is_call, operand, value
from rocmfx.passes.reading import is_one, same

_EMPTIES = (aten.new_empty.default, aten.empty.memory_format, aten.new_zeros.default)


@dataclass(frozen=True)
class Projected:
    """Matrices that are a view of a linear map's result. `path` is the nodes from them to it."""

    view: Operand
    path: tuple[Node, ...]

    @property
    def product(self) -> Node:
        return self.path[-1]

    @property
    def source(self) -> Node:
        return operand(self.product)

    @property
    def weight(self) -> Node:
        return operand(self.product, 1)

    @property
    def has_bias(self) -> bool:
        return nodes.arguments(self.product).get("bias") is not None


@dataclass(frozen=True)
class HeadRows:
    """Head h is made by `size` rows of a weight, from `start + h * step`."""

    heads: int
    size: int
    start: int
    step: int
    is_transposed: bool

    def of(self, weight: Tensor) -> Tensor:
        """Those rows, as a view [heads, size, inputs]."""
        weight = weight.T if self.is_transposed else weight
        first = min(self.start, weight.shape[0] - self.heads * self.step)
        by_head = weight.narrow(0, first, self.heads * self.step).unflatten(0, (self.heads, -1))
        return by_head.narrow(1, self.start - first, self.size)


@dataclass(frozen=True)
class Joined:
    """K as runs of its columns, in order, with the nodes and the writes that join them."""

    parts: list[Operand]
    scale: float
    path: list[Node]
    writes: tuple[Node, ...] = ()


def projected(start: Operand) -> Projected | None:
    """The linear map of which these matrices are a view, or a copy of a view."""
    copies: list[Node] = []
    for each in operands.upstream(start, Leeway()):
        views = _views(each.node)
        is_linear = is_call(views[-1], aten.linear.default, aten.matmul.default)
        if is_linear and value(operand(views[-1], 1)).dim() == 2:
            tensor, whole = value(each.node), value(views[-1])
            if _torch.storages(tensor) == _torch.storages(whole) and tensor.dtype == whole.dtype:
                return Projected(each, (*copies, *views))
        copies.append(each.node)
    return None


def _views(node: Node) -> list[Node]:
    """The node, then what it is a view of, and so on."""
    views = [node]
    while _torch.is_view(views[-1]) or reading.is_piece(views[-1]):
        views.append(operand(views[-1]))
    return views


def head_rows(found: Projected, batch: int, heads: int) -> HeadRows:
    """Which rows of the weight make each head. The view's strides say so, however it was made."""
    view, tensor, whole = found.view, value(found.view.node), value(found.product)
    if not same(view.lead_sizes(tensor), [batch, heads]) or len(view.order) != 4:
        raise NearMiss("the projection does not give each head of each sequence its own K and V")
    shape, strides = ([x[axis] for axis in view.order] for x in (tensor.shape, tensor.stride()))
    heads, size, width = nodes.constant([heads, shape[3], whole.shape[-1]], "a size")
    step = size if heads == 1 else _torch.guarded(strides[1])
    offset = tensor.storage_offset() - whole.storage_offset()
    start = _torch.hint(offset)  # pinned only at the end, as it may be a number of skipped keys
    wanted = shape[2] * width, step, width, 1
    is_in_order = whole.is_contiguous() and all(
        is_one(n) or same([a], [b]) for n, a, b in zip(shape, strides, wanted)
    )
    fits = size <= step and heads * step <= width and start + (heads - 1) * step + size <= width
    if not (is_in_order and fits and same([whole.numel()], [batch * shape[2] * width])):
        raise NearMiss("K and V do not take the projection's rows as sequences of keys, in order")
    is_transposed = found.product.target == aten.matmul.default
    return HeadRows(heads, size, _torch.guarded(offset), step, is_transposed)


def joined(k: Operand, leeway: Leeway) -> Joined:
    """K's parts, if `cat` joins them or they are copied into a new tensor. Else K is the one."""
    path, scaled = list[Node](), Joined([k], 1.0, [])
    for each in operands.upstream(k, leeway):
        if each.scale != scaled.scale:
            scaled = Joined([replace(each, scale=1.0)], each.scale, [*path])
        path.append(node := each.node)
        rank = value(node).dim()
        if is_call(node, *reading.JOINS):
            given = nodes.arguments(node)
            is_across = nodes.constant(given["dim"], "dim") % rank == each.columns
            if is_across and all(value(x).dim() == rank for x in given["tensors"]):
                parts = [replace(each, node=x, scale=1.0) for x in given["tensors"]]
                return Joined(parts, each.scale, path)
        elif is_call(node, *_EMPTIES) and each.columns == rank - 1 and (writes := _filling(node)):
            parts = [replace(each, node=operand(x, 1), scale=1.0) for x in writes]
            targets = [view for x in writes for view in _views(operand(x))]
            return Joined(parts, each.scale, [*path, *targets, *writes], writes)
    return scaled


def _filling(buffer: Node) -> tuple[Node, ...]:
    """The copies that fill its columns from first to last, before anything else reads it."""
    whole, copies, others = value(buffer), dict[int | None, Node](), []
    pending = [(buffer, user) for user in reading.readers(buffer)]
    for view, user in pending:
        if is_call(user, aten.slice.Tensor, aten.narrow.default, aten.alias.default):
            pending += [(user, each) for each in reading.readers(user)]
        elif is_call(user, aten.copy_.default) and user.args[0] is view:
            start = reading.first_column(value(view), whole)
            if start in copies or not _has_the_columns_of(user.args[1], view):
                return ()
            copies[start] = user
        else:
            others.append(user)
    filled, ordered = 0, []
    while copy := copies.pop(filled, None):
        ordered.append(copy)
        filled += _torch.guarded(value(copy).shape[-1])
    is_early = all(copy < other for copy in ordered for other in others)
    return tuple(ordered) if is_early and not copies and same([filled], whole.shape[-1:]) else ()


def _has_the_columns_of(source: object, target: Node) -> bool:
    """Whether copying broadcasts the source along its leading axes at most."""
    if not isinstance(source, Node) or not isinstance(value(source), Tensor):
        return False
    given, wanted = value(source).shape, value(target).shape
    return len(given) == len(wanted) and same(given[-2:], wanted[-2:])
