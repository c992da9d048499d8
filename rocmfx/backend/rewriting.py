"""The backend itself: capture, the passes, then Inductor."""

import contextlib
import functools
import gc
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from rocmfx import _torch, messages
from rocmfx._torch import autograd, breaks, coded_guards, dynamo, inductor, shards
from rocmfx.graph.capture import Captured, capture
from rocmfx.options import Options, Variables, current_variables, read_options
from rocmfx.passes import nodes
from rocmfx.passes.attention import SOFTMAXES
from rocmfx.passes.registry import PASSES
from rocmfx.reporting import decisions
from rocmfx.reporting.decisions import UNTOUCHED, Report, handed_on
from rocmfx.reporting.dumps import Dump
from rocmfx.targets import Target

Compiled = Callable[..., Any]
Compiler = Callable[[GraphModule, Sequence[Any], inductor.Settings], Compiled]

_fields = operator.attrgetter("compiler", "record", "dry_run", "variables", "write_dump")
_ALLOCATIONS = 200_000  # between two runs of the garbage collector


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    """Run the garbage collector less often: tracing makes millions of objects that stay."""
    youngest, *older = gc.get_threshold()
    gc.set_threshold(youngest and max(youngest, _ALLOCATIONS), *older)  # 0 is never
    try:
        yield
    finally:
        gc.set_threshold(youngest, *older)


