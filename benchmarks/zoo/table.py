"""The surveys as the Markdown of docs/models.md."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from benchmarks.zoo.models import CONVOLUTIONAL, DECODE, FORWARD, TRAIN, ZOO
from benchmarks.zoo.survey import Survey

Results = Mapping[str, Mapping[str, Survey]]
"""By model, then by phase."""

TARGET = 0.95
"""For each transformer's forward and decoding phase."""
_COLUMNS = {FORWARD: "Forward", DECODE: "Decoding", TRAIN: "Training"}
_LEAST_LISTED = 0.01
_MOST_NAMED = 4


def lines(results: Results) -> Iterator[str]:
    yield f"| Family | Model | {' | '.join(_COLUMNS.values())} |\n|---|---|--:|--:|--:|"
    for family, models in ZOO.items():
        for name in (x for x in models if x in results):
            found = results[name]
            cells = (_percent(found[x].share) if x in found else "" for x in _COLUMNS)
            yield f"| {family} | {name} | {' | '.join(cells)} |"
    yield f"\n{_verdict(results)}"
    yield "\n| Phase | Left to Inductor | Models | Share of each one's work |\n|---|---|--:|---|"
    for phase in _COLUMNS:
        yield from _left(results, phase)


def _verdict(results: Results) -> str:
    transformers = [name for name in results if name not in ZOO[CONVOLUTIONAL]]
    short = [
        name
        for name in transformers
        if any(x.share < TARGET for phase, x in results[name].items() if phase != TRAIN)
    ]
    met = f"{len(transformers) - len(short)} of {len(transformers)} transformers"
    text = f"{met} reach {TARGET:.0%} in the forward call and in decoding."
    return text + (f" Those that do not: {', '.join(short)}." if short else "")


def _left(results: Results, phase: str) -> Iterator[str]:
    """A row for each reason, in the order of the largest share that it leaves in any model."""
    by_reason: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for name, found in results.items():
        for reason, share in found[phase].left.items() if phase in found else ():
            by_reason[_kind_of(reason)][name] += share
    for reason, shares in sorted(by_reason.items(), key=lambda x: -max(x[1].values())):
        listed = [x for x in sorted(shares.items(), key=lambda x: -x[1]) if x[1] >= _LEAST_LISTED]
        if listed:
            named = [f"{name} {_percent(share)}" for name, share in listed[:_MOST_NAMED]]
            more = ["..."] * (len(listed) > _MOST_NAMED)
            yield f"| {_COLUMNS[phase]} | {reason} | {len(listed)} | {', '.join(named + more)} |"


def _kind_of(reason: str) -> str:
    """Without its kernels, sizes and advice, which differ from model to model."""
    first = re.split("; |: ", re.sub(r"^(\w+\.\w+[,:] )+", "", reason))[0]
    return re.sub(r"=[\d.]+| \(.*?\)", "", first)


def _percent(share: float) -> str:
    """Rounded down, so that only the whole, give or take a code book, is 100.0%."""
    return f"{int(share * 1000 + 0.01) / 1000:.1%}"
