"""Weights that the graph gathers as 8-bit codes and then decodes: `codes[ids] * scales[ids]`."""

import math
from dataclasses import replace

from torch.fx import Graph, Node

from rocmfx import _torch
from rocmfx.passes.base import NearMiss
from rocmfx.passes.experts import rows
from rocmfx.passes.linear_8bit import dequantised, spreading
from rocmfx.passes.linear_8bit.dequantised import Dequantised
from rocmfx.passes.linear_8bit.spreading import Run
from rocmfx.passes.nodes import aten, is_call, value
from rocmfx.strided import on_meta

_MOST_NODES = 32  # between the codes and the weight


def lookup_behind(weight: Node) -> tuple[Node, Node] | None:
    """The codes of all experts and the ids, if each matrix of `weight` is made from `codes[id]`."""
    pending = [weight]
    for node in pending:
        if (found := rows.looked_up(node)) and dequantised.is_coded(node):
            slots = math.prod(value(weight).shape[:-2])
            is_each = value(found[0]).dim() == 3 and rows.equal(rows.count(found[1]), slots)
            return found if is_each else None
        if _is_step(node) and len(pending) < _MOST_NODES:
            pending += filter(rows.is_tensor, node.all_input_nodes)
    return None


def read(weight: Node, ids: Node) -> Dequantised:
    """What the graph would make of all the experts, as it makes `weight` of those of `ids`."""
    is_dynamic = _torch.is_symbolic(rows.count(ids))
    found = _read_for_any_slots(weight, rows.count(ids)) if is_dynamic else dequantised.read(weight)
    if found is None:
        raise NearMiss("its codes are not simply decoded and scaled")
    codes, code_runs = _table(found.codes, found.code_runs, found.shape, ids, "codes")
    experts = code_runs[0].count
    every = replace(found, codes=codes, code_runs=code_runs, shape=(experts, *found.shape[-2:]))
    if not (isinstance(found.scales, Node) and found.scale_runs):
        return every
    if not rows.looked_up(found.scales) and all(x.count == 1 for x in found.scale_runs[:-2]):
        return replace(every, scale_runs=[Run(1, 0, experts), *found.scale_runs[-2:]])
    scales, scale_runs = _table(found.scales, found.scale_runs, found.shape, ids, "scales")
    if scale_runs[0].count != experts:
        raise NearMiss(f"it has codes for {experts} experts, and scales for {scale_runs[0].count}")
    return replace(every, scales=scales, scale_runs=scale_runs)


def _table(
    node: Node, runs: list[Run], shape: tuple[int, ...], ids: Node, name: str
) -> tuple[Node, list[Run]]:
    """The table that `node` is looked up in, with one run for its experts and two for a matrix."""
    found = rows.looked_up(node)
    if found is None or rows.integers(found[1]) is not rows.integers(ids):
        raise NearMiss(f"its {name} are not looked up by the ids of its experts")
    experts, *others = map(_torch.guarded, value(found[0]).shape)
    each = step = math.prod(others)
    for run, size in reversed([*zip(runs[:-2], shape)]):
        if run.count != size or (size > 1 and run.step != step):
            raise NearMiss(f"its {name} are moved between slots")
        step *= size
    return found[0], [Run(experts, each, 1), *runs[-2:]]


def _read_for_any_slots(weight: Node, slots: int) -> Dequantised | None:
    """`dequantised.read` pins every size. So it reads a copy that has this call's number of slots.

    What it finds holds for any number, as each copied node has the slots as its leading axes.
    """
    graph, copies = Graph(), dict[Node, Node]()

    def copied(node: Node) -> Node:
        if node not in copies:
            is_tensor = rows.is_tensor(node)
            has_slots = is_tensor and _pin_all_but(slots, node)
            is_step = has_slots and _is_step(node) and len(copies) < _MOST_NODES
            copies[node] = graph.node_copy(node, copied) if is_step else graph.placeholder("x")
            copies[node].meta = {"val": on_meta(value(node)) if is_tensor else value(node)}
        return copies[node]

    if (found := dequantised.read(copied(weight))) is None:
        return None
    originals = {copy: node for node, copy in copies.items()}
    scales = originals[found.scales] if isinstance(found.scales, Node) else found.scales
    return replace(found, codes=originals[found.codes], scales=scales)


def _pin_all_but(slots: int, node: Node) -> bool:
    """Guard the node's sizes, except leading ones that count the slots. Whether it has those."""
    shape = value(node).shape
    counts = range(len(shape) + 1)
    lead = next((n for n in counts if _torch.surely(math.prod(shape[:n]) == slots)), 0)
    for size in shape[lead:]:
        _torch.guarded(size)
    return lead > 0


def _is_step(node: Node) -> bool:
    is_pad = is_call(node, aten.pad.default, aten.constant_pad_nd.default)
    return is_pad or spreading.moves(node) or _torch.is_elementwise(node)
