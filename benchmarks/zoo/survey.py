"""One model in one phase: rocmfx's report, set against the independent count."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from benchmarks.zoo import counting, quantising
from benchmarks.zoo.depth import Repeats
from benchmarks.zoo.models import DECODE, FORWARD, MODELS, TRAIN, Built
from rocmfx import Decision, Report, targets
from rocmfx.backend import collecting_seldom
from rocmfx.cli import decoding
from rocmfx.cli.loading import Loaded
from rocmfx.dry_run import dry_run

TOLERANCE = 0.02
"""Between a report's totals and the count's."""


@dataclass(frozen=True)
class Survey:
    """The report and the count are of the cut model. Work and shares are of the whole one."""

    phase: str
    report: Report
    count: counting.Count
    repeats: Repeats

    @property
    def total(self) -> int:
        """Weight bytes in decoding, and otherwise arithmetic, the backward's included."""
        count = self.count
        parts = count.weight_bytes if self.phase == DECODE else count.forward + count.backward
        return sum(work * self.repeats.of(module) for module, work in parts.items())

    def work(self, decision: Decision) -> float:
        """Its part of `total`. A backward costs what it did in the count, for this module."""
        work: float = decision.weight_bytes if self.phase == DECODE else decision.flops
        module = decision.module
        while module and not self.count.forward[module]:  # such as an attention's `nn.Softmax`
            module = module.rpartition(".")[0]
        if forward := self.count.forward[module]:
            work *= 1 + self.count.backward[module] / forward
        return work * self.repeats.of(decision.module)

    @property
    def share(self) -> float:
        return sum(self.work(x) for x in self.report.decisions if x.applied) / self.total

    @property
    def left(self) -> dict[str, float]:
        """The share that each reason leaves to Inductor."""
        shares = Counter[str]()
        for decision in self.report.decisions:
            if not decision.applied and (work := self.work(decision)):
                shares[decision.reason] += work / self.total  # type: ignore[assignment]
        return dict(shares.most_common())

    def discrepancies(self) -> Iterator[str]:
        """Each way in which the report fails to account for the model's work."""
        report, count = self.report, self.count
        for name, counted in (("flops", count.forward), ("weight_bytes", count.weight_bytes)):
            total = getattr(report, name)
            if (rows := sum(getattr(x, name) for x in report.decisions)) != total:
                yield f"the rows' {name} add up to {rows}, and not to {total}"
            if abs(total - counted.total()) > TOLERANCE * counted.total():
                yield f"the report's {name} are {total}, and the count's {counted.total()}"
        if abs((whole := self.share + sum(self.left.values())) - 1) > TOLERANCE:
            yield f"what is taken and what is left come to {whole:.1%} of the whole model"
        yield from (f"not counted: {x.reason}" for x in report.decisions if not x.is_counted)
        yield from (f"graph break at {text}" for text in report.graph_breaks)


def explained(loaded: Loaded, trains: bool = False) -> Report:
    options: dict[str, Any] = {"select": "force", "strict": True}
    target = targets.named("gfx942")
    return dry_run(loaded.model, loaded.args, loaded.kwargs, target, options, trains)


def _set_mode(model: nn.Module, trains: bool) -> None:
    """A module that holds a stack stays in eval mode, so that it skips no block at random."""
    for module in model.train(trains).modules():
        if any(isinstance(x, nn.ModuleList) for x in module.modules()):
            module.training = False


def survey(built: Built, phase: str = FORWARD) -> Survey:
    """Training changes the model, so it comes last."""
    loaded, trains = built.loaded, phase == TRAIN
    with collecting_seldom():
        _set_mode(loaded.model, trains)
        # A step fills its cache, so the count has its own.
        first, second = (decoding.one_step(loaded) if phase == DECODE else loaded for _ in range(2))
        return Survey(
            phase, explained(first, trains), counting.count(second, trains), built.repeats
        )


def surveys(name: str) -> dict[str, Survey]:
    model = MODELS[name]
    built = model.build()
    found = {phase: survey(built, phase) for phase in model.phases if phase != TRAIN}
    if TRAIN in model.phases:
        if model.format:
            quantising.add_adapters(built.loaded.model)
        found[TRAIN] = survey(built, TRAIN)
    return found
