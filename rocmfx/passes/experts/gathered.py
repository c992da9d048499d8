"""Experts spelt with a copy of a weight for each slot: `weight[ids] @ row`."""

from torch.fx import Node

from rocmfx.passes.base import NearMiss
from rocmfx.passes.experts import rows, sums
from rocmfx.passes.experts.products import Product
from rocmfx.passes.experts.routing import Routing, Shares
from rocmfx.passes.nodes import is_call, operand, value


class Gathered(Routing):
    wraps = True

    def __init__(self, last: Product) -> None:
        super().__init__(last)
        assert last.routes is not None
        self.ids = self._index = rows.integers(last.routes)
        if is_call(self.ids, *rows.CLAMPS) and rows.is_top_k(operand(self.ids), self.experts):
            low, high = rows.bounds(self.ids)
            if low <= 0 and high >= self.experts - 1:  # it changes nothing, so its launch is saved
                self.ids = operand(self.ids)

    def agrees_with(self, product: Product) -> bool:
        return product.routes is not None and rows.integers(product.routes) is self._index

    def bias(self, added: Node, total: Node) -> Node | None:
        found = self.looked_up_bias(added, total)
        return found[0] if found and rows.integers(found[1]) is self._index else None

    def shares(self, factor: Node, is_input: bool) -> Shares:
        node = rows.source(factor, ())
        if not is_input and self.mask is None and (found := rows.zeroed(node)):
            kept, mask, picks_zero = found
            if rows.equal(rows.count(mask), self.last.slots):
                self.mask, self.mask_drops = mask, picks_zero
                return Shares(kept)
        return Shares(factor)

    def tokens(self, first: Product, node: Node, k: int) -> Node:
        if first.repeat == k:
            return node
        if first.repeat == 1 and repeats(node, k, first.weight.sizes[2]):
            return operand(node)
        raise NearMiss(f"its rows are not the tokens, each {k} times")

    def choices(self, total: Node, node: Node) -> int:
        return sums.choices(total, node, self.last.weight.sizes[1])

    def step(self, before: Node, node: Node) -> None:
        found = rows.zeroed(node)
        is_mask = found and found[0] is before and rows.is_per_slot(found[1], node, self.last.slots)
        if not (found and is_mask) or self.mask is not None:
            return super().step(before, node)
        _, self.mask, self.mask_drops = found


def repeats(node: Node, k: int, width: int) -> bool:
    """Whether the node gives each row of this width k times."""
    growth = value(node).is_floating_point() and rows.grown(node)
    return bool(growth and rows.equal(growth[0], k) and rows.equal(growth[1], width))
