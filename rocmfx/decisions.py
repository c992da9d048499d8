"""Decisions, and the report that lists them."""

import dataclasses
import json
import textwrap
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field

from rocmfx import messages

FORMAT_VERSION = 1
WHOLE_GRAPH = "graph"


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
    packed_bytes: int = 0
    times_us: dict[str, float] = field(default_factory=dict, hash=False)
    """What was measured, by kernel name and under `"inductor"`."""


@dataclass
class Report:
    decisions: list[Decision] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What holds for whole graphs, such as a pass that is turned off."""

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def extend(self, other: "Report") -> None:
        self.decisions += other.decisions
        for text in other.notes:
            self.note(text)

    @property
    def packed_bytes(self) -> int:
        return sum(decision.packed_bytes for decision in self.decisions)

    def to_json(self) -> str:
        content = {"version": FORMAT_VERSION, "packed_bytes": self.packed_bytes}
        return json.dumps(content | dataclasses.asdict(self), indent=1)

    def __str__(self) -> str:
        lines = _table(self.decisions) if self.decisions else ["No decisions."]
        return "\n".join([*lines, *(f"Note: {printable(text)}" for text in self.notes)])


def printable(text: str) -> str:
    """Text from a model, with control characters escaped."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def folded(decisions: Iterable[Decision]) -> list[tuple[str, list[Decision]]]:
    """Decisions that differ only in their layer's number, with a name for each such group."""
    groups: dict[tuple[object, ...], list[Decision]] = {}
    for each in decisions:
        pattern = tuple("*" if part.isdigit() else part for part in each.module.split("."))
        groups.setdefault((each.pass_name, pattern, each.kernel, each.reason), []).append(each)
    return [(_common_name(group), group) for group in groups.values()]


def _common_name(group: list[Decision]) -> str:
    parts = zip(*(decision.module.split(".") for decision in group))
    return ".".join(each[0] if len(set(each)) == 1 else "*" for each in parts)


def _table(decisions: list[Decision]) -> list[str]:
    passes = list(dict.fromkeys(decision.pass_name for decision in decisions))
    groups = sorted(folded(decisions), key=lambda group: passes.index(group[1][0].pass_name))
    rows = [("Pass", "Module", "Count", "Kernel", "Why")]
    for name, (first, *others) in groups:
        module, count = printable(name) or "-", str(1 + len(others))
        rows.append((first.pass_name, module, count, first.kernel or "-", printable(first.reason)))
    widths = [max(len(row[column]) for row in rows) for column in range(4)]
    lines = []
    for *cells, reason in rows:
        start = "  ".join(cell.ljust(width) for cell, width in zip(cells, widths)) + "  "
        first_line, *rest = textwrap.wrap(reason, 100, break_on_hyphens=False) or [""]
        lines += [(start + first_line).rstrip(), *(" " * len(start) + more for more in rest)]
    return [*lines, "", _summary(decisions)]


def _summary(decisions: list[Decision]) -> str:
    places = [each for each in decisions if each.pass_name != WHOLE_GRAPH]
    text = f"Replaced {sum(each.applied for each in places)} of {len(places)} places."
    if packed := sum(each.packed_bytes for each in places):
        text += f" Packed copies of weights take {messages.size(packed)}."
    return text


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


def report() -> Report:
    """What this process's compiles have decided, since it began or since `reset`."""
    with _lock:
        return Report(list(_report.decisions), list(_report.notes))


def reset() -> None:
    """Forget the report. Compiled models are not affected."""
    with _lock:
        _report.decisions.clear()
        _report.notes.clear()
    messages.forget()
