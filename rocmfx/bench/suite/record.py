"""What a run has found so far, as tables and as JSON, and the goals that it is held to."""

import json
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rocmfx import bench, messages
from rocmfx.bench import Comparison, Result
from rocmfx.bench.comparison import on_gpu
from rocmfx.messages import UsageError
from rocmfx.reporting.decisions import Report

LEAST_GAIN, MOST_ERROR = 0.98, 2
"""What every row is held to, as multiples of Inductor's speed and error."""

Found = Comparison | dict[str, float] | None
"""What a row returns: a comparison, figures by name, or nothing if it prints for itself."""
Figure = Callable[[Any], float]


@dataclass(frozen=True)
class Outcome:
    found: Found = None
    failure: str = ""
    traceback: str = ""
    """Empty where the row only lacks a library."""
    seconds: float = 0.0
    alone_seconds: float = 0.0
    """The part for which other processes were stopped."""


@dataclass(frozen=True)
class _Saved(Comparison):
    """A row read back from JSON, which holds a summary of its report and launches."""

    content: dict[str, Any] = field(default_factory=dict)

    @property
    def kernels(self) -> dict[str, int]:
        return self.content["kernels"]

    def to_dict(self) -> dict[str, Any]:
        return self.content


def _outcomes_in(run: dict[str, Any]) -> Iterator[tuple[str, Outcome]]:
    for x in (*run["rows"], *run["figures"], *run["failures"]):
        found = x.get("values")
        if "results" in x:
            results = {name: Result(**result) for name, result in x["results"].items()}
            more = x["beside_us"], x["notes"], x["figures"]
            found = _Saved(x["label"], results, Report(), *more, content=x)
        failure = x.get("reason", ""), x.get("traceback", "")
        yield x["label"], Outcome(found, *failure, x["seconds"], x["alone_seconds"])


def gain(row: Comparison) -> float:
    return row.speedup


def peak_memory(row: Comparison) -> float:
    """As a share of Inductor's."""
    return row.results["rocmfx"].peak_bytes / row.results["inductor"].peak_bytes


@dataclass(frozen=True)
class Noted:
    """The figure that a row has put in its `figures` under this name."""

    name: str

    def __call__(self, row: Comparison) -> float:
        return row.figures[self.name]


@dataclass(frozen=True)
class _Gain:
    over: tuple[str, ...]
    of: str

    def __call__(self, row: Comparison) -> float:
        times = {name: result.time_us for name, result in row.results.items()} | row.beside_us
        return min(times[name] for name in self.over) / times[self.of]


def gain_over(*names: str, of: str = "rocmfx") -> Figure:
    """Over the fastest of some contenders, or of the times beside them."""
    return _Gain(names, of)


def gain_on_gpu(of: str = "rocmfx") -> Figure:
    """Over Inductor, when neither waits for the host."""
    return gain_over(on_gpu("inductor"), of=on_gpu(of))


def time_over(name: str) -> Figure:
    return lambda row: 1 / gain_over(name)(row)


@dataclass(frozen=True)
class Goal:
    name: str
    bound: float
    labels: Sequence[str]
    figure: Figure = gain
    """Of one row. Of several, the worst counts, or with `mean` their geometric mean."""
    at_most: bool = False
    mean: bool = False

    def judged(self, outcomes: dict[str, Outcome]) -> dict[str, Any]:
        """`figure` and `met` are None unless all its rows have run."""
        figure = met = None
        rows = [outcomes.get(label, Outcome()).found for label in self.labels]
        try:
            figures = [self.figure(row) for row in rows if row]
        except KeyError:  # a contender that this GPU lacks
            figures = []
        if len(figures) == len(rows):
            worst = max if self.at_most else min
            figure = (statistics.geometric_mean if self.mean else worst)(figures)
            met = figure <= self.bound if self.at_most else figure >= self.bound
        goal = {"at_most" if self.at_most else "at_least": self.bound}
        return {"name": self.name, **goal, "figure": figure, "met": met, "rows": list(self.labels)}


def shortfalls(row: Comparison) -> list[str]:
    ours, theirs = (row.results[name].error for name in ("rocmfx", "inductor"))
    slow = [f"{row.speedup:.3f}x Inductor's speed"] * (row.speedup < LEAST_GAIN)
    is_right = ours <= MOST_ERROR * theirs and ours != float("inf")
    return slow + [f"error {ours:.1e} against Inductor's {theirs:.1e}"] * (not is_right)


