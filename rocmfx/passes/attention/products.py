"""The two products of attention, by `matmul`, `bmm`, `baddbmm` or `einsum`, as labelled axes."""

from torch.fx import Node

from rocmfx.passes.attention.operands import Operand
from rocmfx.passes.base import NearMiss
from rocmfx.passes.contractions import Factor, Labels, factors
from rocmfx.passes.nodes import aten, value

PRODUCTS = (
    *(aten.matmul.default, aten.bmm.default, aten.mm.default),
    *(aten.baddbmm.default, aten.einsum.default),
)


def _operand(factor: Factor, lead: Labels, rows: str | int, columns: str | int) -> Operand:
    labels = factor.labels
    if not {*labels} <= {*lead, rows, columns}:
        raise NearMiss("a product sums over more than one axis")
    axes = tuple((labels.index(x),) if x in labels else () for x in lead)
    return Operand(factor.node, axes, (labels.index(rows),), labels.index(columns))


def queries_and_keys(product: Node) -> tuple[Operand, Operand]:
    """Q and K of the product whose result's last axis is the keys."""
    (q, k), result = factors(product)
    if len(result) < 2:
        raise NearMiss("its scores are a vector, not a matrix")
    *lead, query, key = result
    q, k = (k, q) if key in q.labels else (q, k)
    summed = [label for label in q.labels if label not in result]
    if key in q.labels or query in k.labels or not summed or summed[0] not in k.labels:
        raise NearMiss("the last two axes of its scores are not queries and keys")
    q_size, k_size = (value(x.node).shape[x.labels.index(summed[0])] for x in (q, k))
    if q_size != k_size:
        raise NearMiss("its first product broadcasts the axis that it sums over")
    return _operand(q, lead, query, summed[0]), _operand(k, lead, key, summed[0])


def values(product: Node, weights: Node) -> tuple[Operand, list[int]]:
    """V, and for each axis of the product which of [..., query, feature] it is."""
    (p, v), result = factors(product)
    p, v = (p, v) if p.node is weights else (v, p)
    *lead, query, key = p.labels
    features = [label for label in result if label not in p.labels]
    if v.node is weights or key in result or key not in v.labels or query in v.labels:
        raise NearMiss("the second product does not sum the probabilities over their keys")
    if len(features) != 1 or len(result) != len(p.labels):
        raise NearMiss("the second product does not keep the batch and heads of the first")
    if value(v.node).shape[v.labels.index(key)] != value(weights).shape[-1]:
        raise NearMiss("its second product broadcasts the axis that it sums over")
    order = [*lead, query, *features]
    return _operand(v, lead, key, features[0]), [order.index(label) for label in result]
