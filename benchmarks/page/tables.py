"""A run of the suite as Markdown: each module's rows, with every goal beside its figure."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence

from rocmfx.bench import Comparison
from rocmfx.bench.comparison import on_gpu, on_host
from rocmfx.bench.suite import steps
from rocmfx.bench.suite.decoding import UNFUSED
from rocmfx.bench.suite.record import Figure, Goal, Record, gain, gain_on_gpu, shortfalls

Cells = dict[str, str]
"""Of one line, by heading."""

_PAIR = "inductor", "rocmfx"
_STEP, _MODEL, _QUEUED, _LAYER = range(4)
_TIMES = "Inductor", "Tuned", "No fusions", "rocmfx"
_HEADINGS = {
    _STEP: (*_TIMES, "Gain", "Limit", "Share", "Launches", "Errors", "Beside"),
    _MODEL: (*_TIMES, "Gain", "Errors", "Peak MiB", "Beside", "Kernels"),
    _QUEUED: (*_TIMES, "Gain", "Errors", "Peak MiB", "Beside"),
    _LAYER: (*_TIMES, "Gain", "Errors", "Beside", "Kernels"),
}
_LEFT_ALIGNED = {"Row", "Target", "Shows", "Errors", "Peak MiB", "Beside", "Kernels"}


def summary(record: Record, runs: int) -> str:
    """What ran where, and how the check on every row came out."""
    count = f"{len(record.groups) - len(record.missing)} of the suite's {len(record.groups)} rows"
    taken = f"{'one run' if runs == 1 else f'{runs} runs'}, {record.seconds:.0f} s"
    met = [goal.judged(record.outcomes)["met"] for goal in record.goals]
    found = {row.label: why for row in record.comparisons if (why := shortfalls(row))}
    lines = [
        f"{record.machine}: {count} in {taken} with {record.jobs} jobs.",
        f"Of {len(met)} goals, {met.count(True)} are met and {met.count(False)} are missed.",
        record.verdict(),
        *[""] * bool(found),
        *(f"- **{label}: {', and '.join(why)}**" for label, why in found.items()),
    ]
    return "\n".join(lines)


def of_module(record: Record, name: str) -> str:
    labels = [label for label, group in record.groups.items() if group.startswith(f"{name}: ")]
    goals, kinds = _Goals(record, labels), collections.defaultdict[int, list[Comparison]](list)
    rows = [row for row in record.comparisons if row.label in labels]
    for row in rows:
        kinds[_kind(row, name)].append(row)
    parts = [_comparisons(kinds[kind], kind, goals) for kind in sorted(kinds)]
    parts += [_table(list(_figures(record, labels, goals))), _table(list(goals.rest()))]
    notes = [f"- {row.label}: {note}" for row in rows for note in row.notes]
    notes += [f"- **Not run: {x}**: {why}" for x, why in record.missing.items() if x in labels]
    return "\n\n".join(filter(None, [*parts, "\n".join(notes)]))


class _Goals:
    """A module's goals. One whose figure is in a row's own line stands there, and only there."""

    def __init__(self, record: Record, labels: Sequence[str]) -> None:
        self._outcomes = record.outcomes
        self._left = [goal for goal in record.goals if goal.labels[0] in labels]

    def of(self, label: str) -> list[Goal]:
        return [goal for goal in self._left if list(goal.labels) == [label]]

    def beside(self, row: Comparison, figure: Figure, unit: str = "", spec: str = ".2f") -> str:
        """A figure, with its goal if it has one."""
        for goal in (x for x in self.of(row.label) if x.figure == figure):
            return self.taken(goal, unit, spec)
        return f"{figure(row):{spec}}{unit}"

    def taken(self, goal: Goal, unit: str = "", spec: str = ".2f") -> str:
        self._left.remove(goal)
        judged = goal.judged(self._outcomes)
        text = f"{judged['figure']:{spec if judged['met'] else '.4g'}}{unit}, goal {_bound(goal)}"
        return text if judged["met"] else f"**{text}**"

    def rest(self) -> Iterator[Cells]:
        for goal in self._left:
            judged = goal.judged(self._outcomes)
            texts = {True: "{:.3g}", False: "**{:.4g}, missed**", None: "**not run**"}
            figure = texts[judged["met"]].format(judged["figure"])
            yield {"Target": goal.name, "Goal": _bound(goal), "Figure": figure}


def _bound(goal: Goal) -> str:
    return f"{'at most ' * goal.at_most}{goal.bound:g}"


def _kind(row: Comparison, module: str) -> int:
    if steps.LIMIT in row.beside_us:
        return _STEP
    if on_gpu("rocmfx") in row.beside_us:
        return _QUEUED
    return _MODEL if module == "models" else _LAYER


def _comparisons(rows: Sequence[Comparison], kind: int, goals: _Goals) -> str:
    is_long = kind != _STEP and all(row.results["rocmfx"].time_us >= 1000 for row in rows)
    unit, scale = ("ms", 1000) if is_long else ("us", 1)
    cells = [_cells(row, kind, goals, scale) for row in rows]
    lines = [{x: line.get(x, "") for x in ("Row", *_HEADINGS[kind])} for line in cells]
    return _table(lines, {"Inductor": f"Inductor, {unit}", "rocmfx": f"rocmfx, {unit}"})


def _cells(row: Comparison, kind: int, goals: _Goals, scale: int) -> Cells:
    def number(us: float) -> str:
        return f"{us / scale:.{2 if scale > 1 else 1 if us < 100 else 0}f}"

    def timed(name: str) -> str:
        wall = number(row.results[name].time_us)
        if on_gpu(name) in row.beside_us:
            return f"{number(row.beside_us[on_gpu(name)])} ({wall})"
        return f"{wall} ± {number(row.results[name].spread_us)}" if kind == _MODEL else wall

    others, pair = _other_times(row), [row.results[name] for name in _PAIR]
    columns = {"Tuned": steps.TUNED, "No fusions": UNFUSED, "Limit": steps.LIMIT}
    cells = {heading: number(others.pop(x)) for heading, x in columns.items() if x in others}
    cells |= {
        "Row": f"**{row.label}**" if shortfalls(row) else row.label,
        "Inductor": timed("inductor"),
        "rocmfx": timed("rocmfx"),
        "Gain": goals.beside(row, gain, "x"),
        "Errors": ", ".join(
            f"{x.error:.1e}".replace("e-0", "e-") if x.error else "0" for x in pair
        ),
        "Peak MiB": ", ".join(f"{x.peak_bytes / 2**20:.0f}" for x in pair),
        "Beside": "; ".join(
            f"{x.removeprefix('rocmfx, ')} {number(us)}" for x, us in others.items()
        ),
        "Kernels": ", ".join(f"`{name}`" for name in row.kernels) or "left alone",
    }
    if kind in (_STEP, _QUEUED):
        cells["Gain"] = f"{goals.beside(row, gain_on_gpu(), 'x')} ({cells['Gain']})"
    if kind == _STEP:
        cells["Share"] = goals.beside(row, steps.share_of_limit)
    if all(steps.launch_count(name).name in row.figures for name in _PAIR):
        counts = (goals.beside(row, steps.launch_count(name), spec="g") for name in _PAIR)
        cells["Launches"] = " to ".join(counts)
    return cells


def _other_times(row: Comparison) -> dict[str, float]:
    """All but Inductor's and ours, as GPU times where there are any. Eager's only if it wins."""
    times = {name: result.time_us for name, result in row.results.items()}
    if times["eager"] >= times["inductor"]:
        del times["eager"]
    for name, us in row.beside_us.items():
        if not name.endswith(on_host("")):
            times[name.removesuffix(on_gpu(""))] = us
    return {name: us for name, us in times.items() if name not in _PAIR}


def _figures(record: Record, labels: Iterable[str], goals: _Goals) -> Iterator[Cells]:
    """Those of rows that compare nothing."""
    for label in (x for x in labels if x in record.outcomes):
        found = record.outcomes[label].found
        for name, value in found.items() if isinstance(found, dict) else ():
            goal = next((x for x in goals.of(label) if x.figure(found) == value), None)
            text = goals.taken(goal) if goal else f"{value:.4g}"
            yield {"Row": label, "Shows": name, "Figure": text}


def _table(lines: Sequence[Cells], renamed: Mapping[str, str] = {}) -> str:
    """Without the columns that are empty."""
    if not lines:
        return ""
    headings = [x for x in lines[0] if any(line[x] for line in lines)]
    rule = "".join("|---" if x in _LEFT_ALIGNED else "|--:" for x in headings) + "|"
    heading, *body = (
        f"| {' | '.join(line.get(x, x) for x in headings)} |" for line in (renamed, *lines)
    )
    return "\n".join([heading, rule, *body])
