"""The products of experts, in their three spellings.

| Spelling | Is | With |
|---|---|---|
| sorted | `_grouped_mm(rows, weight, ends)` | rows that were sorted by expert |
| gathered | `weight[ids] @ row` | a copy of a weight for each slot |
| dense | `rows[E, T, K] @ weight` | every expert on every token |
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.fx import Node

from rocmfx import _torch
from rocmfx.passes import contractions, nodes
from rocmfx.passes.base import NearMiss
from rocmfx.passes.contractions import Factor, Labels
from rocmfx.passes.experts import weights
from rocmfx.passes.experts.rows import trains
from rocmfx.passes.experts.weights import Weight
from rocmfx.passes.nodes import aten, is_call, operand, value
from rocmfx.passes.reading import is_one, same

BATCHED = aten.bmm.default, aten.matmul.default, aten.einsum.default


def grouped_ops() -> list[Any]:
    """PyTorch's op, and the one that transformers has for other dtypes, once that is imported."""
    fallback = getattr(torch.ops.transformers, "grouped_mm_fallback", None)
    return [aten._grouped_mm.default, *([fallback.default] if fallback else [])]


@dataclass(frozen=True)
class Product:
    """Its result holds a row of N for each slot, in the order of `rows` or of the ids."""

    node: Node
    spelling: Literal["sorted", "gathered", "dense"]
    rows: Node
    weight: Weight
    routes: Node | None = None
    """The ends or the ids."""
    repeat: int = 1
    """The slots that share one of `rows` by broadcasting."""

    @property
    def slots(self) -> int:
        return value(self.node).numel() // self.weight.sizes[1]

    @property
    def dtype(self) -> torch.dtype:
        return value(self.node).dtype


def read(node: Node) -> Product | None:
    if is_call(node, *grouped_ops()):
        return _sorted(node)
    if not is_call(node, *BATCHED):
        return None
    try:
        pair, result = contractions.factors(node)
    except NearMiss:
        return None
    orders = [(pair[0], pair[1]), (pair[1], pair[0])]
    found = (_batched(node, x, w, result) for x, w in orders if len(w.labels) > 2)
    return min(filter(None, found), key=lambda each: each.spelling == "dense", default=None)


def _sorted(node: Node) -> Product:
    x, weight = operand(node), operand(node, 1)
    given = nodes.arguments(node)
    if (value(x).dim(), value(weight).dim()) != (2, 3):
        raise NearMiss("its grouped product is not of rows [S, K] and weights [E, K, N]")
    if given.get("bias") is not None or value(node).dtype != value(x).dtype:
        raise NearMiss("its grouped product has a bias or a dtype of its own")
    if not value(weight).numel():
        raise NearMiss(f"its weight is empty: its shape is {list(nodes.shape(weight))}")
    return Product(node, "sorted", x, weights.whole(weight, is_transposed=True), given["offs"])


def _batched(node: Node, x: Factor, w: Factor, result: Labels) -> Product | None:
    *lead, first, second = w.labels
    is_transposed = second in result
    output, summed = (second, first) if is_transposed else (first, second)
    if summed in result or any(_torch.surely(n <= 1) for n in value(w.node).shape[-2:]):
        return None
    own, theirs, results = _long(x), _long(w), _long(Factor(node, result))
    shared = [label for label in own if label in theirs]
    if not same([own[label] for label in shared], [theirs[label] for label in shared]):
        return None
    slots, rows = [label for label in lead if label in theirs], [*own][:-1]
    if [*own][-1:] != [summed]:
        return None
    is_by_slot = [*results] == [*slots, output] and rows == slots[: len(rows)]
    if is_by_slot and (found := weights.gathered(w.node, is_transposed, trains(node))):
        repeat = math.prod(theirs[label] for label in slots[len(rows) :])
        return Product(node, "gathered", x.node, *found, repeat=repeat)
    tokens = [label for label in rows if label not in theirs]
    is_by_expert = len(lead) == 1 == len(slots) and [*results] == [*slots, *tokens, output]
    if is_by_expert and rows in (tokens, [*slots, *tokens]) and _may_be_experts(w.node):
        weight, repeat = weights.whole(w.node, is_transposed), theirs[slots[0]]
        return Product(node, "dense", x.node, weight, repeat=repeat if rows == tokens else 1)
    return None


def _may_be_experts(weight: Node) -> bool:
    """Reading a block pins its weights' sizes, which must not befall any chain of products."""
    is_fixed = not any(map(_torch.is_symbolic, value(weight).shape))
    return is_fixed or bool(weight.graph.find_nodes(op="call_function", target=aten.topk.default))


def _long(factor: Factor) -> dict[str | int, int]:
    """The size of each axis that is longer than 1."""
    sizes = zip(factor.labels, value(factor.node).shape)
    return {label: size for label, size in sizes if not is_one(size)}
