"""Sibling projections of one input, such as Q, K and V, or gate and up, as one product."""

from collections.abc import Iterator

from torch.fx import Node

from rocmfx.options import Options
from rocmfx.passes import linear, nodes
from rocmfx.passes.base import Match, Pass
from rocmfx.passes.fusions import adapters
from rocmfx.passes.linear_spelling import Spelling, gating

# Merging moves later products up to the first, so their results live longer. Every layer of a
# decoder projects the same encoder output, and those must not all be held at once.
MOST_SIBLINGS = 4
# An adapter's few outputs gain nothing, and their odd width would spoil the group.
_WIDEST_RATIO = 32


def recognise(node: Node, options: Options) -> Iterator[Match]:
    first = linear.read_linear(node)
    if first is None or not first.has_plain_bias or nodes.excluding(node, options):
        return
    if first.trains_weight:  # the `linear` pass says so
        return
    names = _names(first.x)
    readers = sorted({user for x in names for user in x.users if node < user})
    later = (each for each in map(linear.read_linear, readers) if each and each.x in names)
    siblings = [each for each in later if _can_join(first, each, options)]
    group = [first, *siblings][:MOST_SIBLINGS]
    if len(group) == 2:
        yield from filter(None, (_gated(*group), _gated(*reversed(group))))
    if len(group) > 1:
        yield linear.match_of(group, [each.node for each in group])


def _names(x: Node) -> list[Node]:
    """`x` and its casts to its own dtype, which later nodes read in its place."""
    casts = (y for y in x.users if nodes.is_cast(y) and nodes.operand(y) is x)
    return [
        x,
        *(z for y in casts if nodes.value(y).dtype == nodes.value(x).dtype for z in _names(y)),
    ]


def _can_join(first: Spelling, other: Spelling, options: Options) -> bool:
    def kind(each: Spelling) -> object:
        dtype = nodes.value(each.node).dtype
        return each.x_axes, each.depth, each.alpha, dtype, adapters.is_down(each)

    if (
        kind(first) != kind(other)
        or not other.has_plain_bias
        or other.trains_weight
        or nodes.excluding(other.node, options)
    ):
        return False
    return are_comparable(first, other)


def are_comparable(first: Spelling, other: Spelling) -> bool:
    return first.width <= other.width * _WIDEST_RATIO and other.width <= first.width * _WIDEST_RATIO


def _gated(gate: Spelling, up: Spelling) -> Match | None:
    if gate.result_axes != up.result_axes or not (found := gating(gate.node, up.node)):
        return None
    return linear.match_of([gate, up], [found[0]], found[1], gated=True)


PASS = Pass("merge_linears", linear.ANCHORS, recognise)
