"""One 8-bit quantisation in a graph, however it was spelled."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch.fx import Node

from rocmfx.problems.quant_8bit import Rule


@dataclass(frozen=True)
class Call:
    x: Node
    block: int
    """How many consecutive elements share a scale. It may be symbolic."""
    results: Mapping[Node, int]
    """0 for a node that holds the codes, 1 for one that holds the scales."""
    nodes: frozenset[Node]
    """All that does the quantising, and nothing else."""
    format: torch.dtype
    rule: Rule