@dataclass
class Record:
    machine: str
    groups: dict[str, str]
    """Of each row that is to be run, by its label."""
    goals: Sequence[Goal] = ()
    jobs: int = 1
    seconds: float = 0.0
    outcomes: dict[str, Outcome] = field(default_factory=dict)

    @classmethod
    def restored(
        cls, paths: Sequence[Path], groups: dict[str, str], goals: Sequence[Goal]
    ) -> "Record":
        """From saved runs on one machine. A later row replaces an earlier one, unless it failed."""
        record = cls("", groups, goals)
        for path in paths:
            try:
                run = json.loads(path.read_bytes())
                if run["version"] != bench.FORMAT_VERSION:
                    raise ValueError(f"its format is {run['version']}")
                outcomes, machine = dict(_outcomes_in(run)), run["machine"]
                record.seconds += run["seconds"]
                record.jobs = max(record.jobs, run["jobs"])
            except (ValueError, KeyError, TypeError) as error:
                why = messages.one_line(error)
                raise UsageError(f"{path} is no saved run of the suite ({why})") from error
            if record.machine not in ("", machine):
                raise UsageError(f"{path} is from {machine}, and not from {record.machine}")
            found = {label: x for label, x in record.outcomes.items() if x.found}
            record.machine = machine
            record.outcomes |= {k: x for k, x in outcomes.items() if x.found or k not in found}
        return record

    @property
    def missing(self) -> dict[str, str]:
        """Why each row that has no result has none."""
        failed = {label: x.failure for label, x in self._finished().items() if x.failure}
        return failed | dict.fromkeys(self._unfinished(), "the run was cut off")

    @property
    def comparisons(self) -> list[Comparison]:
        return [x.found for x in self._finished().values() if isinstance(x.found, Comparison)]

    @property
    def is_whole(self) -> bool:
        """Whether each row ran, or lacked only a library."""
        return not (self._unfinished() or any(x.traceback for x in self.outcomes.values()))

    def to_json(self) -> str:
        finished = self._finished().items()
        content = {
            "version": bench.FORMAT_VERSION,
            "machine": self.machine,
            "rows": [self._about(x.label) | x.to_dict() for x in self.comparisons],
            "figures": [
                self._about(label) | {"values": x.found}
                for label, x in finished
                if isinstance(x.found, dict)
            ],
            "failures": [
                self._about(label) | {"reason": x.failure, "traceback": x.traceback}
                for label, x in finished
                if x.failure
            ],
            "unfinished": self._unfinished(),
            "targets": self._judged(),
            "shortfalls": self._shortfalls(),
            "jobs": self.jobs,
            "seconds": self.seconds,
        }
        return json.dumps(content, indent=1)

    def save(self, path: Path) -> None:
        """By a rename, so that the file is whole whenever the run is cut off."""
        draft = path.with_name(f".{path.name}.tmp")
        draft.write_text(self.to_json(), encoding="utf-8")
        draft.replace(path)

    def verdict(self) -> str:
        """Of the check on every row."""
        count = len(self.comparisons)
        return (
            f"{count - len(self._shortfalls())} of {count} rows are at least {LEAST_GAIN}x "
            f"Inductor, with at most {MOST_ERROR} times its error."
        )

    def __str__(self) -> str:
        missing = self.missing
        count = f"{len(self.groups) - len(missing)} of {len(self.groups)}"
        parts = [
            [f"{self.machine}: {count} rows in {self.seconds:.0f} s"],
            self._rows(),
            self._figures(),
            self._goals(),
            self._check(),
            [f"Not run: {label}: {why}" for label, why in missing.items()],
        ]
        return "\n\n".join("\n".join(lines) for lines in parts if lines)

    def _finished(self) -> dict[str, Outcome]:
        return {label: self.outcomes[label] for label in self.groups if label in self.outcomes}

    def _unfinished(self) -> list[str]:
        return [label for label in self.groups if label not in self.outcomes]

    def _about(self, label: str) -> dict[str, Any]:
        outcome = self.outcomes[label]
        seconds = {"seconds": outcome.seconds, "alone_seconds": outcome.alone_seconds}
        return {"label": label, "group": self.groups[label], **seconds}

    def _judged(self) -> list[dict[str, Any]]:
        wanted = (x for x in self.goals if self.groups.keys() >= set(x.labels))
        return [goal.judged(self.outcomes) for goal in wanted]

    def _shortfalls(self) -> dict[str, list[str]]:
        return {row.label: found for row in self.comparisons if (found := shortfalls(row))}

    def _rows(self) -> list[str]:
        def cells(row: Comparison) -> Iterable[str]:
            pair = row.results["inductor"], row.results["rocmfx"]
            yield row.label
            yield from (f"{x.time_us:.1f} +-{x.spread_us:.1f}" for x in pair)
            yield f"{row.speedup:.2f}x"
            yield ", ".join(f"{x.error:.1e}" for x in pair)
            yield ", ".join(f"{n} x {name}" for name, n in row.kernels.items()) or "left alone"

        heading = "Row", "Inductor, us", "rocmfx, us", "Gain", "Errors", "Kernels"
        notes = [f"Note: {row.label}: {text}" for row in self.comparisons for text in row.notes]
        return _table(heading, [tuple(cells(row)) for row in self.comparisons]) + notes

    def _figures(self) -> list[str]:
        """Those of rows that are no comparison. A comparison prints its own as it ends."""
        found = {label: x.found for label, x in self._finished().items()}
        named = {label: x for label, x in found.items() if isinstance(x, dict)}
        cells = [(label, name, f"{x:.4g}") for label in named for name, x in named[label].items()]
        return _table(("Row", "Shows", "Figure"), cells)

    def _goals(self) -> list[str]:
        def cells(x: dict[str, Any]) -> Sequence[str]:
            goal = f"at most {x['at_most']:g}" if "at_most" in x else f"{x['at_least']:g}"
            figure = "-" if x["figure"] is None else f"{x['figure']:.3f}"
            return (
                x["name"],
                goal,
                figure,
                {True: "met", False: "MISSED", None: "not run"}[x["met"]],
            )

        return _table(("Target", "Goal", "Figure", "Verdict"), list(map(cells, self._judged())))

    def _check(self) -> list[str]:
        lines = [f"  MISSED: {x}: {', and '.join(why)}" for x, why in self._shortfalls().items()]
        return [self.verdict(), *lines] if self.comparisons else []


def _table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    return messages.aligned([heading, *rows]) if rows else []
