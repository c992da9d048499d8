"""Decisions, and the report that lists them."""

import dataclasses
import json
import os
import shutil
import sys
import textwrap
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import PurePath

from rocmfx import messages
from rocmfx.messages import printable

FORMAT_VERSION = 1
WHOLE_GRAPH = "graph"
UNTOUCHED = "untouched"
_REASON_WIDTH = 100
_LEAST_REASON_WIDTH = 50  # with less room beside its row, a reason goes under it


@dataclass(frozen=True)
class Decision:
    """What was done at one place in a graph, and why."""

    pass_name: str
    module: str
    applied: bool
    kernel: str | None
    reason: str
    problem: str = ""
    """The operands' dtypes and shapes."""
    source: str = ""
    """The file and line of the model's code."""
    node: str = ""
    """The node's name in the dumps."""
    target: str = ""
    tile: str = ""
    flops: int = 0
    """The matrix arithmetic that counts here. No product counts in two decisions."""
    packed_bytes: int = 0
    times_us: dict[str, float] = field(default_factory=dict, hash=False)
    """What was measured, by kernel name and under `"inductor"`."""
    weight_bytes: int = 0
    """The weights that those products can read in one call, as the model stores them."""
    is_counted: bool = True
    """False if there may be work here that `flops` leaves out, since its cost is unknown."""
    backward_kernel: str | None = None
    """What computes the gradients here. None if none are needed, or the place was not taken."""


def handed_on(reason: str, is_counted: bool = True) -> Decision:
    """For a graph that goes to Inductor whole."""
    return Decision(WHOLE_GRAPH, "", False, None, reason, is_counted=is_counted)


def undone(decision: Decision, reason: str) -> Decision:
    """For a place that was taken, and then went to Inductor after all."""
    return dataclasses.replace(
        decision,
        applied=False,
        kernel=None,
        backward_kernel=None,
        tile="",
        packed_bytes=0,
        reason=reason,
    )


@dataclass
class Report:
    decisions: list[Decision] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What holds for whole graphs, such as a pass that is turned off."""
    flops: int = 0
    """The matrix arithmetic of all the graphs, in one call of each."""
    weight_bytes: int = 0
    """The weights that their products can read, in one call of each."""
    graph_breaks: list[str] = field(default_factory=list)
    """The file, line and cause of each."""

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def extend(self, other: "Report") -> None:
        self.decisions += other.decisions
        self.flops += other.flops
        self.weight_bytes += other.weight_bytes
        self.graph_breaks = list(dict.fromkeys([*self.graph_breaks, *other.graph_breaks]))
        for text in other.notes:
            self.note(text)

    @property
    def packed_bytes(self) -> int:
        return sum(decision.packed_bytes for decision in self.decisions)

    def to_json(self) -> str:
        content = {"version": FORMAT_VERSION, "packed_bytes": self.packed_bytes}
        return json.dumps(content | dataclasses.asdict(self), indent=1)

    def table(self) -> list[tuple[str, ...]]:
        """A heading, then a row for each group of decisions that differ only in their layer."""
        rows = [("Pass", "Module", "Count", "Kernel", "Work", "Why")]
        for pass_name, decisions in self._by_pass().items():
            for name, group in _folded(decisions):
                first, module = group[0], printable(name) or "-"
                source = "/".join(PurePath(first.source).parts[-2:])
                why = first.reason + (f" [{source}]" if source and not first.applied else "")
                kernel = " + ".join(filter(None, (first.kernel, first.backward_kernel))) or "-"
                count = str(len(group))
                work = self._share(group) if all(each.is_counted for each in group) else "?"
                rows.append((pass_name, module, count, kernel, work, printable(why)))
        return list(rows)

    def summary(self) -> str:
        """What was replaced, and what its shares leave out."""
        return " ".join([self._headline(), *self._gaps()])

    def remarks(self) -> list[str]:
        """A line for each graph break and each note."""
        breaks = (f"Graph break at {text}" for text in self.graph_breaks)
        return [printable(x) for x in (*breaks, *(f"Note: {text}" for text in self.notes))]

    def __str__(self) -> str:
        if not self.decisions:
            return "\n".join(["No decisions.", *self._gaps(), *self.remarks()])
        lines = _laid_out(self.table())
        passes = {name: x for name, x in self._by_pass().items() if name != WHOLE_GRAPH}
        parts = [f"  {name}: {self._part(name, x)}" for name, x in passes.items()]
        parts = parts if len(parts) > 1 else []
        return "\n".join([*lines, "", self._headline(), *parts, *self._gaps(), *self.remarks()])

    def _headline(self) -> str:
        places = [x for x in self.decisions if x.pass_name not in (WHOLE_GRAPH, UNTOUCHED)]
        read = self._weight_share(each for each in places if each.applied)
        return f"Replaced {self._taken(places)}." + (f" They read {read}." if read else "")

    def _part(self, pass_name: str, decisions: list[Decision]) -> str:
        if pass_name == UNTOUCHED:
            text, share = _count(len(decisions), "op"), self._share(decisions)
            text += f", with {share} of the matrix arithmetic" if share != "-" else ""
        else:
            text, decisions = self._taken(decisions), [x for x in decisions if x.applied]
        read = self._weight_share(decisions)
        return text + (f"; they read {read}" if read else "")

    def _gaps(self) -> list[str]:
        unknown = [each.pass_name for each in self.decisions if not each.is_counted]
        graphs, gaps = unknown.count(WHOLE_GRAPH), []
        if self.graph_breaks:
            gaps.append(
                f"With {_count(len(self.graph_breaks), 'graph break')}, part of the model was "
                "never seen: the shares leave out whatever runs between the graphs."
            )
        if graphs:
            gaps.append(
                f"Part of the model was never seen: the shares leave out "
                f"{_count(graphs, 'graph')} that went to Inductor whole."
            )
        if ops := len(unknown) - graphs:
            gaps.append(f"The share of arithmetic leaves out {_count(ops, 'op')} of unknown cost.")
        return gaps

    def _by_pass(self) -> dict[str, list[Decision]]:
        passes: dict[str, list[Decision]] = {}
        for decision in self.decisions:
            passes.setdefault(decision.pass_name, []).append(decision)
        return passes

    def _share(self, decisions: list[Decision]) -> str:
        flops = sum(decision.flops for decision in decisions)
        return _percent(flops, self.flops) if flops and self.flops else "-"

    def _weight_share(self, decisions: Iterable[Decision]) -> str | None:
        read, total = sum(each.weight_bytes for each in decisions), self.weight_bytes
        return f"{_percent(read, total)} of the weight bytes" if read and total else None

    def _taken(self, places: list[Decision]) -> str:
        taken = [each for each in places if each.applied]
        text = f"{len(taken)} of {len(places)} places"
        if (share := self._share(taken)) != "-":
            text += f", with {share} of the matrix arithmetic"
        if packed := sum(each.packed_bytes for each in taken):
            text += f", and {messages.size(packed)} of packed weights"
        return text


def _laid_out(rows: list[tuple[str, ...]]) -> Iterator[str]:
    """The table's lines. On a terminal, reasons are wrapped to fit it."""
    columns = shutil.get_terminal_size().columns if os.isatty(1) else sys.maxsize
    starts = [x[:-1] for x in messages.aligned([(*row[:-1], "|") for row in rows])]
    is_beside = columns - len(starts[0]) >= _LEAST_REASON_WIDTH
    indent = " " * (len(starts[0]) if is_beside else 4)
    width = max(min(columns - len(indent), _REASON_WIDTH), 1)
    yield starts[0] + rows[0][-1] if is_beside else starts[0].rstrip()
    for start, above, row in zip(starts[1:], rows, rows[1:]):
        why = "(as above)" if row[-1] == above[-1] else row[-1]
        reason = textwrap.wrap(why, width, break_on_hyphens=False) or [""]
        yield (start + reason.pop(0) if is_beside else start).rstrip()
        yield from (indent + line for line in reason)


