"""Reading a whole block of experts: from the tokens, through two products, to the sum."""

import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace

from torch.fx import Node

from rocmfx import _torch
from rocmfx.passes import nodes
from rocmfx.passes.base import NearMiss
from rocmfx.passes.experts import gating, products, rows, sums
from rocmfx.passes.experts.dense import Dense
from rocmfx.passes.experts.gathered import Gathered
from rocmfx.passes.experts.products import Product
from rocmfx.passes.experts.routing import Routing, Shares
from rocmfx.passes.experts.sorting import Sorted
from rocmfx.passes.nodes import aten, is_call, name_of, operand, value
from rocmfx.passes.reading import readers
from rocmfx.problems.experts import Gating

_ROUTINGS: dict[str, Callable[[Product], Routing]] = {
    "sorted": Sorted,
    "gathered": Gathered,
    "dense": Dense,
}
_MOST_STEPS = 40
_NO_SHARES = "no routing weights scale its results or its rows"
_MOVES = (
    *(operator.getitem, *nodes.CASTS, *nodes.COPIES, aten.index.Tensor, aten.index_select.default),
    *(aten.index_copy.default, aten.index_copy_.default),
    *(aten.index_put.default, aten.index_put_.default),
    *(aten.masked_fill.Scalar, aten.masked_fill_.Scalar),
    *(aten.where.self, aten.where.ScalarOther, aten.where.ScalarSelf),
)


@dataclass(frozen=True)
class Layer:
    """Some of the outputs of a product, with its bias."""

    product: Product
    bias: Node | None
    taken: range | None = None
    """None for all of them."""


@dataclass(frozen=True)
class Block:
    routing: Routing
    tokens: Node
    shares: Shares
    is_input_scaled: bool
    gating: Gating
    gate: Layer
    up: Layer | None
    down: Layer
    result: Node
    k: int

    @property
    def layers(self) -> list[Layer]:
        return [layer for layer in (self.gate, self.up, self.down) if layer]


def read(first: Product) -> Block | None:
    """The block that starts with this product. None if no second product and sum follow it."""
    between = _way([first.node], lambda node: _is_second(node, first))
    last = between and products.read(between[-1])
    onward = last and _way([last.node], lambda node: is_call(node, *sums.SUMS))
    if not (last and onward):
        return None
    routing = _ROUTINGS[last.spelling](last)
    down, shares, k = _read_results(routing, onward)
    form, gate, up = _read_hidden(routing, last)
    if first.node not in (layer.product.node for layer in (gate, up or gate)):
        raise NearMiss("a product of other experts leads to its hidden rows")
    node = routing.skip(gate.product.rows)
    if up and (routing.skip(up.product.rows), up.product.repeat) != (node, gate.product.repeat):
        raise NearMiss("its gate and up read different rows")
    if is_input_scaled := shares is None:
        if gate.product.repeat != 1:  # a token has one row, which cannot hold each slot's share
            raise NearMiss(_NO_SHARES)
        node, shares = _read_scaled_input(routing, node)
    assert shares is not None
    tokens = routing.tokens(gate.product, node, k)
    if isinstance(routing, Dense):
        k = nodes.constant(value(routing.ids).shape[1], "k")
    if not rows.equal(
        rows.count(tokens) * k, rows.count(routing.ids) * gate.product.weight.sizes[2]
    ):
        raise NearMiss(f"it does not have {k} ids for each token")
    keeps_zero = all(low <= 0 <= high for low, high in (form.before, form.after))
    routing.check([x.bias for x in (gate, up or gate, down)], is_input_scaled, keeps_zero)
    result = onward[-1]
    while (user := nodes.sole_user(result)) and _narrows(user, result, last):
        result = user
    return Block(routing, tokens, shares, is_input_scaled, form, gate, up, down, result, k)


def _is_second(node: Node, first: Product) -> bool:
    found = products.read(node)
    return found is not None and found.spelling == first.spelling


def _way(start: list[Node], is_end: Callable[[Node], bool]) -> list[Node] | None:
    """The shortest way on to such a node, through ones that only move or change elements."""
    ways, seen = [start], set[Node]()
    for way in ways:
        for user in readers(way[-1]):
            if is_end(user):
                return [*way, user]
            is_light = _torch.is_view(user) or _is_elementwise(user) or is_call(user, *_MOVES)
            if is_light and user not in seen and len(seen) < _MOST_STEPS:
                seen.add(user)
                ways.append([*way, user])
    return None


