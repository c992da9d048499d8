"""The backend itself: its options, its report, and Inductor alone where rocmfx cannot help."""

import contextlib
import functools
import gc
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import GraphModule

from rocmfx import _torch, messages
from rocmfx._torch import breaks, dynamo, inductor
from rocmfx.options import Options, Variables, current_variables, read_options
from rocmfx.reporting import decisions
from rocmfx.reporting.decisions import Report, handed_on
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
        # This imports Triton. Without it, that is a failure to fall back from like any other.
        from rocmfx.backend.compiling import Compiling

        plain = functools.partial(_without_kernels, graph, options)
        compiling = Compiling(graph, inputs, options, settings, self.compiler, self.record, plain)
        return compiling.run(dump, self.dry_run)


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
        return torch.compile(dynamo.traceable(graph), options=settings)
    from rocmfx.passes.registry import PASSES

    # Inductor's own fusion is not safe, and unfused attention may not fit.
    given: dict[str, Any] = {
        x.name: x.name == "attention" for x in PASSES if hasattr(options, x.name)
    }
    given |= {"providers": "aten", "select": "heuristic", "store_graphs": False}
    given |= {
        "mode": options.mode,
        "inductor": inductor.without_attention_fusion(options.inductor or {}),
    }
    quiet = Backend(record=lambda report: None, variables=())
    return torch.compile(dynamo.traceable(graph), backend=quiet, options=given)


def _reason_for(error: Exception, options: Options) -> str:
    is_a_limit = isinstance(error, _torch.Uncapturable)
    return str(error) if is_a_limit else messages.failed(error, options.strict)
