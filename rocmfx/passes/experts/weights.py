"""The experts' weights, as the graph has them: plain, dequantised from MXFP4, or to quantise."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Node

from rocmfx import _torch
from rocmfx._torch import retrace
from rocmfx.passes import nodes
from rocmfx.passes.experts import rows
from rocmfx.passes.nodes import is_call, operand, value
from rocmfx.passes.reading import permutation
from rocmfx.problems import HALVES
from rocmfx.problems.experts import Bank
from rocmfx.problems.mxfp4_quant import DEQUANTIZE, why_not_blocks


@dataclass(frozen=True)
class Weight:
    nodes: tuple[Node, ...]
    """The weight of three axes, or its codes and its scales."""
    is_transposed: bool
    """It is `[E, K, N]`."""

    def bank(self, *tensors: Tensor) -> Bank:
        weight = tensors[0].mT if self.is_transposed else tensors[0]
        return Bank(weight, scales=tensors[1] if self.is_4bit else None)

    @property
    def sizes(self) -> tuple[int, int, int]:
        """E, N and K."""
        experts, width, depth = value(self.nodes[0]).shape
        if self.is_transposed:
            return experts, depth, width
        return experts, width, 2 * depth if self.is_4bit else depth

    @property
    def is_4bit(self) -> bool:
        return len(self.nodes) > 1

    def why_not_quantisable(self) -> str | None:
        root = self.nodes[0]
        while _torch.is_view(root):
            root = operand(root)
        if not retrace.is_parameter(root):
            return "it takes parameters, and this weight is a buffer, computed or passed in"
        if (dtype := value(self.nodes[0]).dtype) not in HALVES:
            return f"it takes bf16 and fp16 layers, not {dtype}"
        return why_not_blocks(self.sizes[2])


def whole(node: Node, is_transposed: bool) -> Weight:
    """A product's operand `[E, N, K]`, or `[E, K, N]`."""
    root, swaps = _untransposed(node)
    if is_call(root, DEQUANTIZE) and swaps == is_transposed:
        return Weight((operand(root), operand(root, 1)), is_transposed=False)
    return Weight((node,), is_transposed)


def gathered(node: Node, is_transposed: bool) -> tuple[Weight, Node] | None:
    """The weight and the ids, for an operand that is `weight[ids]`."""
    root, swaps = _untransposed(node)
    is_4bit = is_call(root, DEQUANTIZE) and swaps == is_transposed
    pairs = [rows.looked_up(x) for x in ((operand(root), operand(root, 1)) if is_4bit else [root])]
    found = [pair for pair in pairs if pair and value(pair[0]).dim() == 3]
    if len(found) < len(pairs) or found[0][1] is not found[-1][1]:
        return None
    if not rows.equal(*(value(found[at][0]).shape[0] for at in (0, -1))):
        return None
    weight = whole(found[0][0], is_transposed != swaps)
    return replace(weight, nodes=tuple(x for x, _ in found)) if is_4bit else weight, found[0][1]


def _untransposed(node: Node) -> tuple[Node, bool]:
    """The node before any swaps of the last two axes, copies and lossless casts."""
    swaps, lossless = False, (value(node).dtype, torch.float32)
    while True:
        *lead, first, second = range(value(node).dim())
        is_exact = nodes.is_cast(node) and value(operand(node)).dtype in (
            lossless if is_call(node.args[0], DEQUANTIZE) else lossless[:1]
        )
        if permutation(node) == [*lead, second, first]:
            swaps = not swaps
        elif not (is_call(node, *nodes.COPIES) or (is_exact and value(node).dtype == lossless[0])):
            return node, swaps
        node = operand(node)
