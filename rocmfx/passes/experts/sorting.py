"""Experts spelt with a sort: rows in the order of their experts, grouped products, and back.

An id of E or more, which expert parallelism gives to a slot that is another GPU's, sorts last. The
products skip such rows, and masks then make them zero.
"""

import torch
from torch.fx import Node

from rocmfx.passes import nodes
from rocmfx.passes.base import NearMiss
from rocmfx.passes.experts import gathered, rows, sums
from rocmfx.passes.experts.products import Product
from rocmfx.passes.experts.routing import Routing, Shares
from rocmfx.passes.nodes import aten, is_call, operand, value

_SORTS = aten.sort.default, aten.sort.stable
_ARGSORTS = aten.argsort.default, aten.argsort.stable
_PUTS = aten.index_put.default, aten.index_put_.default
_COPIES = aten.index_copy.default, aten.index_copy_.default
_FRESH = *rows.ZEROS, aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default
_COUNTABLE = *rows.INTEGERS, torch.float32, torch.float64


class Sorted(Routing):
    def __init__(self, last: Product) -> None:
        super().__init__(last)
        assert last.routes is not None
        self.ends = rows.integers(last.routes)
        self.ids = self._counted()
        self.order: Node | None = None  # the one sort of the ids that every step has to use
        self._is_sorted, self._is_masked, self._has_clamped_ids = True, False, False

    def _counted(self) -> Node:
        """The ids, of which the ends are the running counts."""
        total = rows.source(self.ends, _COUNTABLE)
        counts = (
            rows.source(operand(total), _COUNTABLE) if is_call(total, aten.cumsum.default) else None
        )
        if not is_call(counts, aten.histc.default) or value(total).dim() != 1:
            raise NearMiss("its offsets are not the cumsum of a histc of the ids")
        given, ids = nodes.arguments(counts), rows.source(operand(counts), _COUNTABLE)
        bins, low, high = (nodes.constant(given[name], name) for name in ("bins", "min", "max"))
        if call := rows.item(ids, 0, *_SORTS):
            ids = operand(call)
        # With a top of E, the last bin would take the id E too.
        tops = self.experts - 1, *([self.experts] if rows.is_top_k(ids, self.experts) else [])
        is_exact = (bins, low) == (self.experts, 0) and high in tops and high > 0
        if not is_exact or value(ids).dtype not in rows.INTEGERS:
            raise NearMiss(f"its histc does not count the ids from 0 to {self.experts - 1}")
        return rows.integers(ids)

    def _is_our_sort(self, call: Node | None) -> bool:
        if call is None or value(operand(call)).dim() != 1 or nodes.arguments(call)["descending"]:
            return False
        return rows.integers(operand(call)) is self.ids

    def _is_order(self, node: Node) -> bool:
        """Whether this gives each sorted row's slot. Two sorts might break ties differently."""
        node = rows.integers(node)
        if not self._is_our_sort(
            node if is_call(node, *_ARGSORTS) else rows.item(node, 1, *_SORTS)
        ):
            return False
        self.order = self.order or node
        return node is self.order

    def _in_order(self, node: Node) -> Node | None:
        """The `x` of `x[order]`, where x has an entry for each slot."""
        found = rows.looked_up(node)
        is_sorted = found and self._is_order(found[1])
        return found[0] if found and is_sorted and self._has_slots(found[0]) else None

    def _has_slots(self, node: Node) -> bool:
        return rows.equal(value(node).shape[0], self.last.slots)

    def _is_sorted_ids(self, node: Node) -> bool:
        node = rows.integers(node)
        if (unsorted := self._in_order(node)) is not None:
            return rows.integers(unsorted) is self.ids
        return self._is_our_sort(rows.item(node, 0, *_SORTS))

    def _is_token_of_row(self, node: Node, k: int) -> bool:
        node = rows.integers(node)
        is_floored = is_call(node, aten.floor_divide.default) or (
            is_call(node, aten.div.Tensor_mode) and node.kwargs["rounding_mode"] is not None
        )
        if is_floored and not rows.is_tensor(node.args[1]):
            return nodes.constant(node.args[1], "k") == k and self._is_order(operand(node))
        return k == 1 and self._is_order(node)

    def _unmasked(self, node: Node) -> Node | None:
        """The rows, if this makes zeros of just those that have no expert."""
        found = rows.zeroed(node)
        if not found or not rows.is_per_slot(found[1], node, self.last.slots):
            return None
        test = rows.source(found[1], ())
        if not is_call(test, aten.ge.Scalar if found[2] else aten.lt.Scalar):
            return None
        is_past = nodes.constant(test.args[1], "E") == self.experts
        return found[0] if is_past and self._is_sorted_ids(operand(test)) else None

    def skip(self, node: Node) -> Node:
        node = super().skip(node)
        return node if (inner := self._unmasked(node)) is None else self.skip(inner)

    def agrees_with(self, product: Product) -> bool:
        return product.routes is not None and rows.integers(product.routes) is self.ends

    def bias(self, added: Node, total: Node) -> Node | None:
        if not (found := self.looked_up_bias(added, total)):
            return None
        ids = rows.integers(found[1])
        if is_call(ids, *rows.CLAMPS):
            low, high = rows.bounds(ids)
            self._has_clamped_ids = True
            ids = operand(ids) if low <= 0 and high >= self.experts - 1 else ids
        return found[0] if self._is_sorted_ids(ids) else None

    def shares(self, factor: Node, is_input: bool) -> Shares:
        if not (is_input or self._is_sorted):
            return Shares(factor)
        if (unsorted := self._in_order(rows.source(factor, self.exact))) is None:
            raise NearMiss("its routing weights are not sorted as its rows are")
        return Shares(unsorted)

    def tokens(self, first: Product, node: Node, k: int) -> Node:
        found, width = rows.looked_up(node), first.weight.sizes[2]
        if found and rows.equal(rows.count(node), self.last.slots * width):
            table, index = found
            if self._is_token_of_row(index, k):
                return table
            repeated = rows.source(table, self.exact)
            if self._is_order(index) and gathered.repeats(repeated, k, width):
                return operand(repeated)
        raise NearMiss("its rows are not the tokens, in the order of the sorted ids")

    def step(self, before: Node, node: Node) -> None:
        if self._is_sorted and self._unmasked(node) is before:
            self._is_masked = True
        elif self._is_sorted and self._has_slots(before) and self._unsorted(node) is before:
            self._is_sorted = False
        else:
            super().step(before, node)

    def _unsorted(self, node: Node) -> Node | None:
        """What this puts back in the order of the slots."""
        if (found := rows.looked_up(node)) and self._is_inverse(rows.integers(found[1])):
            return found[0]
        if not (is_call(node, *_COPIES, *_PUTS) and is_call(node.args[0], *_FRESH)):
            return None
        given = nodes.arguments(node)
        if node.target in _COPIES:
            index, put = given["index"] if given["dim"] == 0 else None, given["source"]
        else:
            is_plain = len(given["indices"]) == 1 and not given["accumulate"]
            index, put = given["indices"][0] if is_plain else None, given["values"]
        is_whole = self._has_slots(node) and rows.equal(rows.count(put), rows.count(node))
        return put if is_whole and index is not None and self._is_order(index) else None

    def _is_inverse(self, node: Node) -> bool:
        if is_call(node, *_ARGSORTS):
            is_rising = value(node).dim() == 1 and not nodes.arguments(node)["descending"]
            return is_rising and self._is_order(operand(node))
        return is_call(node, *_COPIES, *_PUTS) and is_call(
            self._unsorted(node), aten.arange.default
        )

    def choices(self, total: Node, node: Node) -> int:
        if is_call(total, *sums.SCATTERED) and self._is_sorted and self._has_slots(node):
            given = nodes.arguments(total)
            k = nodes.constant(self.last.slots // value(total).shape[0], "k")
            is_plain = is_call(given["self"], *rows.ZEROS) and (given["dim"], given["alpha"]) == (
                0,
                1,
            )
            is_whole = rows.equal(rows.count(total) * k, rows.count(node))
            if is_plain and is_whole and self._is_token_of_row(given["index"], k):
                return k
        elif not self._is_sorted:
            return sums.choices(total, node, self.last.weight.sizes[1])
        raise NearMiss(sums.NOT_BY_TOKEN)

    def check(self, biases: list[Node | None], is_input_scaled: bool, keeps_zero: bool) -> None:
        if biases[-1] is not None and self._has_clamped_ids and not self._is_masked:
            raise NearMiss("a slot with no expert would keep the last expert's bias")
