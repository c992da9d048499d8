"""Capture: the graph that passes read, and what is known about its inputs."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from rocmfx import _torch, messages
from rocmfx._torch import autograd, dynamo, retrace, shards
from rocmfx.graph import quantisers
from rocmfx.problems import HALVES
from rocmfx.runtime import packs
from rocmfx.runtime.packs import Recipe

aten = torch.ops.aten

_AUTOCAST_DOWN = {
    *(aten.linear, aten.matmul, aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.einsum),
    *(aten.conv1d, aten.conv2d, aten.convolution, aten.scaled_dot_product_attention),
}
_TORCH_FOLDER = str(Path(torch.__file__).parent)


@dataclass(eq=False)
class PackInputs:
    """New inputs of the graph, which a recipe derives from some of the original ones."""

    recipe: Recipe
    sources: tuple[Node, ...]
    placeholders: tuple[Node, ...]


@dataclass(eq=False)
class Captured:
    module: GraphModule
    fake_mode: _torch.FakeTensorMode
    inputs: dict[Node, Any]
    """The value that each original placeholder has in the call being compiled, in order."""
    writers: dict[object, list[Node]]
    """For each storage, the nodes that write to it in place."""
    names: dynamo.ModuleNames
    boundary: shards.Boundary
    trains: bool = False
    """Whether a backward pass can go through it."""
    is_a_piece: bool = False
    """Dynamo has cut it from a larger graph, for DDP. Then `inputs` are fake."""
    packs: list[PackInputs] = field(default_factory=list)
    readings: list[Any] = field(default_factory=list)
    """What choosing has read from this process, as `selection/readings.py` describes it."""

    @functools.cached_property
    def positions(self) -> dict[Node, int]:
        return {node: position for position, node in enumerate(self.inputs)}

    @property
    def communicates(self) -> bool:
        """Whether other ranks take part in this graph."""
        return any(map(shards.is_collective, self.module.graph.nodes))

    def subclasses_among(self, fakes: Sequence[Tensor]) -> list[Tensor]:
        """The inputs behind these plain fakes that are really subclasses, like torchvision's."""
        return [real for memory, real in self._disguised if memory & _torch.storages(list(fakes))]

    @functools.cached_property
    def _disguised(self) -> list[tuple[set[Any], Tensor]]:
        tensors = (
            (x.meta["val"], real) for x, real in self.inputs.items() if isinstance(real, Tensor)
        )
        return [
            (_torch.storages(fake), real)
            for fake, real in tensors
            if _torch.is_plain(fake)
            and not (_torch.is_plain(real) or isinstance(real, torch.nn.Parameter))
        ]

    def needs_gradient(self, node: Node) -> bool:
        """Whether its tensor needs one, from the start or once it has been written to."""
        makers = (node, *self.writers_of(node)) if self.trains else ()
        return any(x.meta.get(autograd.NEEDS_GRADIENT) for x in makers if not x < node)

    def note_writes(self, node: Node) -> bool:
        """Enter the node in `writers`. Returns whether it writes to anything."""
        written = _torch.operands_written(node)
        for operand in written:
            for storage in _torch.storages(operand.meta.get("val")):
                self.writers.setdefault(storage, []).append(node)
        return bool(written)

    def writers_of(self, node: Node) -> list[Node]:
        storages = _torch.storages(node.meta.get("val")) if self.writers else ()
        found = (writer for storage in storages for writer in self.writers.get(storage, ()))
        return [writer for writer in found if not _torch.is_erased(writer)]