def _percent(part: int, whole: int) -> str:
    """Only the whole is 100.0%."""
    return f"{part / whole if part >= whole else min(part / whole, 0.999):.1%}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _folded(decisions: Iterable[Decision]) -> list[tuple[str, list[Decision]]]:
    """Decisions that differ only in their layer's number, with a name for each such group."""
    groups: dict[tuple[object, ...], list[Decision]] = {}
    for each in decisions:
        pattern = tuple("*" if part.isdigit() else part for part in each.module.split("."))
        kernels = each.kernel, each.backward_kernel
        groups.setdefault((each.pass_name, pattern, kernels, each.reason), []).append(each)
    return [(_common_name(group), group) for group in groups.values()]


def _common_name(group: list[Decision]) -> str:
    parts = zip(*(decision.module.split(".") for decision in group))
    return ".".join(each[0] if len(set(each)) == 1 else "*" for each in parts)


_lock = threading.Lock()
_report = Report()


def record(graph: Report) -> None:
    """Add a compiled graph's decisions to this process's report, and log them."""
    with _lock:
        _report.extend(graph)
    for each in graph.decisions:
        outcome = each.kernel or "left to Inductor"
        messages.log.info(
            "%s %s: %s: %s", each.pass_name, printable(each.module), outcome, each.reason
        )


def withdraw(graph: Report) -> None:
    """Have this process's report show that a recorded graph's kernels no longer run."""
    taken = {id(each) for each in graph.decisions if each.applied}  # other graphs' can be equal
    why = "was chosen, but the graph fell back to Inductor at run time"
    with _lock:
        _report.decisions[:] = [
            undone(x, f"{x.kernel} {why}") if id(x) in taken else x for x in _report.decisions
        ]


def remove(graph: Report, note: str) -> None:
    """Take a recorded graph's rows and work out of this process's report, and say why."""
    rows = set(map(id, graph.decisions))
    with _lock:
        if any(id(x) in rows for x in _report.decisions):  # which `reset` may have emptied
            _report.decisions[:] = [x for x in _report.decisions if id(x) not in rows]
            _report.flops -= graph.flops
            _report.weight_bytes -= graph.weight_bytes
        _report.note(note)


def report() -> Report:
    """What this process's compiles have decided, since it began or since `reset`."""
    with _lock:
        copy = Report()
        copy.extend(_report)
        return copy


def reset() -> None:
    """Forget the report. Compiled models are not affected."""
    global _report
    with _lock:
        _report = Report()
    messages.forget()
