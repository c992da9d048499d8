"""One graph's compile: from its verdict, stored or new, to the function that Dynamo calls."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import GraphModule

from rocmfx import _torch, messages
from rocmfx._torch import autograd, coded_guards, dynamo, each_call, expiry, inductor, saving
from rocmfx.graph import small_copies
from rocmfx.graph.rewritten import Compiled, Rewritten
from rocmfx.options import Options, covers
from rocmfx.reporting.decisions import Report
from rocmfx.reporting.dumps import Dump
from rocmfx.runtime import fallback, packs
from rocmfx.stored import plain, saved, wiring
from rocmfx.stored.shelf import Shelf, Verdict
from rocmfx.targets import Target


@dataclass
class Compiling:
    graph: GraphModule
    inputs: Sequence[Any]
    options: Options
    settings: inductor.Settings
    compiler: Callable[[GraphModule, Sequence[Any], inductor.Settings], Compiled]
    record: Callable[[Report], None]
    without_kernels: Callable[[bool], Compiled]
    """Makes the graph for falling back to, given whether it holds a softmax."""

    def run(self, dump: Dump, dry_run: Target | None) -> tuple[Compiled, Report]:
        """Raises `Uncapturable`."""
        self._check()
        if expiry.is_succeeding():  # its weights may have moved since its packs were given up
            packs.give_up(x for x in self.inputs if isinstance(x, torch.nn.Parameter))
        graph, inputs, options, names = self.graph, self.inputs, self.options, dynamo.ModuleNames()
        if globs := options.exclude:
            names.keep_apart(lambda name: any(covers(glob, name) for glob in globs))
        coded_guards.cheapen(graph, inputs)
        storing = replace(options, store_graphs=False) if dry_run else options
        shelf = Shelf(graph, inputs, names, storing, self.settings)
        if verdict := shelf.find():
            return self._compiled(verdict, lambda ours, theirs: ours()), verdict.report

        from rocmfx.backend.deciding import Deciding  # which imports every pass and kernel

        deciding = Deciding(graph, inputs, names, options, self.settings, dump, dry_run)
        verdict = deciding.verdict()
        if reason := deciding.why_not_lasting:
            shelf.leave_empty(reason)
        verdict = shelf.draft(verdict, deciding.captured.boundary)
        try:
            compiled = self._compiled(
                verdict, functools.partial(deciding.faster_of, verdict=verdict)
            )
        except dynamo.CONTROL_FLOW:  # the next process will make this false start too
            shelf.store(verdict)
            raise
        shelf.store(verdict)
        return compiled, verdict.report

    def _check(self) -> None:
        if inductor.freezes(self.settings):
            raise _torch.Uncapturable(
                "Inductor's freezing makes constants of the weights: turn it off"
            )
        if saving.is_wanted() and not saving.IS_POSSIBLE:
            raise _torch.Uncapturable(
                "it is compiled ahead of time, and this torch saves only Inductor's own graphs: "
                "update torch, or call the compiled model instead"
            )
        if autograd.trains(self.graph):
            self._check_training()

    def _check_training(self) -> None:
        mend = "for inference, run under torch.no_grad() or torch.inference_mode()"
        if is_evaluating := dynamo.is_evaluating():
            warning = f"a model in eval mode is compiled for training: {mend}."
            messages.warn_once("gradients", warning)
        if not self.options.training:
            raise _torch.Uncapturable(f"it needs gradients, and the training option is off: {mend}")
        for value in () if is_evaluating else self.inputs:
            if isinstance(value, torch.nn.Parameter) and value.requires_grad:
                packs.note_training(value)

    def _compiled(self, verdict: Verdict, faster_of: Callable[..., Compiled]) -> Compiled:
        settings, rewritten = self.settings, verdict.rewritten
        if self.options.attention and verdict.holds_softmax:
            settings = inductor.without_attention_fusion(settings)
        theirs = functools.cache(lambda: self.compiler(self.graph, self.inputs, settings))
        if rewritten is None:
            return theirs()
        wires = _wires_to_save(rewritten) if saving.is_wanted() else None
        retire = self._retiring(rewritten, verdict.report)

        @functools.cache
        def inductors() -> Compiled:
            chosen = settings
            if self.options.fusions and autograd.trains(self.graph):
                chosen = inductor.with_last_pass(settings, small_copies.merge)
            with saving.recording(rewritten.module, self.graph):
                return self.compiler(rewritten.module, rewritten.examples(self.inputs), chosen)

        def ours() -> Compiled:
            inner = inductors() if saving.is_wanted() else each_call.bare(inductors())
            return rewritten.wiring.around(inner, self.inputs, verdict.pack_limit, retire)

        compiled = faster_of(ours, theirs)
        is_undone = not any(decision.applied for decision in verdict.report.decisions)
        if is_undone:
            return compiled
        guarded = fallback.guarded(
            compiled,
            functools.partial(self.without_kernels, verdict.holds_softmax),
            verdict.report,
            self.record,
            may_repeat=rewritten.may_repeat and not self.options.strict,
            has_packs=any(recipe.nbytes for recipe, _ in rewritten.wiring.recipes),
        )
        if wires is None:
            return guarded
        quantizes = self.options.quantize is not None
        text = saved.describe(wires, self.inputs, verdict.report, verdict.readings, quantizes)
        return saving.saveable(guarded, inductors(), self.graph, text, saved.restore, saved.checked)

    def _retiring(self, rewritten: Rewritten, report: Report) -> Callable[[], bool] | None:
        """A function that replaces the graph with one that has no packs, if it could do without.

        In training, a checkpoint has to be computed again by the graph that first computed it.
        """
        sizes = [recipe.nbytes for recipe, _ in rewritten.wiring.recipes]
        if not (sizes and all(sizes)) or autograd.trains(self.graph):
            return None
        guard = expiry.installed()
        return functools.partial(fallback.retire, guard, report) if guard else None


def _wires_to_save(rewritten: Rewritten) -> dict[str, Any]:
    try:
        return wiring.encode(rewritten)
    except plain.NotPlain as reason:
        mend = "call the compiled model instead"
        raise _torch.Uncapturable(f"our kernels cannot be saved, as {reason}: {mend}") from None
