"""Work that a graph does once for all its layers, such as summarising their masks."""

from collections.abc import Collection
from dataclasses import replace

import torch
from torch.fx import GraphModule, Node

from rocmfx import _torch
from rocmfx.checks.timing import Timing
from rocmfx.graph import regions
from rocmfx.graph.sites import Site
from rocmfx.selection import samples


def masks_and_sharers(site: Site) -> tuple[list[int], int]:
    """The positions of the site's fixed masks among its inputs, and how many sites read them."""
    masks = [x for x in samples.masks_of(site) if not site.captured.needs_gradient(x)]

    def readers(mask: Node) -> int:
        ops = {user.target for user in mask.users if user in site.region.nodes}
        return 1 if site.captured.writers_of(mask) else sum(x.target in ops for x in mask.users)

    return list(map(site.inputs.index, masks)), max(min(map(readers, masks), default=1), 1)


def part_of(module: GraphModule, positions: Collection[int]) -> GraphModule | None:
    """What the graph computes from its arguments at these positions alone. It takes them all."""
    arguments = module.graph.find_nodes(op="placeholder")
    reached, steps = {arguments[position] for position in positions}, list[Node]()
    known = set(reached)
    for node in module.graph.nodes:
        if _torch.is_pure(node) and known.issuperset(node.all_input_nodes):
            known.add(node)
            steps.append(node)
            reached.update([node] if reached.intersection(node.all_input_nodes) else [])
    results = [x for x in steps if x in reached and not _torch.is_view(x)]
    steps = regions.ancestors(results, lambda x: x.op != "placeholder", regions.all_operands)
    return regions.extract(module, arguments, steps, results)[0] if results else None


def hoist_counters(module: GraphModule, site: Site) -> None:
    """Make constants of the zeros that our ops count in and restore, if layers will share them."""
    graph = site.captured.module.graph
    ops = {x.target for x in site.match.updates}
    if sum(len(graph.find_nodes(op="call_function", target=op)) for op in ops) <= len(site.updated):
        return
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.zeros.default):
        is_lent = (_torch.is_ours(x) and node not in _torch.operands_written(x) for x in node.users)
        if all(is_lent) and not node.all_input_nodes:
            _torch.set_literal(module, node.name, node.target(*node.args, **node.kwargs))
            with module.graph.inserting_before(node):
                node.replace_all_uses_with(module.graph.create_node("get_attr", node.name))
            module.graph.erase_node(node)


def less(whole: Timing, shared: Timing, sharers: int) -> Timing:
    """One site's time, with only its own share of the work that `sharers` sites have in common."""

    def own(total: float, part: float) -> float:
        return total - min(part, total) * (1 - 1 / sharers)

    return replace(
        whole, device=own(whole.device, shared.device), host=own(whole.host, shared.host)
    )
