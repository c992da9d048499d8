"""The bytes of weights that a product reads, at the size at which the model stores them.

A weight may be cast, decoded, sliced or gathered on its way to a product. So each tensor is
followed back to the graph's inputs, with the share of each that it needs.
"""

from collections.abc import Collection

from torch import Tensor
from torch.fx import Node

from rocmfx import _torch
from rocmfx._torch import functions, retrace
from rocmfx.graph.arithmetic import op_name
from rocmfx.graph.capture import Captured
from rocmfx.passes import nodes, reading

Reads = dict[Node, float]
"""For each of some inputs of the graph, how many of its bytes are read."""

_LOOK_UPS = ("index", "index_select", "embedding")


class Weights:
    def __init__(self, captured: Captured, products: Collection[Node]) -> None:
        self._captured = captured
        self._reads: dict[Node, Reads] = {}  # of each tensor that no activation's product went into
        for node in captured.module.graph.nodes:
            reads = self._follow(node)
            if reads is not None and node not in products:
                self._reads[node] = reads
            elif reads is not None and self._are_weights(reads):
                self._reads[node] = {}  # they count at this product, and not again at the next

    def is_weight(self, node: Node) -> bool:
        """Whether it is computed from the model's parameters and buffers alone."""
        return node in self._reads and self._are_weights(self._reads[node])

    def read_by(self, product: Node) -> int:
        """The bytes of its weights and their scales. Biases do not count."""
        name = op_name(product)
        if "scaled_dot_product" in name or name == "flex_attention":
            return 0
        first, *others = _factors(product) or [product]
        if product.target is functions.APPLY:  # whose operands come in no fixed order
            others.append(first)
        weights = [x for x in others if self.is_weight(x) or x is _named_weight(product)]
        reads = self._joined(weights or ([first] if self.is_weight(first) else []))
        return round(sum(reads.values()) * _share_of_experts(product))

    def _are_weights(self, inputs: Collection[Node]) -> bool:
        """A cache stays in place as a weight does, but the graph writes to it."""
        is_held = (retrace.is_parameter(x) or retrace.is_static(x) for x in inputs)
        return all(is_held) and not any(map(self._captured.writers_of, inputs))

    def _joined(self, operands: Collection[Node]) -> Reads:
        joined: Reads = {}
        for operand in operands:
            for source, nbytes in self._reads.get(operand, {}).items():
                joined[source] = max(nbytes, joined.get(source, 0))
        return joined

    def _follow(self, node: Node) -> Reads | None:
        value = node.meta.get("val")
        if node.op == "placeholder":
            parts = _torch.inner_tensors(value) if isinstance(value, Tensor) else []
            return {node: sum(map(_nbytes, parts))} if parts else {}
        operands = _torch.operands_read(node)
        is_look_up = _torch.is_aten(node) and op_name(node) in _LOOK_UPS
        if is_look_up and not all(map(self.is_weight, operands[1:])):
            if op_name(node) == "embedding":
                return None
            operands = operands[:1]  # whichever experts are chosen, they are weights
        if not all(x in self._reads for x in operands):
            return None
        is_part = is_look_up or _torch.is_view(node) or reading.is_piece(node)
        if not (is_part and operands):
            return self._joined(operands)
        share = min(_nbytes(value) / max(_nbytes(operands[0].meta.get("val")), 1), 1)
        if nodes.is_call(node, *nodes.CASTS):  # which counts as a view, since it may be one
            share = 1
        part = {source: share * nbytes for source, nbytes in self._reads[operands[0]].items()}
        return part | self._joined(operands[1:])


def _nbytes(value: object) -> int:
    """Of a tensor, or of a list of them. One whose size is not known counts as empty."""
    tensors = [x for x in _torch.tree_leaves(value) if isinstance(x, Tensor) and not x.is_nested]
    try:
        return sum(map(_torch.nbytes, tensors))
    except _torch.DataDependent:
        return 0


def _factors(product: Node) -> list[Node]:
    """Its tensors in order, without biases, and without a fused layer's norms."""
    operands: object = product.all_input_nodes
    if _torch.KEPT_WHOLE in product.meta and op_name(product) == "linear":
        operands = product.args[:2]
    elif _torch.op_of(product):
        given = nodes.arguments(product)
        adds_self = "add" in op_name(product)
        kept = [x for name, x in given.items() if "bias" not in name and "norm" not in name]
        operands = kept[adds_self:]
    found = (x for x in _torch.tree_leaves(operands) if isinstance(x, Node))
    return [x for x in found if isinstance(x.meta.get("val"), Tensor)]


def _named_weight(product: Node) -> object:
    """The operand that is a weight by its place, even if the caller passes it in."""
    name = op_name(product)
    has_one = name == "linear" or "conv" in name or "grouped_mm" in name
    return product.args[1] if has_one and len(product.args) > 1 else None


def _share_of_experts(product: Node) -> float:
    """A grouped product reads at most one expert's weight for each of its rows."""
    if "grouped_mm" not in op_name(product):
        return 1
    try:
        rows, weight = (nodes.shape(x) for x in _factors(product)[:2])
    except _torch.DataDependent:
        return 1
    return min(rows[0] / max(weight[0], 1), 1) if (len(rows), len(weight)) == (2, 3) else 1
