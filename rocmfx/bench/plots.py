"""Bars of speed beside Inductor. Matplotlib is optional, and is imported only to draw."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rocmfx.bench.comparison import Comparison

_COLOURS = {"eager": "#bbbbbb", "inductor": "#4477aa", "rocmfx": "#cc3311"}
_LINEAR_UP_TO = 5  # one far larger gain would make the other bars unreadable


def contenders(comparisons: Sequence[Comparison], title: str, path: Path) -> None:
    """Each contender's speed as a multiple of Inductor's."""
    figure = _figure(11, 1.4 + 0.6 * len(comparisons))
    axes = figure.subplots()
    for offset, (name, colour) in enumerate(_COLOURS.items(), start=-1):
        speeds = [x.results["inductor"].time_us / x.results[name].time_us for x in comparisons]
        places = [row + offset * 0.28 for row in range(len(comparisons))]
        axes.bar_label(
            axes.barh(places, speeds, 0.26, color=colour, label=name), fmt=" %.2fx", fontsize=8
        )
    _lay_out(axes, [x.label for x in comparisons], max(x.speedup for x in comparisons))
    axes.set(xlabel="speed, as a multiple of Inductor's", title=title)
    figure.legend(loc="outside lower center", ncols=len(_COLOURS))
    _save(figure, path)


def gains(panels: Mapping[str, Mapping[str, float]], title: str, path: Path) -> None:
    """A panel under each heading, with a bar from 1 to the gain for each label."""
    counts = [len(rows) for rows in panels.values()]
    least, *_, most = sorted([1, *(gain for rows in panels.values() for gain in rows.values())])
    figure = _figure(9.5, 0.5 + 0.3 * len(counts) + 0.19 * sum(counts))
    grid = figure.subplots(len(counts), sharex=True, squeeze=False, height_ratios=counts)
    for (axes,), (heading, rows) in zip(grid, panels.items()):
        lengths = [gain - 1 for gain in rows.values()]
        axes.barh(range(len(rows)), lengths, 0.7, left=1, color=_COLOURS["rocmfx"])
        for place, gain in enumerate(rows.values()):
            axes.text(max(gain, 1), place, f" {gain:.2f}x", fontsize=8, va="center")
        _lay_out(axes, list(rows), most)
        axes.set_title(heading, loc="left", fontsize=10, fontweight="bold")
        axes.tick_params(labelsize=8.5, left=False)
        axes.spines[["left", "right", "top"]].set_visible(False)
        axes.grid(axis="x", color="#eeeeee")
        axes.set_axisbelow(True)
    axes.set_xlim(left=0.95 * least)
    axes.set_xlabel(f"speed, as a multiple of Inductor's\n{title}", fontsize=9)
    _save(figure, path)


def _figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def _lay_out(axes: Any, labels: Sequence[str], most: float) -> None:
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    if most > _LINEAR_UP_TO:
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color=_COLOURS["inductor"], linewidth=0.5)
    axes.margins(x=0.15)
    axes.set_ylim(len(labels) - 0.4, -0.6)


def _save(figure: Any, path: Path) -> None:
    """An SVG keeps its words as text, and is the same file each time."""
    from matplotlib import rc_context

    undated = {"Date": None, "Creator": None} if path.suffix.lower() == ".svg" else None
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "rocmfx"}):
        figure.savefig(path, metadata=undated)
