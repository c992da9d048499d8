"""Sibling projections of one input, such as Q, K and V, or gate and up, as one product."""

from collections.abc import Iterator

from torch.fx import Node

from rocmfx.options import Options
from rocmfx.passes import linear, nodes
from rocmfx.passes.base import Match, Pass
from rocmfx.passes.linear import Spelling
from rocmfx.passes.nodes import aten

# Merging moves later products up to the first, so their results live longer. Every layer of a
# decoder projects the same encoder output, and those must not all be held at once.
_MOST_SIBLINGS = 4
# An adapter's few outputs gain nothing, and their odd width would spoil the group.
_WIDEST_RATIO = 32


def recognise(node: Node, options: Options) -> Iterator[Match]:
    first = linear.read_linear(node)
    if first is None or not first.has_plain_bias or nodes.excluding(node, options):
        return
    later = (linear.read_linear(user) for user in sorted(first.x.users) if node < user)
    siblings = [each for each in later if each and _can_join(first, each, options)]
    group = [first, *siblings][:_MOST_SIBLINGS]
    if len(group) == 2:
        yield from filter(None, (_gated(*group), _gated(*reversed(group))))
    if len(group) > 1:
        yield linear.match_of(group, [each.node for each in group])


def _can_join(first: Spelling, other: Spelling, options: Options) -> bool:
    def kind(each: Spelling) -> object:
        return each.x, each.x_axes, each.depth, each.alpha, nodes.value(each.node).dtype

    if (
        kind(first) != kind(other)
        or not other.has_plain_bias
        or nodes.excluding(other.node, options)
    ):
        return False
    return first.width <= other.width * _WIDEST_RATIO and other.width <= first.width * _WIDEST_RATIO


def _gated(gate: Spelling, up: Spelling) -> Match | None:
    """`activation(gate(x)) * up(x)`."""
    activated, product = nodes.sole_user(gate.node), nodes.sole_user(up.node)
    activation = nodes.activation(activated)
    if not (activated and activation and nodes.is_call(product, aten.mul.Tensor, aten.mul_.Tensor)):
        return None
    same_axes = gate.result_axes == up.result_axes
    if nodes.sole_user(activated) is not product or not same_axes:
        return None
    if nodes.value(gate.node).shape != nodes.value(up.node).shape:
        return None
    return linear.match_of([gate, up], [product], activation, gated=True)


PASS = Pass("merge_linears", linear.ANCHORS, recognise)
