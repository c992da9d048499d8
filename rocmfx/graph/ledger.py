"""The ledger of a graph's work, in which each product counts in exactly one decision.

A product belongs to the decision that replaced it, else to the last pass that refused it, else
to a decision of its own, which says why no pass looked at it.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from torch.fx import Node

from rocmfx import _torch
from rocmfx.graph import arithmetic
from rocmfx.graph.capture import Captured, source_line
from rocmfx.graph.weights import Weights
from rocmfx.options import Options
from rocmfx.passes import nodes
from rocmfx.passes.attention.products import PRODUCTS
from rocmfx.passes.registry import PASSES
from rocmfx.reporting.decisions import UNTOUCHED, Decision, Report


class _Entry(NamedTuple):
    flops: int | None
    """None where the cost is not known."""
    weight_bytes: int
    untouched: Decision
    """Its decision if no pass comes to one."""


class Ledger:
    """Make it before any pass has changed the graph."""

    def __init__(self, captured: Captured, options: Options) -> None:
        counts = {node: arithmetic.counted(node) for node in captured.module.graph.nodes}
        weights = Weights(captured, {node for node, count in counts.items() if count})
        self._entries = {
            node: _Entry(count, weights.read_by(node), _untouched(node, count, options))
            for node, count in counts.items()
            # An unknown op on weights alone is taken to decode them, for a product that follows.
            if count or (count is None and not weights.is_weight(node))
        }
        self._decisions: list[Decision] = []
        self._owners: dict[Node, int] = {}

    def enter(self, decision: Decision, covered: Iterable[Node]) -> None:
        """Add a decision about these nodes, once the graph has been rewritten by it."""
        for node in covered:
            # A replaced node stays in the graph, and still runs, if something else uses it.
            if node in self._entries and _torch.is_erased(node) == decision.applied:
                self._owners[node] = len(self._decisions)
        self._decisions.append(decision)

    def close(self, report: Report) -> None:
        """Give the report its decisions, each with its work, and the totals."""
        decisions = list(self._decisions)
        for node, entry in self._entries.items():
            if (position := self._owners.get(node, len(decisions))) == len(decisions):
                unused = replace(entry.untouched, reason="nothing uses its result")
                decisions.append(unused if _torch.is_erased(node) else entry.untouched)
            owner = decisions[position]
            decisions[position] = replace(
                owner,
                flops=owner.flops + (entry.flops or 0),
                weight_bytes=owner.weight_bytes + entry.weight_bytes,
                is_counted=owner.is_counted and entry.flops is not None,
            )
        report.decisions += decisions
        report.flops += sum(entry.flops or 0 for entry in self._entries.values())
        report.weight_bytes += sum(entry.weight_bytes for entry in self._entries.values())


def _untouched(node: Node, flops: int | None, options: Options) -> Decision:
    reason = _why_untouched(node, options) + (", and its cost is unknown" if flops is None else "")
    module, source = node.meta.get("module", ""), source_line(node)
    return Decision(UNTOUCHED, module, False, None, reason, source=source, node=node.name)


def _why_untouched(node: Node, options: Options) -> str:
    name = arithmetic.op_name(node)
    if (glob := nodes.excluding(node, options)) is not None:
        return f"excluded by {glob!r} in the exclude option"
    if _torch.is_aten(node) and nodes.arguments(node).get("groups") == 1:
        axes = nodes.value(nodes.operand(node, 1)).dim() - 2
        is_transposed = "transpose" in name or nodes.arguments(node).get("transposed")
        kind = f"dense {'transposed ' if is_transposed else ''}{axes}-D convolution"
        return f"it is a {kind}, and our kernels are for those with groups"
    if node.target in PRODUCTS and _is_batched(node):
        return f"it is a batched {name} that no pass takes as part of attention or of experts"
    op = getattr(node.target, "overloadpacket", node.target)
    for each in PASSES:
        if op in each.multiplications and not getattr(options, each.name, True):
            return f"the {each.name} pass is turned off"
    if node.target is nodes.aten.einsum.default:
        return f"no pass looks for the einsum {node.args[0]}"
    namespace = getattr(node.target, "namespace", "aten")
    return f"no pass looks for this {name if namespace == 'aten' else f'{namespace}.{name}'}"


def _is_batched(product: Node) -> bool:
    """Whether neither factor is one matrix, as a Linear layer's weight would be."""
    factors = [x for x in _torch.tree_leaves(product.args) if isinstance(x, Node)][-2:]
    return product.target is not nodes.aten.einsum.default and all(
        nodes.value(x).dim() > 2 for x in factors
    )
