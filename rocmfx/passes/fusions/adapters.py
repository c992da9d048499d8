"""An unmerged LoRA: two thin products of a layer's input, which are added to its result."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from torch.fx import Node

from rocmfx.passes import nodes, reading
from rocmfx.passes.base import LeftAlone
from rocmfx.passes.fusions import norms, sums
from rocmfx.passes.linear_spelling import Spelling, read_linear
from rocmfx.passes.nodes import is_call, operand, value
from rocmfx.passes.reading import Inputs, Values
from rocmfx.problems.parts import Adapter
from rocmfx.problems.produced import DTYPES


@dataclass(frozen=True)
class FoundAdapter:
    node: Node
    """The layer's result with the adapter's, in the layer's dtype."""
    down: Spelling
    up: Spelling
    scale: float

    def reader(self, inputs: Inputs) -> Callable[[Values], Adapter]:
        """Add its weights to `inputs`, and return how to describe it from their values."""
        down, up = inputs.read(self.down.weight), inputs.read(self.up.weight)
        return lambda values: Adapter(
            self.down.matrix(down(values)), self.up.matrix(up(values)), self.scale
        )


def read(product: Node, x: Node, taken: Collection[Node]) -> FoundAdapter | LeftAlone | None:
    """The adapter that is added to `product`, whose input is `x`."""
    last, total = sums.onward(product)
    while total and _widens(total):
        last, total = sums.onward(total)
    if not (total and total not in taken and (pair := sums.terms(total, last))):
        return None
    update, scale = _unscaled(pair[pair[0] is last])
    up = _plain_product(update)
    lowered, more = _unscaled(up.x) if up else (None, 1.0)
    down = lowered and _plain_product(lowered)
    if not (up and down) or {down.node, up.node} & {*taken}:
        return None
    if _unwidened(down.x) is not _unwidened(x) or down.width >= value(x).shape[-1]:
        return None
    result = _narrowed(total, product)
    if result is None and (user := nodes.sole_user(total)) and sums.terms(user, total):
        return LeftAlone(up.node, "another term joins its wider sum, as with two active adapters")
    if result is None:
        return LeftAlone(up.node, "the adapter's sum is in another dtype than the layer's result")
    steps = norms.between([pair[pair[0] is last]], [down.x, down.weight, up.weight])
    if reader := norms.other_reader(steps, {*steps, total}):
        return LeftAlone(up.node, f"the adapter's product is also {reading.use_by(reader)}")
    if down.bias or up.bias:
        return LeftAlone(up.node, "the adapter has a bias")
    return FoundAdapter(result, down, up, scale * more * down.alpha * up.alpha)


def is_down(product: Spelling) -> bool:
    """Whether it narrows its input for another product alone, as an adapter's first one does."""
    last, user = sums.onward(product.node)
    up = user and read_linear(user)
    return bool(up and up.x is last and product.width < min(up.width, value(product.x).shape[-1]))


def _plain_product(node: Node) -> Spelling | None:
    spelling = read_linear(node)
    is_plain = spelling and spelling.keeps_rows and value(node).dtype in DTYPES
    return spelling if is_plain else None


def _unscaled(node: Node) -> tuple[Node, float]:
    """What this is a multiple of, but for casts between floats, and the factor."""
    scale = 1.0
    while True:
        if norms.same_rows(node) or _is_float_cast(node):
            node = operand(node)
            continue
        factors = node.all_input_nodes if is_call(node, *reading.SCALINGS) else ()
        found = ((x, reading.multiplier(node, x)) for x in factors if _has_rows(x))
        inner, factor = next((pair for pair in found if pair[1]), (node, None))
        if factor is None:
            return node, scale
        node, scale = inner, scale * factor


def _has_rows(node: Node) -> bool:
    return getattr(value(node), "ndim", 0) > 0


def _is_float_cast(node: Node) -> bool:
    return nodes.is_cast(node) and all(value(x).dtype in DTYPES for x in (node, operand(node)))


def _widens(node: Node) -> bool:
    return _is_float_cast(node) and value(node).itemsize > value(operand(node)).itemsize


def _unwidened(node: Node) -> Node:
    while norms.same_rows(node) or _widens(node):
        node = operand(node)
    return node


def _narrowed(total: Node, product: Node) -> Node | None:
    """The sum in the product's dtype, after the cast that adapters in fp32 end with."""
    user = nodes.sole_user(total)
    result = user if nodes.is_cast(user) and operand(user) is total else total
    is_like = (value(x).dtype == value(product).dtype for x in (result, total))
    return next((x for x, like in zip((result, total), is_like) if like), None)
