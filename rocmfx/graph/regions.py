"""Regions: the nodes that a match covers, whether they can be replaced, and copies of them."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from torch.fx import Graph, GraphModule, Node

from rocmfx import _torch
from rocmfx.graph.capture import Captured
from rocmfx.passes.base import Match, NearMiss
from rocmfx.passes.nodes import name_of
from rocmfx.passes.reading import readers

_MOST_MOVED = 64


@dataclass(frozen=True)
class Region:
    nodes: list[Node]
    """In graph order."""
    late: list[Node]
    """What the inputs need that comes after the first output, and has to move up before it."""


def all_operands(node: Node) -> list[Node]:
    return node.all_input_nodes


def ancestors(
    roots: Iterable[Node],
    keep: Callable[[Node], bool],
    operands: Callable[[Node], Iterable[Node]] = _torch.operands_read,
) -> list[Node]:
    """The roots and what they depend on, as far as `keep` holds, in graph order."""
    found: set[Node] = set()
    pending = list(roots)
    while pending:
        if (node := pending.pop()) not in found and keep(node):
            found.add(node)
            pending += operands(node)
    return sorted(found)


def region_of(match: Match, captured: Captured) -> Region:
    """The match's nodes. Raises `NearMiss` unless one op at the first output can do all."""
    roots = *match.outputs, *match.writes, *match.updates
    nodes = ancestors(roots, lambda x: x not in match.inputs and x.op != "placeholder")
    spot = min(match.outputs)
    late = ancestors(match.inputs, lambda x: not x < spot, all_operands)
    if not set(late).isdisjoint(nodes):
        raise NearMiss("one of its operands is computed from another's result")
    if len(late) > _MOST_MOVED or not all(map(_can_move, late)):
        raise NearMiss("one of its operands is not ready until after its first result is needed")
    _check_writes(match, {*nodes, *late}, captured)
    for update in match.updates:
        _check_update(update, match, nodes)
    return Region(nodes, late)


def _can_move(node: Node) -> bool:
    """Whether the node may move up. It must mean the same inside and outside autocast."""
    is_size = _torch.is_symbolic(node.meta.get("val"))
    return _torch.is_pure(node) and (is_size or _torch.is_view(node) or node.op == "get_attr")


def _check_writes(match: Match, inside: set[Node], captured: Captured) -> None:
    first, last, spot = min(inside), max(inside), min(match.outputs)
    for node in (*match.inputs, *inside):
        for writer in captured.writers_of(node):
            if writer in match.updates:
                continue
            if writer in inside:
                _check_own_write(node, writer, match, inside)
            elif first < writer < last and _is_read_across(node, writer, spot, match, inside):
                name = name_of(writer)
                raise NearMiss(f"{name} writes in place to one of its tensors part-way through")


def _is_read_across(node: Node, writer: Node, spot: Node, match: Match, inside: set[Node]) -> bool:
    """Whether doing all the region's reads at `spot` would change what they see of this write."""
    ours = [user for user in node.users if user in inside]
    if node in match.inputs:
        return any((reader < writer) != (spot < writer) for reader in ours)
    # A view that is made after the write sees what its base does, and the base is checked too.
    return node < writer and any(writer < reader for reader in ours)


def _check_own_write(node: Node, writer: Node, match: Match, inside: set[Node]) -> None:
    """Refuse a write in the region that something outside sees, since it would disappear."""
    others = [x for x in node.users if x not in inside and not _torch.reads_only_metadata(x)]
    if node in match.outputs:
        seen_outside = node < writer
    else:
        seen_outside = any(writer < user or _torch.is_view(user) for user in others)
    if node in match.inputs or seen_outside:
        raise NearMiss("it writes in place to a tensor that something else uses")


def _check_update(update: Node, match: Match, nodes: Sequence[Node]) -> None:
    """Refuse a write to an input if anything would notice that it is put off until the kernel."""
    spot, memory = min(match.outputs), _memory(update)
    assert update < spot and update.args[0] in match.inputs
    gone = {*match.outputs, *match.updates}
    for node in reversed(nodes):
        if gone.issuperset(readers(node)):
            gone.add(node)
    node = update
    while (node := node.next) is not spot:
        is_alias = _torch.is_view(node) and _memory(node) & memory
        if node in gone or is_alias:
            continue
        if any(_memory(x) & memory for x in _torch.operands_read(node)):
            raise NearMiss(f"{name_of(node)} uses the cache between its write and the kernel")


def _memory(node: Node) -> set[object]:
    return {*_torch.storages(node.meta.get("val"))}


def extract(
    module: GraphModule, inputs: Sequence[Node], nodes: Collection[Node], outputs: Sequence[Node]
) -> tuple[GraphModule, list[Node]]:
    """A graph that computes `outputs` through `nodes`, for the sizes of the call being compiled.

    Also gives the nodes that its arguments stand for: `inputs`, then any others that it reads.
    Its code depends on the nodes' structure alone, so identical layers give the same text.
    """
    graph, copies = Graph(), dict[Node, object]()
    inside = set(nodes)
    operands = [x for node in nodes for x in node.all_input_nodes if x not in inside]
    arguments = list(dict.fromkeys([*inputs, *operands]))
    for node in list(arguments):
        if _torch.is_symbolic(value := node.meta.get("val")) and node not in inputs:
            copies[node] = _torch.hint(value)
            arguments.remove(node)
        else:
            copies[node] = graph.placeholder(f"x{len(copies)}")
    for node in nodes:
        args, kwargs = _torch.tree_map_only(Node, copies.__getitem__, (node.args, node.kwargs))
        copies[node] = graph.create_node(node.op, node.target, args, kwargs, f"t{len(copies)}")
    graph.output(tuple(copies[node] for node in outputs))  # type: ignore[misc]
    return GraphModule(module, graph), arguments
