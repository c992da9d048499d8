"""Mixtures of experts: a whole block where one can be read, and else each routed product."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from torch.fx import Node

from rocmfx import _torch
from rocmfx.options import Options
from rocmfx.passes import nodes
from rocmfx.passes.base import Match, NearMiss, Pass
from rocmfx.passes.experts import block, loops, matching, products

_SCALED = [
    getattr(nodes.aten, name).default
    for name in ("_scaled_grouped_mm", "_scaled_grouped_mm_v2")
    if hasattr(nodes.aten, name)
]


def recognise(anchor: Node, options: Options) -> Iterator[Match]:
    if anchor.target in loops.ANCHORS:
        loops.check(anchor)
        return
    if anchor.target in _SCALED:
        raise NearMiss("its rows are 8-bit codes too, and our experts take 16-bit rows")
    if (product := products.read(anchor)) is None:
        return
    if _torch.surely(nodes.value(anchor).numel() == 0):
        if product.routes is None:
            return
        raise NearMiss("there are no tokens")
    whole, why_alone = None, None
    try:
        found = block.read(product)
        whole = found and matching.of_block(found, options)
    except NearMiss as miss:
        if product.routes is None:  # by itself, it is only a batched product
            raise
        why_alone = str(miss)
    if whole:
        yield whole
    if product.routes is not None:
        yield matching.of_product(product, options, why_alone)


def _in_grouped(node: Node) -> int:
    left, right = nodes.shape(node.args[0]), nodes.shape(node.args[1])
    splits_depth = len(left) == len(right) == 2
    return math.prod(nodes.shape(node)[splits_depth:]) * left[-1]


class _Multiplications(Mapping[Any, Callable[[Node], int]]):
    """Looked up late, since a library may register its grouped product after we are imported."""

    def __iter__(self) -> Iterator[Any]:
        return (op.overloadpacket for op in products.grouped_ops())

    def __len__(self) -> int:
        return len(products.grouped_ops())

    def __getitem__(self, op: Any) -> Callable[[Node], int]:
        return dict.fromkeys(self, _in_grouped)[op]


def _anchors() -> Collection[Any]:
    return *products.grouped_ops(), *products.BATCHED, *loops.ANCHORS, *_SCALED


PASS = Pass("experts", nodes.Late(_anchors), recognise, _Multiplications())
