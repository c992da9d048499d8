"""Storing what the passes made of one graph of Dynamo's, and finding it again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch.fx import GraphModule, Node

from rocmfx import _torch, messages
from rocmfx._torch import dynamo, inductor, retrace, shape_guards, shards
from rocmfx.graph.rewritten import Rewritten
from rocmfx.options import Options
from rocmfx.reporting.decisions import Report
from rocmfx.selection.readings import Process, Reading
from rocmfx.selection.room import Room
from rocmfx.stored import files, key, plain, wiring

_FROM_THE_MODEL = ("stack_trace", "nn_module_stack")


@dataclass(frozen=True)
class Verdict:
    """What the passes made of a graph."""

    rewritten: Rewritten | None
    """None if Dynamo's graph goes on as it is."""
    report: Report
    holds_softmax: bool
    """Whether it has one that our attention pass answers for, and not Inductor's."""
    pack_limit: float
    readings: list[Reading]


class Shelf:
    """The place of one graph, while it is being compiled. Failing here costs only time."""

    def __init__(
        self,
        graph: GraphModule,
        inputs: Sequence[Any],
        names: dynamo.ModuleNames,
        options: Options,
        settings: inductor.Settings,
    ) -> None:
        self._graph, self._inputs, self._options = graph, inputs, options
        self._path: Path | None = None
        self._draft: dict[str, Any] | None = None
        self._guards_before = shape_guards.count()
        if options.store_graphs and not (options.dump_dir or inductor.is_caching_off()):
            try:
                found = key.key_of(graph, inputs, names, options, settings)
                self._path = files.path_of(found, options.cache_dir)
            except Exception as error:
                self._give_up(error)

    def find(self) -> Verdict | None:
        """The stored verdict, with its guards installed, if this process would reach it too."""
        if self._path is None:
            return None
        try:
            return (content := files.read(self._path)) and self._if_it_holds(content)
        except Exception as error:
            messages.log.debug("a stored graph cannot be used", exc_info=error)
            files.warn(self._path, f"{self._path.name} cannot be used ({messages.one_line(error)})")
            return None

    def _if_it_holds(self, content: dict[str, Any]) -> Verdict | None:
        room = Room(self._options.max_packed_bytes)
        boundary = shards.Boundary.from_outline(*plain.decode(content["boundary"]))
        process = Process(boundary.inputs(self._inputs), self._options, room)
        readings = list(map(plain.decode, content["readings"]))
        for reading in readings:
            if not reading.holds(process):
                messages.log.info("the stored graph is stale: %s differs", type(reading).__name__)
                return None
        rewritten = content["rewritten"] and self._decoded(content["rewritten"])
        report = plain.decode(content["report"])
        if not plain.decode(content["guards"]).install():
            messages.log.info("the stored graph is stale: the bounds on its sizes differ")
            return None
        messages.log.info("using the stored graph %s", self._path)
        return Verdict(rewritten, report, content["holds_softmax"], room.limit, readings)

    def draft(self, verdict: Verdict, boundary: shards.Boundary) -> Verdict:
        """Encode a verdict before Inductor changes its graph, or adds guards of its own.

        The result holds the decoded graph. So Inductor sees the same in this process and the next.
        """
        if self._path is None:
            return verdict
        try:
            if not (guards := shape_guards.Added.since(self._guards_before)):
                raise plain.NotPlain("a guard on its sizes cannot be written down")
            encoded = self._encoded(verdict.rewritten) if verdict.rewritten else None
            verdict = replace(verdict, rewritten=self._decoded(encoded) if encoded else None)
            self._draft = {
                "boundary": plain.encode(boundary.outline()),
                "guards": plain.encode(guards),
                "holds_softmax": verdict.holds_softmax,
                "rewritten": encoded,
            }
        except Exception as error:
            self._give_up(error)
        return verdict

    def store(self, verdict: Verdict) -> None:
        """Write the draft, once it has compiled. Timing it whole may have undone its rewrites."""
        if self._path is None or self._draft is None:
            return
        try:
            content = self._draft | {"report": plain.encode(verdict.report)}
            content["readings"] = list(map(plain.encode, verdict.readings))
            if not any(decision.applied for decision in verdict.report.decisions):
                content["rewritten"] = None
            files.write(self._path, content)
        except Exception as error:
            self._give_up(error)

    def leave_empty(self, reason: str) -> None:
        if self._path:
            self._give_up(plain.NotPlain(reason))

    def _give_up(self, error: Exception) -> None:
        is_a_limit = isinstance(error, plain.NotPlain)
        if self._options.strict and not is_a_limit:
            raise error
        reason = str(error) if is_a_limit else messages.one_line(error)
        messages.log.info("the graph is not stored: %s", messages.printable(reason))
        self._path = None

    def _encoded(self, rewritten: Rewritten) -> dict[str, Any]:
        numbers = {_origin(node): i for i, node in enumerate(self._graph.graph.nodes)}
        return {
            "wiring": wiring.encode(rewritten),
            "graph": plain.encode(rewritten.module),
            "origins": [numbers.get(_origin(node)) for node in rewritten.module.graph.nodes],
            "packed": plain.encode([plain.Layout.of(each) for each in rewritten.packed]),
            "may_repeat": rewritten.may_repeat,
        }

    def _decoded(self, data: dict[str, Any]) -> Rewritten:
        wires, module = wiring.decode(data["wiring"]), plain.decode(data["graph"])
        olds = list(self._graph.graph.nodes)
        for node, number in zip(module.graph.nodes, data["origins"], strict=True):
            meta = {} if number is None else olds[number].meta
            node.meta.update({name: meta[name] for name in _FROM_THE_MODEL if name in meta})
        kept = [wires.boundary.kept[position] for position in wires.kept]
        retrace.inherit(module, self._graph, self._inputs, kept)
        for placeholder in module.graph.find_nodes(op="placeholder")[len(kept) :]:
            retrace.mark_static(placeholder)
        with _torch.faking(retrace.fake_mode()):
            packed = tuple(layout.empty() for layout in plain.decode(data["packed"]))
        return Rewritten(module, wires, packed, data["may_repeat"])


def _origin(node: Node) -> object:
    """Equal for nodes that come from one line, in one module."""
    return node.meta.get("stack_trace"), tuple(node.meta.get("nn_module_stack") or ())