def capture(graph: GraphModule, inputs: Sequence[Any], names: dynamo.ModuleNames) -> Captured:
    """Retrace Dynamo's graph, leaving it as it is. Raises `Uncapturable`."""
    trains = autograd.trains(graph)
    try:
        module, fake_mode, boundary = retrace.retrace(graph, inputs, trains)
    except (_torch.Uncapturable, *dynamo.CONTROL_FLOW):
        raise
    except Exception as error:  # a limit of torch's tracer, which is no fault of ours
        messages.log.debug("the retrace failed", exc_info=error)
        raise _torch.Uncapturable(f"it cannot be traced ({messages.one_line(error)})") from error
    given = dict(zip(module.graph.find_nodes(op="placeholder"), boundary.inputs(inputs)))
    captured = Captured(module, fake_mode, given, {}, names, boundary, trains, retrace.is_a_piece())
    quantising = quantisers.steps(module.graph)
    for node in list(module.graph.nodes):
        node.meta["module"] = names.of(node)
        if node in quantising:
            quantisers.write_elsewhere(node, fake_mode)
        _spell_out_autocast(node, captured)
        is_silent = captured.note_writes(node) and not isinstance(node.meta.get("val"), Tensor)
        if is_silent and autograd.is_recorded(node):
            needs = any(map(captured.needs_gradient, node.all_input_nodes))
            node.meta[autograd.NEEDS_GRADIENT] = needs  # it has no result to go by
    for placeholder, value in given.items():
        if isinstance(value, Tensor) and retrace.is_gathered(placeholder):
            packs.rule_out(value, "FSDP frees its weight between calls, so it is not packed")
    _share_repeats(captured, quantising)
    return captured


def call_key(node: Node) -> object:
    """A key that is equal for nodes that apply one op to the same arguments."""
    arguments = repr(node.args), repr(node.kwargs)  # a node's repr is its unique name
    return node.target, arguments, autograd.is_recorded(node)


def source_line(node: Node) -> str:
    """The innermost line outside torch that led to this node."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    outside = [frame for frame in frames if not frame[0].startswith(_TORCH_FOLDER + "/")]
    return ":".join((outside or frames or [()])[-1])


def _share_repeats(captured: Captured, quantising: set[Node]) -> None:
    """Keep one of each repeated view, cast or quantiser, so that passes see what layers share."""
    graph, first = captured.module.graph, dict[object, Node]()
    returned = _torch.storages([x.meta.get("val") for x in graph.output_node().all_input_nodes])
    for node in [node for node in graph.nodes if _torch.is_view(node) or node in quantising]:
        # Autocast can change what one of these computes, but only along with its dtype.
        key = call_key(node), getattr(node.meta.get("val"), "dtype", None)
        if (earlier := first.setdefault(key, node)) is node:
            continue
        if node in quantising:
            is_written = _is_written_apart(earlier, node, captured)
        else:
            is_written = any(map(captured.writers_of, (earlier, node, *node.all_input_nodes)))
        if is_written:
            first[key] = node
        elif not returned & _torch.storages([earlier.meta.get("val"), node.meta.get("val")]):
            node.replace_all_uses_with(earlier)
            graph.erase_node(node)


def _is_written_apart(earlier: Node, node: Node, captured: Captured) -> bool:
    """Whether a write could make two calls of one op on the same operands differ."""
    to_operands = (writer for x in node.all_input_nodes for writer in captured.writers_of(x))
    to_results = (writer for x in (earlier, node) for writer in captured.writers_of(x))
    return any(earlier < x < node for x in to_operands) or any(not x < earlier for x in to_results)


def _spell_out_autocast(node: Node, captured: Captured) -> None:
    """Insert the casts that autocast makes below this level, where passes could not see them."""
    result = node.meta.get("val")
    if getattr(node.target, "overloadpacket", None) not in _AUTOCAST_DOWN:
        return
    if not isinstance(result, Tensor) or result.dtype not in HALVES:
        return
    is_attention = node.target is aten.scaled_dot_product_attention.default
    for operand in node.args[:3] if is_attention else node.all_input_nodes:
        assert isinstance(operand, Node)
        value = operand.meta.get("val")
        if not (isinstance(value, Tensor) and _torch.is_plain(value) and value.is_floating_point()):
            continue
        if value.dtype != result.dtype:
            with node.graph.inserting_before(node), _torch.faking(captured.fake_mode):
                cast = node.graph.call_function(aten.to.dtype, (operand, result.dtype))
                cast.meta = node.meta | {"val": value.to(result.dtype)}
            if not captured.needs_gradient(operand):
                cast.meta.pop(autograd.NEEDS_GRADIENT, None)
            node.replace_input_with(operand, cast)