def _is_elementwise(node: Node) -> bool:
    others = *rows.ADDS, *rows.PRODUCTS, *rows.CLAMPS, aten.square.default
    return _torch.is_elementwise(node) or is_call(node, *others) or bool(nodes.activation(node))


def _narrows(node: Node, result: Node, last: Product) -> bool:
    is_cast = nodes.is_cast(node) and node.args[0] is result
    return is_cast and value(node).dtype == last.dtype


def _read_results(routing: Routing, way: list[Node]) -> tuple[Layer, Shares | None, int]:
    """The second product with its bias, the shares unless they came before it, and k."""
    last, bias, shares, is_fresh = routing.last, None, None, True
    *steps, total = way
    for before, node in itertools.pairwise(steps):
        if rows.keeps(node, routing.exact) and node.args[0] is before:
            continue
        other = next((x for x in node.args[:2] if x is not before and rows.is_tensor(x)), None)
        if not (isinstance(other, Node) and rows.equal(rows.count(node), rows.count(before))):
            routing.step(before, node)
        elif is_fresh and _is_sum(node) and (bias := routing.bias(other, node)):
            pass
        elif shares is None and is_call(node, *rows.PRODUCTS):
            if not rows.is_per_slot(other, node, last.slots):
                raise NearMiss("its results are scaled by something other than a number a row")
            shares = routing.shares(other, is_input=False)
        else:
            routing.step(before, node)
        is_fresh = False
    k = routing.choices(total, steps[-1])
    if (factor := sums.weighting(total, steps[-1])) is not None:
        if shares is not None:
            raise NearMiss("its results are scaled twice")
        shares = routing.shares(factor, is_input=False)
    if value(total).dtype not in routing.exact[:2] or last.repeat != 1:
        raise NearMiss(sums.NOT_BY_TOKEN)
    return Layer(last, bias), shares, k


def _is_sum(node: Node) -> bool:
    is_add = is_call(node, *rows.ADDS) and nodes.arguments(node)["alpha"] == 1
    return is_add and rows.is_tensor(node.args[1])


def _read_hidden(routing: Routing, last: Product) -> tuple[Gating, Layer, Layer | None]:
    form, gate, up = gating.read(last.rows, routing.skip)
    every = range(gate.width)
    if up and up.node is gate.node and (gate.taken, up.taken) == (every[::2], every[1::2]):
        return form._replace(interleaved=True), replace(_layer(routing, gate), taken=None), None
    if any(columns.taken.step != 1 for columns in (gate, up or gate)):
        raise NearMiss("its gate is not the even outputs, with up the odd ones")
    return form, _layer(routing, gate), _layer(routing, up) if up else None


def _layer(routing: Routing, columns: gating.Columns) -> Layer:
    node, bias = columns.node, None
    for left, right in itertools.permutations(node.args[:2]) if _is_sum(node) else ():
        assert isinstance(left, Node) and isinstance(right, Node)
        if rows.equal(rows.count(left), rows.count(node)) and (bias := routing.bias(right, node)):
            node = routing.skip(left)
            break
    if (product := products.read(node)) is None:
        raise NearMiss(f"its hidden rows pass through {name_of(node)}, which no kernel applies")
    last, (experts, width, _) = routing.last, product.weight.sizes
    is_alike = (product.spelling, product.dtype, experts) == (
        last.spelling,
        last.dtype,
        routing.experts,
    )
    if not (is_alike and routing.agrees_with(product)):
        raise NearMiss("its products give their rows to different experts")
    if len(columns.taken) != last.weight.sizes[2] or columns.width != width:
        raise NearMiss("its rows are cut up between the products")
    return Layer(product, bias, None if len(columns.taken) == width else columns.taken)


def _read_scaled_input(routing: Routing, node: Node) -> tuple[Node, Shares]:
    is_product = is_call(node, *rows.PRODUCTS) and rows.is_tensor(node.args[1])
    for x, factor in (
        itertools.permutations((operand(node), operand(node, 1))) if is_product else ()
    ):
        is_whole = rows.equal(rows.count(x), rows.count(node))
        if is_whole and rows.is_per_slot(factor, node, routing.last.slots):
            return routing.skip(x), routing.shares(factor, is_input=True)
    raise NearMiss(_NO_SHARES)