@dataclass(eq=False)  # not frozen: torch sets attributes on it
class Backend:
    """Dynamo lets models share compiled code where their backends are equal."""

    __name__ = "rocmfx"

    compiler: Compiler = inductor.compile_graph
    """Takes each graph after rocmfx."""
    record: Callable[[Report], None] = decisions.record
    """Takes what was decided for each graph."""
    dry_run: Target | None = None
    """If given, decisions are made for this target, and nothing is rewritten for real."""
    variables: Variables | None = None
    """The environment at its model's first call. None until then."""
    write_dump: Callable[[Dump, Report], None] = Dump.write
    """Takes each graph's dump, with its report."""

    def __post_init__(self) -> None:
        breaks.watch(_record_breaks)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Backend) and _fields(self._settled()) == _fields(other._settled())

    def __hash__(self) -> int:
        return hash(self.dry_run)

    def _settled(self, is_compiling: bool = False) -> "Backend":
        """This backend with its variables read, which its model keeps from then on."""
        if self.variables is not None:
            return self
        settled = replace(self, variables=current_variables())
        with contextlib.suppress(ValueError):  # a mistake can be put right before the next call
            read_options(environment=settled.variables)
            if not dynamo.replace_backend(self, settled) and is_compiling:
                dynamo.guard_on(current_variables)  # with no model to keep them, the graph does
        return settled

    @collecting_seldom()
    def __call__(
        self,
        graph: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Compiled:
        given = {**({"mode": mode} if mode else {}), **(options or {})}
        chosen = read_options(given, self._settled(is_compiling=True).variables)
        settings, dump = inductor.settings_for(chosen.mode, chosen.inductor), Dump(chosen.dump_dir)
        dump.graph("0_dynamo", graph)
        breaks.watch(_record_breaks)
        try:
            compiled, report = self._rewritten(graph, inputs, chosen, settings, dump)
        except dynamo.CONTROL_FLOW:
            raise
        except Exception as error:
            report = Report([handed_on(_reason_for(error, chosen), is_counted=False)])
            compiled = self.compiler(graph, inputs, settings)
        # Only now, because Inductor may make Dynamo start again, and call this a second time.
        report.extend(_report_of(breaks.leading_to(graph)))
        self.record(report)
        self.write_dump(dump, report)
        return compiled

    @staticmethod
    def reset() -> None:
        """Called by `torch.compiler.reset()`."""
        inductor.reset()

    def _rewritten(
        self,
        graph: GraphModule,
        inputs: Sequence[Any],
        options: Options,
        settings: inductor.Settings,
        dump: Dump,
    ) -> tuple[Compiled, Report]:
        # These import Triton. Without it, that is a failure to fall back from like any other.
        from rocmfx.graph import rewrite
        from rocmfx.pipeline import Pipeline
        from rocmfx.runtime import fallback
        from rocmfx.selection import time_graph
        from rocmfx.selection.chooser import Chooser
        from rocmfx.selection.time_site import Measurer

        if inductor.freezes(settings):
            raise _torch.Uncapturable(
                "Inductor's freezing makes constants of the weights: turn it off"
            )
        if inductor.saves_graphs():
            raise _torch.Uncapturable(
                "it is compiled ahead of time, and only Inductor's own graphs can be saved: "
                "call the compiled model instead"
            )
        if autograd.trains(graph):
            _check_training(options)
        captured = capture(graph, inputs)
        if captured.communicates and (reason := shards.why_ranks_must_agree(settings)):
            raise _torch.Uncapturable(reason)
        coded_guards.cheapen(graph, inputs)
        measurer = Measurer(options, settings)
        pipeline = Pipeline(captured, options, Chooser(options, measurer, self.dry_run), dump)
        holds_softmax = _holds_softmax(captured, options)  # the original may yet be wanted
        report = pipeline.run()
        holds_softmax &= not pipeline.chooser.needs_inductors_own
        if all(each.pass_name == UNTOUCHED for each in report.decisions):
            report.decisions.insert(0, handed_on("it holds nothing that an enabled pass looks for"))
        plain = functools.partial(_without_kernels, graph, options, holds_softmax)
        if options.attention and holds_softmax:
            settings = inductor.without_attention_fusion(settings)

        def compile_with(module: GraphModule, examples: Sequence[Any]) -> Compiled:
            return self.compiler(module, examples, settings)

        if self.dry_run or not pipeline.applied:
            return compile_with(graph, inputs), report
        compiled = time_graph.faster_of(
            ours=lambda: rewrite.link(captured, compile_with, pipeline.budget.limit),
            theirs=lambda: compile_with(graph, inputs),
            inputs=inputs,
            captured=captured,
            choices=pipeline.applied,
            measurer=measurer,
            report=report,
        )
        may_repeat = not (options.strict or any(map(captured.writers_of, captured.inputs)))
        may_repeat &= not captured.communicates  # the other ranks would not repeat it
        has_packs = any(each.recipe.nbytes for each in captured.packs)
        guarded = fallback.guarded(
            compiled, plain, self.record, may_repeat=may_repeat, has_packs=has_packs
        )
        return guarded, report


def _record_breaks(backend: object, found: list[breaks.Break]) -> None:
    if isinstance(backend, Backend):
        backend.record(_report_of(found))


def _report_of(found: list[breaks.Break]) -> Report:
    report = Report(graph_breaks=[f"{each.source}: {each.cause}" for each in found])
    for code in filter(None, (each.skipped for each in found)):
        start = f"{code.co_filename}:{code.co_firstlineno}"
        report.note(f"the code from {start} runs uncompiled: Dynamo cannot resume after its break.")
    return report


def _without_kernels(graph: GraphModule, options: Options, holds_softmax: bool) -> Compiled:
    """The graph for falling back to. It is compiled at its first call."""
    if not (options.attention and holds_softmax):
        settings = inductor.settings_for(options.mode, options.inductor)
        return torch.compile(graph.forward, options=settings)
    # Inductor's own fusion is not safe, and unfused attention may not fit.
    given: dict[str, Any] = {
        x.name: x.name == "attention" for x in PASSES if hasattr(options, x.name)
    }
    given |= {"providers": "aten", "select": "heuristic"}
    given |= {"mode": options.mode, "inductor": options.inductor}
    quiet = Backend(record=lambda report: None, variables=())
    return torch.compile(graph.forward, backend=quiet, options=given)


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


def _check_training(options: Options) -> None:
    mend = "for inference, run under torch.no_grad() or torch.inference_mode()"
    if dynamo.is_evaluating():
        messages.warn_once("gradients", f"a model in eval mode is compiled for training: {mend}.")
    if not options.training:
        raise _torch.Uncapturable(f"it needs gradients, and the training option is off: {mend}")


def _reason_for(error: Exception, options: Options) -> str:
    is_a_limit = isinstance(error, _torch.Uncapturable)
    return str(error) if is_a_limit else messages.failed(error, options.strict)
