"""Products by `matmul`, `bmm`, `baddbmm` or `einsum`, as two factors with labelled axes."""

from dataclasses import dataclass

from torch.fx import Node

from rocmfx.passes import nodes
from rocmfx.passes.base import NearMiss
from rocmfx.passes.nodes import aten, value

Labels = list[str | int]


@dataclass(frozen=True)
class Factor:
    node: Node
    labels: Labels


def factors(product: Node) -> tuple[list[Factor], Labels]:
    """Axes that an ellipsis or broadcasting covers are labelled by their distance from the end."""
    if product.target == aten.einsum.default:
        given = nodes.arguments(product)
        equation, operands = given["equation"], given["tensors"]
    else:
        first = 1 if product.target == aten.baddbmm.default else 0
        equation, operands = "...ij,...jk->...ik", product.args[first : first + 2]
    if len(operands) != 2 or any(value(x).dim() < 2 for x in operands):
        raise NearMiss("a product is not of two matrices")
    terms, right = nodes.einsum_sides(equation)
    found = [Factor(x, labels(text, x)) for x, text in zip(operands, terms)]
    if any(len({*factor.labels}) < len(factor.labels) for factor in found):
        raise NearMiss("a product takes a diagonal")
    return found, labels(right, product)


def labels(text: str, node: Node) -> Labels:
    before, _, after = text.partition("...")
    return [*before, *range(len(before) + len(after) - value(node).dim(), 0), *after]
