"""The sum that ends a block of experts."""

import math

from torch.fx import Node

from rocmfx.passes import contractions, nodes
from rocmfx.passes.base import NearMiss
from rocmfx.passes.experts import rows
from rocmfx.passes.nodes import aten, is_call, value

SCATTERED = aten.index_add.default, aten.index_add_.default
SUMS = aten.sum.dim_IntList, aten.einsum.default, *SCATTERED

NOT_BY_TOKEN = "its results are not summed over each token's experts"


def summed(total: Node, node: Node) -> tuple[int, int]:
    """The size of the axis of `node` that `total` sums, and how many elements come after it."""
    shape = value(node).shape
    if is_call(total, aten.sum.dim_IntList):
        axes = nodes.constant(nodes.arguments(total)["dim"] or (), "dim")
    elif is_call(total, aten.einsum.default):
        pair, result = contractions.factors(total)
        labels = next(factor.labels for factor in pair if factor.node is node)
        is_in_order = result == [label for label in labels if label in result]
        axes = [axis for axis, label in enumerate(labels) if label not in result and is_in_order]
    else:
        axes = ()
    if len(axes) != 1 or not rows.equal(rows.count(total) * shape[axes[0]], rows.count(node)):
        raise NearMiss(NOT_BY_TOKEN)
    return shape[axes[0]], math.prod(shape[axes[0] % len(shape) + 1 :])


def weighting(total: Node, node: Node) -> Node | None:
    """The shares, if `total` is an einsum, which multiplies as it sums."""
    if not is_call(total, aten.einsum.default):
        return None
    pair, _ = contractions.factors(total)
    own, other = pair if pair[0].node is node else pair[::-1]
    if other.labels != own.labels[:-1] or value(other.node).shape != value(node).shape[:-1]:
        raise NearMiss(NOT_BY_TOKEN)
    return other.node


def choices(total: Node, node: Node, width: int) -> int:
    """k, provided that `total` adds up each k neighbouring rows of `node`, of this width."""
    k, after = summed(total, node)
    if not rows.equal(after, width):
        raise NearMiss(NOT_BY_TOKEN)
    return nodes.constant(k, "the experts of a token")
