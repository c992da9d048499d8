"""Counting a graph's matrix arithmetic, to say what share of it each decision covers."""

import math
from typing import Any

import torch
from torch.fx import Node

from rocmfx import _torch

aten = torch.ops.aten

# The argument whose last axis is summed over.
_PRODUCTS = {
    aten.linear: 0,
    aten.matmul: 0,
    aten.mm: 0,
    aten.bmm: 0,
    aten.addmm: 1,
    aten.baddbmm: 1,
}
_CONVOLUTIONS = (aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution)


def flops(node: Node) -> int:
    """Multiplications and additions, at the sizes of the call being compiled; 0 for other ops."""
    try:
        return 2 * _multiplications(node, getattr(node.target, "overloadpacket", None))
    except _torch.DataDependent:
        return 0


def _multiplications(node: Node, op: Any) -> int:
    if op in _PRODUCTS:
        return math.prod(_shape(node)) * _shape(node.args[_PRODUCTS[op]])[-1]
    if op in _CONVOLUTIONS:
        return math.prod(_shape(node)) * math.prod(_shape(node.args[1])[1:])
    if op is aten.scaled_dot_product_attention:
        (*rows, value_size), (*_, keys, key_size) = _shape(node), _shape(node.args[1])
        return math.prod(rows) * keys * (key_size + value_size)
    if op is aten.einsum:
        given = _torch.bind_arguments(node)
        left, _, right = given["equation"].replace(" ", "").partition("->")
        term = left.split(",")[0]
        axes = zip(reversed(term.rpartition("...")[2]), reversed(_shape(given["tensors"][0])))
        return math.prod(_shape(node)) * math.prod(
            size for letter, size in axes if letter not in right
        )
    return 0


def _shape(node: Any) -> list[int]:
    return [_torch.hint(size) for size in node.meta["val"].shape]
