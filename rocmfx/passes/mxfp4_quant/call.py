"""One quantisation in a graph, however it was spelled."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch.fx import Node


@dataclass(frozen=True)
class Call:
    x: Node
    results: Mapping[Node, int]
    """0 for a node that holds the codes, 1 for one that holds the scales."""
    nodes: frozenset[Node]
    """All that does the quantising."""
    scale_mode: str
    shuffle: bool = False
    like_torchao: bool = False
