"""Experts that all run on every token, and are then scaled by scores that are mostly zero.

Only the experts that `topk` chose are run. That is exact wherever the others' work is finite.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Node

from rocmfx.passes import nodes
from rocmfx.passes.base import NearMiss
from rocmfx.passes.experts import rows, sums
from rocmfx.passes.experts.products import Product
from rocmfx.passes.experts.routing import Routing, Shares
from rocmfx.passes.nodes import aten, is_call, operand, value
from rocmfx.passes.reading import number_in, permutation, same

_SCATTERS = aten.scatter.src, aten.scatter_.src
_FULL = aten.full.default, aten.full_like.default, aten.new_full.default
_NOT_ZERO = "every expert runs on every token, and its scores are not provably zero outside a topk"


class Dense(Routing):
    @property
    def _tokens(self) -> int:
        return self.last.slots // self.experts

    def agrees_with(self, product: Product) -> bool:
        return rows.equal(product.slots, self.last.slots)

    def bias(self, added: Node, total: Node) -> Node | None:
        whole, table = value(total).shape, rows.source(added, self.exact)
        fits = len(whole) == 3 and same(value(added).shape, [self.experts, 1, whole[2]])
        is_table = fits and same(value(table).shape, [self.experts, whole[2]])
        return table if is_table and rows.equal(whole[1], self._tokens) else None

    def shares(self, factor: Node, is_input: bool) -> Shares:
        node = rows.source(factor, self.exact)
        is_flipped = is_call(node, aten.numpy_T.default) and value(node).dim() == 2
        if is_flipped or permutation(node) == [1, 0]:
            node = operand(node)
        elif not rows.equal(self._tokens, 1):
            raise NearMiss(_NOT_ZERO)
        steps: list[Callable[[Tensor], Tensor]] = []
        zero = 0.0  # what the scores that are not chosen have to be, at this node
        while same(value(node).shape, [self._tokens, self.experts]) and node.args:
            if is_call(node, *_SCATTERS) and self._is_chosen_among(node, zero):
                self.ids = operand(node, 2)
                return Shares(operand(node, 3), functools.partial(_through, steps[::-1]))
            if rows.keeps(node, self.exact):
                steps.append(functools.partial(Tensor.to, dtype=value(node).dtype))
            elif zero == 0 and (squash := _squash(node)):
                steps, zero = [*steps, squash], -math.inf
            else:
                break
            node = operand(node)
        raise NearMiss(_NOT_ZERO)

    def _is_chosen_among(self, scatter: Node, zero: float) -> bool:
        """Whether it puts numbers at a topk's indices, in a tensor that is otherwise `zero`."""
        base, ids, chosen = operand(scatter), operand(scatter, 2), operand(scatter, 3)
        top = rows.item(ids, 1, aten.topk.default)
        if top is None or not rows.is_top_k(ids, self.experts):
            return False
        fill = number_in(nodes.arguments(base)["fill_value"]) if is_call(base, *_FULL) else None
        axes = nodes.constant([scatter.args[1], nodes.arguments(top)["dim"]], "dim")
        return (
            (0 if is_call(base, *rows.ZEROS) else fill) == zero
            and all(axis in (1, -1) for axis in axes)
            and same(value(ids).shape, value(chosen).shape)
            and rows.equal(value(ids).shape[0], self._tokens)
        )

    def tokens(self, first: Product, node: Node, k: int) -> Node:
        if first.repeat != 1:
            return node
        growth, whole = rows.grown(node), self._tokens * first.weight.sizes[2]
        if growth and same(growth, [self.experts, whole]):
            return operand(node)
        raise NearMiss("its experts do not all get the same tokens")

    def choices(self, total: Node, node: Node) -> int:
        if not same(sums.summed(total, node), [self.experts, rows.count(total)]):
            raise NearMiss(sums.NOT_BY_TOKEN)
        return self.experts

    def check(self, biases: list[Node | None], is_input_scaled: bool, keeps_zero: bool) -> None:
        if is_input_scaled and (any(biases) or not keeps_zero):
            raise NearMiss("an expert whose input is scaled to zero still adds something")


def _squash(node: Node) -> Callable[[Tensor], Tensor] | None:
    """What the node does to the chosen scores, if it makes zero of minus infinity."""
    if is_call(node, aten.sigmoid.default):
        return torch.sigmoid
    if is_call(node, aten.softmax.int) and nodes.constant(node.args[1], "dim") in (1, -1):
        return functools.partial(torch.softmax, dim=1, dtype=value(node).dtype)
    return None


def _through(steps: list[Callable[[Tensor], Tensor]], shares: Tensor) -> Tensor:
    return functools.reduce(lambda tensor, step: step(tensor), steps, shares)
