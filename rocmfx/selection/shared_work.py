"""Work on masks alone, such as summarising them, which a graph does once for all its layers."""

from collections.abc import Collection
from dataclasses import replace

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


def less(whole: Timing, shared: Timing, sharers: int) -> Timing:
    """One site's time, with only its own share of the work that `sharers` sites have in common."""

    def own(total: float, part: float) -> float:
        return total - min(part, total) * (1 - 1 / sharers)

    return replace(
        whole, device=own(whole.device, shared.device), host=own(whole.host, shared.host)
    )
