"""The torch.compile backend: capture, the passes, then Inductor."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from rocmfx import _torch, messages
from rocmfx._torch import dynamo, inductor, retrace, shards
from rocmfx.graph.capture import Captured, capture
from rocmfx.options import Options, read_options
from rocmfx.reporting import decisions
from rocmfx.reporting.decisions import Report, handed_on
from rocmfx.reporting.dumps import Dump
from rocmfx.targets import Target

Compiled = Callable[..., Any]
Compiler = Callable[[GraphModule, Sequence[Any], inductor.Settings], Compiled]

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


class Backend:
    """`compiler` takes each graph after rocmfx, and `record` takes what was decided for it.

    With `dry_run`, decisions are made for that target and nothing is rewritten for real.
    """

    __name__ = "rocmfx"

    def __init__(
        self,
        compiler: Compiler = inductor.compile_graph,
        record: Callable[[Report], None] = decisions.record,
        dry_run: Target | None = None,
    ) -> None:
        self.compiler, self.record, self.dry_run = compiler, record, dry_run

    @collecting_seldom()
    def __call__(
        self,
        graph: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Compiled:
        chosen = read_options({**({"mode": mode} if mode else {}), **(options or {})})
        settings, dump = inductor.settings_for(chosen.mode, chosen.inductor), Dump(chosen.dump_dir)
        dump.graph("0_dynamo", graph)
        try:
            compiled, report = self._rewritten(graph, inputs, chosen, settings, dump)
        except dynamo.CONTROL_FLOW:
            raise
        except Exception as error:
            report = Report([handed_on(_reason_for(error, chosen))])
            compiled = self.compiler(graph, inputs, settings)
        # Only now, because Inductor may make Dynamo start again, and call this a second time.
        self.record(report)
        dump.write(report)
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
        from rocmfx.passes.attention import SOFTMAXES
        from rocmfx.pipeline import Pipeline
        from rocmfx.runtime import fallback
        from rocmfx.selection import time_graph
        from rocmfx.selection.chooser import Chooser
        from rocmfx.selection.time_site import Measurer

        if inductor.freezes(settings):
            raise _torch.Uncapturable(
                "Inductor's freezing makes constants of the weights: turn it off"
            )
        captured = capture(graph, inputs)
        if captured.communicates and (reason := shards.why_ranks_must_agree(settings)):
            raise _torch.Uncapturable(reason)
        measurer = Measurer(options, settings)
        pipeline = Pipeline(captured, options, Chooser(options, measurer, self.dry_run), dump)
        holds_softmax = _holds(captured, *SOFTMAXES)  # the original may yet be wanted
        report = pipeline.run()
        if not report.decisions:
            report.decisions.append(handed_on("it holds nothing that an enabled pass looks for"))
        if options.attention and holds_softmax:
            settings = inductor.without_attention_fusion(settings)

        def compile_with(module: GraphModule, examples: Sequence[Any]) -> Compiled:
            return self.compiler(module, examples, settings)

        if self.dry_run or not pipeline.applied:
            return compile_with(graph, inputs), report
        compiled = time_graph.faster_of(
            lambda: rewrite.link(captured, compile_with, pipeline.pack_limit),
            lambda: compile_with(graph, inputs),
            captured,
            pipeline.applied,
            measurer,
            report,
        )
        may_repeat = not (options.strict or any(map(captured.writers_of, captured.inputs)))
        may_repeat &= not captured.communicates  # the other ranks would not repeat it
        has_packs = any(each.recipe.nbytes for each in captured.packs)
        guarded = fallback.guarded(
            compiled, graph, settings, self.record, may_repeat=may_repeat, has_packs=has_packs
        )
        return guarded, report


def _holds(captured: Captured, *ops: Any) -> bool:
    return any(captured.module.graph.find_nodes(op="call_function", target=op) for op in ops)


def _reason_for(error: Exception, options: Options) -> str:
    if not isinstance(error, _torch.Uncapturable):
        return messages.failed(error, options.strict)
    if str(error) == retrace.NEEDS_GRADIENTS and dynamo.is_evaluating():
        messages.warn_once("gradients", f"a model in eval mode is left to Inductor: {error}.")
    return str(error)


backend = Backend()
