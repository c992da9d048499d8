"""Counting a graph's matrix arithmetic, to say what share of it each decision covers."""

from torch.fx import Node

from rocmfx import _torch
from rocmfx.passes.registry import PASSES


def flops(node: Node) -> int:
    """Multiplications and additions, at the sizes of the call being compiled; 0 for other ops."""
    op = getattr(node.target, "overloadpacket", None)
    count = next((each.multiplications[op] for each in PASSES if op in each.multiplications), None)
    try:
        return 2 * count(node) if count else 0
    except _torch.DataDependent:
        return 0
