"""Rewriting: putting chosen kernels in the graph. Nothing here can refuse."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from rocmfx import _torch, strided
from rocmfx._torch import autograd, checkpoints, retrace
from rocmfx.graph.capture import Captured, PackInputs, call_key
from rocmfx.graph.choice import Choice
from rocmfx.graph.exposure import exposed
from rocmfx.graph.rewritten import Rewritten, Wiring
from rocmfx.graph.sites import Packing, Site
from rocmfx.passes.nodes import COPIES

INSERTED = "rocmfx_inserted"
"""The key in `Node.meta` that marks what a rewrite put in."""

_INHERITED = ("module", "nn_module_stack", "stack_trace", autograd.IS_RECORDED)


class Rewriter:
    """Applies one pass's choices, which were all made on the graph as it was before the first."""

    def __init__(self, captured: Captured, chosen: Sequence[tuple[Site, Choice]]) -> None:
        self.captured, self.graph = captured, captured.module.graph
        self._exposed = {x: exposed(x, choice) if x.trains else set() for x, choice in chosen}
        self._replaced: dict[Node, Node] = {}
        self._calls: dict[object, Node] = {}
        self._covered: set[Node] = set()

    def apply(self, site: Site, choice: Choice) -> None:
        kernel, count = choice.kernel, len(site.inputs)
        assert kernel is not None

        def replacement(*values: Any) -> tuple[Tensor, ...]:
            given = values[count:] if choice.packing else None
            inputs = list(map(for_autograd, site.inputs, values))
            results = site.replacement(kernel, choice.target, choice.tile, inputs, given)
            return tuple(map(for_autograd, site.match.outputs, results)) if site.trains else results

        for_autograd = functools.partial(self._for_autograd, site, self._exposed.pop(site))
        operands = [self._replaced.get(node, node) for node in site.inputs]
        operands += self._placeholders(choice.packing) if choice.packing else ()
        values = [*site.values, *(node.meta["val"] for node in operands[count:])]
        traced = _torch.trace(replacement, self.captured.fake_mode, values)
        spot = min(site.match.outputs)
        for node in site.region.late:
            if spot < node:
                spot.prepend(node)
        results = self._inline(traced, operands, site)
        for old, new in zip(site.match.outputs, results, strict=True):
            if not _same_shape(old.meta["val"], new.meta["val"]):
                raise RuntimeError(f"{kernel.name} gave {new.meta['val']} for {old.meta['val']}")
            new.meta["val"] = old.meta["val"]  # its later views and writers know this storage
            old.replace_all_uses_with(new)
            self._replaced[old] = new
        for update in site.match.updates:  # whatever reads one comes after the kernel
            self._replaced[update] = written = update.all_input_nodes[0]
            update.replace_all_uses_with(written)
        self._covered.update(site.region.nodes)

    def _for_autograd(self, site: Site, outer: set[Node], node: Node, value: Any) -> Any:
        """An input or result, copied if something may write to it before the backward reads it."""
        if not site.trains:
            return value.detach() if self.captured.needs_gradient(node) else value
        if node in outer:
            return strided.COPIED(value)
        is_written = any(min(site.match.outputs) < x for x in self.captured.writers_of(node))
        return value.clone() if is_written else value  # Inductor drops a clone

    def _place(self, site: Site, operands: Sequence[Node]) -> Node:
        """Before what to put the kernel: inside a checkpoint, if only views and copies are not."""
        spot = min(site.match.outputs)
        work = (x for x in site.region.nodes if not (_torch.is_view(x) or x.target in COPIES))
        last = max([*operands, *(x for x in work if isinstance(x.meta.get("val"), Tensor))])
        return checkpoints.first_end(self.graph, last, spot) or spot

    def finish(self) -> None:
        """Remove what only the replaced nodes needed."""
        self._remove_unused(lambda node: node in self._covered)
        self._remove_unused(_writes_for_nobody)  # which needs the tensor's other readers gone

    def _remove_unused(self, is_idle: Callable[[Node], bool]) -> None:
        for node in reversed(self.graph.nodes):
            if not node.users and (_torch.is_pure(node) or is_idle(node)):
                self.graph.erase_node(node)

    def _placeholders(self, packing: Packing) -> tuple[Node, ...]:
        packs_so_far = self.captured.packs
        previous = (
            packs_so_far[-1].placeholders[-1]
            if packs_so_far
            else next(reversed(self.captured.inputs))
        )
        placeholders: list[Node] = []
        for value in packing.values:
            with self.graph.inserting_after(previous):
                previous = self.graph.placeholder(f"packed_{len(packs_so_far)}_{len(placeholders)}")
            previous.meta["val"] = value
            retrace.mark_static(previous)
            placeholders.append(previous)
        packs_so_far.append(PackInputs(packing.recipe, packing.sources, tuple(placeholders)))
        return tuple(placeholders)

    def _inline(self, traced: GraphModule, operands: Sequence[Node], site: Site) -> list[Node]:
        spot = min(site.match.outputs)
        place = self._place(site, operands) if self.captured.trains else spot
        copies = dict(zip(traced.graph.find_nodes(op="placeholder"), operands, strict=True))
        results = _torch.tree_leaves(traced.graph.output_node().args)
        returned = _torch.storages([node.meta["val"] for node in results])
        for node in traced.graph.nodes:
            if node.op == "get_attr":
                _torch.set_literal(self.captured.module, node.target, getattr(traced, node.target))
            elif node.op != "call_function":
                continue
            with self.graph.inserting_before(place):
                copy = self.graph.node_copy(node, copies.__getitem__)
            copy.meta |= {key: spot.meta[key] for key in _INHERITED if key in spot.meta}
            copy.meta[INSERTED] = True
            if _torch.is_ours(copy):
                self.captured.note_writes(copy)
            sources = _torch.operands_read(copy) if site.trains else ()
            copy.meta[autograd.NEEDS_GRADIENT] = any(map(self.captured.needs_gradient, sources))
            # Results are never shared: the model may write to one, or return both.
            is_private = not returned & _torch.storages(node.meta.get("val"))
            copies[node] = self._shared(copy) if is_private and _torch.is_pure(copy) else copy
        return [copies[node] for node in results]

    def _shared(self, node: Node) -> Node:
        """An earlier node with the same value, such as another layer's summary of the same mask."""
        key = call_key(node)
        earlier = self._calls.get(key)
        if earlier is not None and earlier < node:
            writers = (w for x in node.all_input_nodes for w in self.captured.writers_of(x))
            if not any(earlier < writer < node for writer in writers):
                self.graph.erase_node(node)
                return earlier
        self._calls[key] = node
        return node


