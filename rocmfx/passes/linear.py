"""Linear, however it is spelt, with the activation that follows it."""

import math
from collections.abc import Iterator, Sequence

from torch import Tensor
from torch.fx import Node

from rocmfx.options import Options
from rocmfx.passes import contractions, nodes
from rocmfx.passes.base import Match, NearMiss, Pass
from rocmfx.passes.fusions import products
from rocmfx.passes.linear_spelling import ANCHORS as ANCHORS
from rocmfx.passes.linear_spelling import Spelling as Spelling
from rocmfx.passes.linear_spelling import read_linear as read_linear
from rocmfx.passes.nodes import aten
from rocmfx.problems.linear import Linear
from rocmfx.problems.linear_gradients import BEING_TRAINED


def match_of(
    group: Sequence[Spelling],
    outputs: Sequence[Node],
    activation: str = "none",
    gated: bool = False,
) -> Match:
    """Products that share their input, as one problem."""
    first, count = group[0], len(group)
    biased = [each for each in group if each.bias is not None]
    is_plain = first.has_plain_bias

    def describe(x: Tensor, *operands: Tensor) -> Linear:
        weights = tuple(each.matrix(weight) for each, weight in zip(group, operands))
        given = dict(zip(biased, operands[count:])) if is_plain else {}
        biases = tuple(_scaled(given[each], each.beta) if each in given else None for each in group)
        return Linear(
            first.rows(x),
            weights,
            biases,
            activation=activation,
            gated=gated,
            scale=float(first.alpha),
        )

    def finish(results: tuple[Tensor, ...], x: Tensor, *operands: Tensor) -> tuple[Tensor, ...]:
        shaped = tuple(each.restore(y, x, w) for each, y, w in zip(group, results, operands))
        return shaped if is_plain else (shaped[0] + _scaled(operands[count], first.beta),)

    inputs = (
        first.x,
        *(each.weight for each in group),
        *(each.bias for each in biased if each.bias),
    )
    match = Match(inputs, tuple(outputs), describe, finish, tuple(each.node for each in group))
    if is_plain and all(each.keeps_rows for each in group):
        return products.offering(match, is_bare=activation == "none" and not gated)
    return match


def _scaled(bias: Tensor, beta: float) -> Tensor:
    return bias if beta == 1 else bias.float() * beta


def recognise(node: Node, options: Options) -> Iterator[Match]:
    if spelling := read_linear(node):
        if spelling.trains_weight:
            raise NearMiss(BEING_TRAINED)
        user = nodes.sole_user(node)
        if user and spelling.has_plain_bias and (activation := nodes.activation(user)):
            yield match_of([spelling], [user], activation)
        yield match_of([spelling], [node])


_ADDING = aten.addmm, aten.baddbmm


def _in_product(node: Node) -> int:
    left = node.args[1 if getattr(node.target, "overloadpacket", None) in _ADDING else 0]
    return math.prod(nodes.shape(node)) * nodes.shape(left)[-1]


def _in_tensordot(node: Node) -> int:
    shape, summed = nodes.shape(node.args[0]), nodes.arguments(node)["dims_self"]
    return math.prod(nodes.shape(node)) * math.prod(shape[axis] for axis in summed)


def _in_einsum(node: Node) -> int:
    """Operands are taken from left to right. A pair that sums over no shared axis is no product."""
    given = nodes.arguments(node)
    terms, right = nodes.einsum_sides(given["equation"])
    pairs = zip(terms, given["tensors"])
    held, *rest = (dict(zip(contractions.labels(term, x), nodes.shape(x))) for term, x in pairs)
    total, result = 0, contractions.labels(right, node)
    for position, sizes in enumerate(rest, start=1):
        kept = {*result, *(label for later in rest[position:] for label in later)}
        shared = held.keys() & sizes.keys()
        both = {x: max(held.get(x, 0), sizes.get(x, 0)) for x in held | sizes}
        if shared - kept:
            total += math.prod(both[label] for label in both.keys() & (shared | kept))
        held = {label: size for label, size in both.items() if label in kept}
    return total


_PRODUCTS = aten.linear, aten.matmul, aten.linalg_matmul, aten.mm, aten.bmm, aten.addmm
_MULTIPLICATIONS = {
    **dict.fromkeys((*_PRODUCTS, aten.baddbmm), _in_product),
    aten.tensordot: _in_tensordot,
    aten.einsum: _in_einsum,
}

PASS = Pass("linear", ANCHORS, recognise, _MULTIPLICATIONS)
