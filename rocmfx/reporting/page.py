"""A dump's HTML page: the graph with its decisions marked, the reasons, and each pass's diff.

It needs no network and no scripts. Everything from the model goes through `_text`.
"""

import html
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import networkx as nx

from rocmfx import messages
from rocmfx.reporting.decisions import Decision, Report

_MOST_DRAWN = 150  # nodes in one drawing; more would be neither readable nor quick to lay out
_WIDTH, _HEIGHT, _COLUMN, _ROW = 176, 20, 188, 32

_STYLE = """
body { font: 14px system-ui, sans-serif; margin: 24px; color: #1b1b1b; background: white }
table { border-collapse: collapse }
th, td { text-align: left; padding: 3px 14px 3px 0; vertical-align: top }
tr + tr { border-top: 1px solid #e4e4e4 } summary { cursor: pointer; padding: 4px 0 }
details > div, pre { overflow: auto; margin: 4px 0 12px 16px } pre { font-size: 12px }
svg text { font: 11px monospace; text-anchor: middle } svg path { fill: none; stroke: #b5b5b5 }
rect { fill: #f2f2f2; stroke: #999 } .replaced rect { fill: #bfe8c5; stroke: #1a7f37 }
.refused rect { fill: #ffdfa8; stroke: #b35900; stroke-dasharray: 4 2 }
mark { padding: 1px 6px } mark.replaced, ins { background: #bfe8c5 }
mark.refused { background: #ffdfa8 }
del { background: #ffd7d5 } ins, del { text-decoration: none }
"""


@dataclass(frozen=True)
class Step:
    """A node, as it was captured."""

    name: str
    op: str
    module: str
    value: str
    operands: tuple[str, ...]


def render(
    steps: Sequence[Step],
    marks: Mapping[str, Decision],
    passes: Mapping[str, tuple[Sequence[str], Sequence[str]]],
    report: Report,
) -> str:
    """`marks` is by node name, and `passes` holds the graph's lines on both sides of each pass."""
    heading, *rows = report.table()
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>rocmfx dump</title>',
        f"<style>{_STYLE}</style>",
        f"<h1>What rocmfx did to this graph</h1><p>{_text(report.summary())}</p>",
        f"<table>{_row('th', heading)}{''.join(_row('td', row) for row in rows)}</table>",
        *(f"<p>{_text(line)}</p>" for line in report.remarks()),
        '<h2>The graph</h2><p><mark class="replaced">replaced</mark> '
        '<mark class="refused">looked at and left</mark> '
        "Point at a node for its shape and the reason.</p>",
        *_drawings(steps, marks),
        "<h2>What each pass changed</h2>",
        *(_diff(name, *sides) for name, sides in passes.items()),
    ]
    return "\n".join([*parts, "</html>"])


def _text(text: str) -> str:
    return html.escape(messages.printable(text))


def _row(tag: str, cells: Sequence[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{_text(cell)}</{tag}>" for cell in cells) + "</tr>"


def _state(decision: Decision | None) -> str:
    return "" if decision is None else "replaced" if decision.applied else "refused"


def _layer(step: Step) -> str:
    """The outermost numbered module around a node."""
    found = re.match(r"((?:.*?\.)??\d+)(?:\.|$)", step.module)
    return found[1] if found else ""


def _drawings(steps: Sequence[Step], marks: Mapping[str, Decision]) -> Iterator[str]:
    """One for each kind of layer: those with the same ops and outcomes are drawn once."""
    kinds: dict[object, tuple[list[Step], list[str]]] = {}
    for layer, run in itertools.groupby(steps, _layer):
        while part := list(itertools.islice(run, _MOST_DRAWN)):
            kind = tuple((x.op, x.value, _state(marks.get(x.name))) for x in part)
            kinds.setdefault(kind, (part, []))[1].append(layer or "outside the layers")
    opened = 0
    for part, layers in kinds.values():
        states = [_state(marks.get(step.name)) for step in part]
        title = layers[0] if len(layers) == 1 else f"{layers[0]} and {len(layers) - 1} more like it"
        counts = (
            f'<mark class="{x}">{states.count(x)}</mark>'
            for x in ("replaced", "refused")
            if x in states
        )
        opened += any(states)
        yield (
            f"<details{' open' if any(states) and opened <= 2 else ''}>"
            f"<summary>{_text(title)}: {len(part)} nodes {' '.join(counts)}</summary>"
            f"<div>{_drawing(part, marks)}</div></details>"
        )


def _drawing(steps: Sequence[Step], marks: Mapping[str, Decision]) -> str:
    graph = nx.DiGraph()
    graph.add_nodes_from(step.name for step in steps)
    graph.add_edges_from((step.name, x) for step in steps for x in step.operands if x in graph)
    # From the results upwards, so that each node sits just above its first reader.
    rows = list(nx.topological_generations(graph))[::-1]
    at = {
        name: (x * _COLUMN + 1, y * _ROW + 1)
        for y, row in enumerate(rows)
        for x, name in enumerate(row)
    }
    shapes = []
    for reader, operand in graph.edges:
        (x0, y0), (x1, y1) = ((x + _WIDTH // 2, y) for x, y in (at[operand], at[reader]))
        bulge = _WIDTH * 3 // 4 if x0 == x1 and y1 - y0 > _ROW else 0
        shapes.append(
            f'<path d="M{x0} {y0 + _HEIGHT}'
            f'C{x0 + bulge} {y0 + _ROW} {x1 + bulge} {y1 - 12} {x1} {y1}"/>'
        )
    for step in steps:
        decision, (x, y) = marks.get(step.name), at[step.name]
        why = (
            [f"{decision.pass_name}: {decision.kernel or 'left'}: {decision.reason}"]
            if decision
            else []
        )
        tip = "\n".join(map(_text, filter(None, [f"{step.name}: {step.value}", step.module, *why])))
        shapes.append(
            f'<g class="{_state(decision)}"><title>{tip}</title>'
            f'<rect x="{x}" y="{y}" width="{_WIDTH}" height="{_HEIGHT}" rx="4"/>'
            f'<text x="{x + _WIDTH // 2}" y="{y + 14}">{_text(step.op[:26])}</text></g>'
        )
    width, height = max(map(len, rows)) * _COLUMN + _WIDTH // 2, len(rows) * _ROW
    return f'<svg width="{width}" height="{height}">{"".join(shapes)}</svg>'


def _diff(pass_name: str, before: Sequence[str], after: Sequence[str]) -> str:
    """Lines name their nodes and so are unique, which makes the diff one sweep."""
    old, new, removed, lines = set(before), set(after), iter(before), []
    for line in after:
        if line in old:
            gone = itertools.takewhile(line.__ne__, removed)
            lines += [f"<del>- {_text(x)}</del>" for x in gone if x not in new]
        else:
            lines.append(f"<ins>+ {_text(line)}</ins>")
    lines += [f"<del>- {_text(x)}</del>" for x in removed if x not in new]
    if not lines:
        return f"<p>{pass_name}: nothing.</p>"
    summary = f"{pass_name}: {len(old - new)} lines out, {len(new - old)} in"
    return f"<details><summary>{summary}</summary><pre>{chr(10).join(lines)}</pre></details>"
