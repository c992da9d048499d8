"""Deciding for a graph that is not stored: capture, the passes, and timing it whole."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from rocmfx import _torch
from rocmfx._torch import dynamo, inductor, shards
from rocmfx.graph import counters, rewrite
from rocmfx.graph.capture import Captured, capture
from rocmfx.graph.rewritten import Compiled
from rocmfx.options import Options
from rocmfx.passes import nodes
from rocmfx.passes.attention import SOFTMAXES
from rocmfx.pipeline import Pipeline
from rocmfx.reporting.decisions import UNTOUCHED, handed_on
from rocmfx.reporting.dumps import Dump
from rocmfx.selection import time_graph
from rocmfx.selection.chooser import Chooser
from rocmfx.selection.time_site import Measurer
from rocmfx.stored.shelf import Verdict
from rocmfx.targets import Target


class Deciding:
    """Captures Dynamo's graph, or raises `Uncapturable`."""

    def __init__(
        self,
        graph: GraphModule,
        inputs: Sequence[Any],
        names: dynamo.ModuleNames,
        options: Options,
        settings: inductor.Settings,
        dump: Dump,
        dry_run: Target | None,
    ) -> None:
        self.captured = capture(graph, inputs, names)
        if self.captured.communicates and (reason := shards.why_ranks_must_agree(settings)):
            raise _torch.Uncapturable(reason)
        self._inputs, self._options, self._dry_run = inputs, options, dry_run
        self._measurer = Measurer(options, settings)
        chooser = Chooser(options, self._measurer, dry_run)
        self._pipeline = Pipeline(self.captured, options, chooser, dump)

    @property
    def why_not_lasting(self) -> str | None:
        """Why another process should not rely on the verdict."""
        if self._pipeline.has_failed:
            return "a pass failed on it"
        if not self._measurer.is_settled:
            return "a measurement could not be made"
        return "it holds a collective" if self.captured.communicates else None

    def verdict(self) -> Verdict:
        captured, pipeline = self.captured, self._pipeline
        holds_softmax = _holds_softmax(captured, self._options)  # the original may yet be wanted
        report = pipeline.run()
        holds_softmax &= not pipeline.chooser.needs_inductors_own
        if all(each.pass_name == UNTOUCHED for each in report.decisions):
            report.decisions.insert(0, handed_on("it holds nothing that an enabled pass looks for"))
        rewritten = None
        if pipeline.applied and not self._dry_run:
            if self._options.fusions:
                counters.merge(captured)
            rewritten = rewrite.finished(captured)
        return Verdict(rewritten, report, holds_softmax, pipeline.room.limit, captured.readings)

    def faster_of(
        self, ours: Callable[[], Compiled], theirs: Callable[[], Compiled], verdict: Verdict
    ) -> Compiled:
        """Compile the rewritten graph, or Dynamo's if that is faster. The verdict is told of it."""
        return time_graph.faster_of(
            ours=ours,
            theirs=theirs,
            inputs=self._inputs,
            captured=self.captured,
            choices=self._pipeline.applied,
            measurer=self._measurer,
            report=verdict.report,
        )


def _holds_softmax(captured: Captured, options: Options) -> bool:
    """Whether the graph has one that our attention pass answers for, and not Inductor's.

    Only Inductor can fuse attention with dropout, so in training its fusion stays on for that.
    """
    calls = (captured.module.graph.find_nodes(op="call_function", target=op) for op in SOFTMAXES)
    found = [node for each in calls for node in each if nodes.excluding(node, options) is None]
    return bool(found) and not (captured.trains and any(map(_feeds_dropout, found)))


def _feeds_dropout(node: Node) -> bool:
    return any(
        _feeds_dropout(user)
        if _torch.is_view(user) or nodes.is_cast(user)
        else nodes.is_call(user, *nodes.DROPOUTS) and not nodes.is_inactive_dropout(user)
        for user in node.users
    )
