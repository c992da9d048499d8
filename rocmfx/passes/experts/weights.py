"""The experts' weights, as the graph has them: plain, dequantised from codes, or to quantise."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from rocmfx import _torch
from rocmfx._torch import retrace
from rocmfx.passes import nodes
from rocmfx.passes.experts import coded, rows
from rocmfx.passes.linear_8bit import dequantised
from rocmfx.passes.linear_8bit.dequantised import Dequantised
from rocmfx.passes.nodes import is_call, operand, value
from rocmfx.passes.reading import Inputs, Values, permutation
from rocmfx.problems import HALVES
from rocmfx.problems.experts import Bank, Quantisation
from rocmfx.problems.mxfp4_quant import DEQUANTIZE, why_not_blocks


@dataclass(frozen=True)
class Weight:
    nodes: tuple[Node, ...]
    """The weight of three axes, or its MXFP4 codes and scales, or the 8-bit codes of `decoded`."""
    is_transposed: bool
    """It is `[E, K, N]`."""
    decoded: tuple[Node, Node] | None = None
    """Where 8-bit codes are gathered first: the weights that are made of them, and the ids."""
    rounded: torch.dtype | None = None
    """The dtype that the graph rounds it to after gathering, as autocast does."""

    def reader(self, inputs: Inputs) -> Callable[[Values], Bank]:
        """Add its nodes to a match's inputs. The function takes the values of those."""
        is_transposed = self.is_transposed
        if found := self.in_8_bits():
            read = found.reader(inputs)

            def bank(values: Values) -> Bank:
                weight = read(values).transposed() if is_transposed else read(values)
                return Bank(weight.codes, weight.scales, block=weight.block)

            return bank
        parts = list(map(inputs.read, self.nodes))
        if self.is_4bit:
            return lambda values: Bank(*(part(values) for part in parts))

        def plain(values: Values) -> Bank:
            weight = parts[0](values).to(self.rounded) if self.rounded else parts[0](values)
            return Bank(weight.mT if is_transposed else weight)

        return plain

    def in_8_bits(self) -> Dequantised | None:
        """It pins the weight's sizes, so it is asked only of what are known to be experts."""
        return coded.read(*self.decoded) if self.decoded else dequantised.read(self.nodes[0])

    @property
    def sizes(self) -> tuple[int, int, int]:
        """E, N and K."""
        experts = value(self.nodes[0]).shape[0]
        width, depth = value((self.decoded or self.nodes)[0]).shape[-2:]
        if self.is_transposed:
            return experts, depth, width
        return experts, width, 2 * depth if self.is_4bit else depth

    @property
    def is_4bit(self) -> bool:
        return len(self.nodes) > 1

    @property
    def is_coded(self) -> bool:
        return self.is_4bit or self.in_8_bits() is not None

    def why_not_quantisable(self, quantisation: Quantisation, trains: bool) -> str | None:
        """`trains` is said of its product."""
        root = self.nodes[0]
        while _torch.is_view(root):
            root = operand(root)
        if not retrace.is_parameter(root):
            return "it takes parameters, and this weight is a buffer, computed or passed in"
        if trains and rows.trains(self.nodes[0]):
            return "its weights are being trained"
        if (dtype := value(self.nodes[0]).dtype) not in HALVES:
            return f"it takes bf16 and fp16 layers, not {dtype}"
        return why_not_blocks(self.sizes[2]) if quantisation == "mxfp4" else None


def whole(node: Node, is_transposed: bool) -> Weight:
    """A product's operand `[E, N, K]`, or `[E, K, N]`."""
    root, swaps = _untransposed(node)
    if is_call(root, DEQUANTIZE) and swaps == is_transposed:
        return Weight((operand(root), operand(root, 1)), is_transposed=False)
    return Weight((node,), is_transposed)


def gathered(node: Node, is_transposed: bool, trains: bool) -> tuple[Weight, Node] | None:
    """The weight and the ids, for an operand that is `weight[ids]`.

    If its product `trains`, it may then be rounded. Rounding every expert first would not pay for
    the few tokens of a decoding step.
    """
    if lookup := coded.lookup_behind(node):
        return Weight(lookup[:1], is_transposed, decoded=(node, lookup[1])), lookup[1]
    root, swaps = _untransposed(node)
    if trains and nodes.is_cast(root) and value(operand(root)).dtype == torch.float32:
        wide = gathered(operand(root), is_transposed != swaps, trains=False)
        if wide and not wide[0].is_coded:
            return replace(wide[0], rounded=value(node).dtype), wide[1]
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