def _writes_for_nobody(node: Node) -> bool:
    """Whether it is an op in place, on new tensors that nothing else uses."""
    written = _torch.operands_written(node) if _torch.is_aten(node) else []
    if not written or _torch.is_random(node):
        return False

    def is_unseen(tensor: Node) -> bool:
        maker = tensor.all_input_nodes[0] if tensor.target is operator.getitem else tensor
        is_new = _torch.is_aten(maker) and _torch.is_pure(maker) and not _torch.is_view(maker)
        sources = _torch.storages([x.meta.get("val") for x in maker.all_input_nodes])
        return (
            is_new and len(tensor.users) == 1 and not sources & _torch.storages(tensor.meta["val"])
        )

    return all(map(is_unseen, written))


def _same_shape(old: Tensor, new: Tensor) -> bool:
    differ = (_torch.surely(a != b) for a, b in zip(old.shape, new.shape))
    return old.dim() == new.dim() and not any(differ)


def _store_shared_operands(captured: Captured) -> None:
    """Inductor would compute elementwise work, such as a mask or zeros, anew for each kernel."""
    graph = captured.module.graph
    for shared in [x for x in graph.nodes if _torch.is_aten(x) and len(x.users) > 1]:
        ours = [x for x in shared.users if _torch.is_ours(x)]
        if len(ours) < 2 or captured.writers_of(shared):
            continue
        is_light = _torch.is_elementwise(shared) or not _torch.operands_read(shared)
        if not _torch.is_view(shared) and (captured.trains or not is_light):
            continue
        source, tensor = shared, shared.meta["val"]
        while _torch.is_view(source):
            source = source.all_input_nodes[0]
        is_dense = isinstance(tensor, Tensor) and strided.is_dense(tensor, range(tensor.dim()))
        if is_dense and _torch.is_aten(source):
            with graph.inserting_before(min(ours)):
                stored = graph.call_function(strided.STORED, (shared,))
            stored.meta = dict(shared.meta)
            for user in ours:
                user.replace_input_with(shared, stored)


def finished(captured: Captured) -> Rewritten:
    """The graph as Inductor is to get it, once every pass has run."""
    graph, positions = captured.module.graph, captured.positions
    for source in {source for pack in captured.packs for source in pack.sources}:
        if not source.users:  # Inductor would take its address, which counts as a write
            graph.erase_node(source)
    _store_shared_operands(captured)
    checkpoints.restore(captured.module)
    captured.module.recompile()
    kept = tuple(i for node, i in positions.items() if not _torch.is_erased(node))
    recipes = tuple((x.recipe, tuple(positions[y] for y in x.sources)) for x in captured.packs)
    packed = tuple(node.meta["val"] for pack in captured.packs for node in pack.placeholders)
    may_repeat = not (captured.communicates or any(map(captured.writers_of, captured.inputs)))
    return Rewritten(captured.module, Wiring(captured.boundary, kept, recipes), packed, may_repeat)
