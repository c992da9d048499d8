"""Measured choice: which of the legal kernels beats Inductor, and loses to it nowhere."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from rocmfx import _torch
from rocmfx.checks.timing import Timing
from rocmfx.graph.choice import Choice
from rocmfx.graph.sites import Packing, Site
from rocmfx.kernels import by_size
from rocmfx.kernels.base import DynamicSizes, Kernel
from rocmfx.kernels.trained import Trained
from rocmfx.messages import listing
from rocmfx.problems import summary
from rocmfx.selection import buckets
from rocmfx.selection.time_site import BASELINE, DOES_NOT_FIT, NO_MEMORY, Measurer, Trial, Unsampled
from rocmfx.targets import Target

# A candidate has to win by this share of the original's time, however steady the timings are.
_MARGIN = 0.03
# Launches lie up to this much further apart as we time them than they do in a CUDA graph.
_LAUNCH_GAP_US = 1.0
_HOST_NOISE = 0.25
_BUSY_HOST = 2  # times as slow as when it was timed, as a shared host often is
_WORTH_A_WAIT = 0.1  # the gain for which a training step may come to wait for a busy host
_WORTH_A_PACK = 0.1  # the gain for which a weight is held twice, and watched
_NEGLIGIBLE_US = 2.0
_NEAR_THE_BEST = 1.1  # one kernel for all sizes is worth this, as it can share work among layers


@dataclass(frozen=True)
class _Round:
    """Some kernels and the original nodes, timed on one set of inputs."""

    timed: dict[Trial, Timing]
    original: Timing | None
    """Inductor's time for the original nodes. None if they may not be kept, or do not fit."""
    trouble: str = ""
    """Why nothing was timed."""
    failures: Mapping[Kernel, str] = field(default_factory=dict)

    def without(self, failures: Mapping[Kernel, str]) -> "_Round":
        timed = {x: took for x, took in self.timed.items() if x.kernel not in failures}
        lost = {x.kernel.name: failures[x.kernel] for x in self.timed.keys() - timed.keys()}
        trouble = "" if timed else self.trouble or listing(dict(sorted(lost.items())))
        return replace(self, timed=timed, trouble=trouble)


class Contest:
    """Times one site's candidates beside Inductor's code for it, and picks the winner."""

    def __init__(
        self,
        measurer: Measurer,
        site: Site,
        target: Target,
        candidates: Mapping[Kernel, Packing | None],
    ) -> None:
        self.measurer, self.site, self.target = measurer, site, target
        self.candidates = candidates
        self._stand_ins = [x for x in candidates if x.stands_in_for_inductor]

    def run(self) -> Choice | None:
        """The choice for the site. None only if it must have a kernel, and none could be timed."""
        if self.site.is_symbolic and not self.site.match.required:
            choice = self._over_sizes()
        else:
            first = self._round(self.candidates)
            if not first.timed and self.site.match.needs_kernel:
                return None
            choice = self._verdict(first)
        choice = self._unless_a_hard_case_undoes_it(choice)
        return choice if choice.kernel else self._stand_in() or choice

    def _round(self, kernels: Iterable[Kernel]) -> _Round:
        site, target = self.site, self.target
        trials = [
            Trial(kernel, tile)
            for kernel in kernels
            for tile in (
                [()] if site.is_symbolic else kernel.tiles_to_time(site.sized, target, site.device)
            )
        ]
        first = self._round_of(trials)
        best = self._best(first) if first.timed and not site.is_symbolic else None
        if best is None or not isinstance(best.kernel, Trained):
            return first
        tiles = best.kernel.refinements(best.tile, site.sized, target)
        return self._round_of([*trials, *(Trial(best.kernel, tile) for tile in tiles)])

    def _round_of(self, trials: Sequence[Trial], hard_case: str | None = None) -> _Round:
        outcomes = self.measurer.measure(self.site, self.target, trials, hard_case)
        original = None if outcomes.get(BASELINE) is DOES_NOT_FIT else outcomes.get(BASELINE)
        if isinstance(original, str):
            return _Round({}, None, original)
        timed = {x: took for x in trials if isinstance(took := outcomes[x.label], Timing)}
        failures = {x.kernel: str(outcomes[x.label]) for x in trials if x not in timed}
        trouble = "" if timed else listing({x.name: why for x, why in failures.items()})
        return _Round(timed, original, trouble, failures)

    def _best(self, case: _Round) -> Trial:
        # Launch time matters only beyond the original's cost, which the model already pays.
        cost, timed = self.measurer.cost, case.timed
        paid = cost(case.original) if case.original else 0
        ranked = sorted(timed, key=lambda x: (max(cost(timed[x]), paid), timed[x].device))
        best = ranked[0]
        rival = next((x for x in ranked if not self.candidates[x.kernel]), best)
        return best if self._is_worth_a_pack(timed[best], timed[rival], case.original) else rival

    def _is_worth_a_pack(self, packed: Timing, in_place: Timing, original: Timing | None) -> bool:
        """By a large gain over a kernel with none, or a clear one if that cannot be kept."""
        can_do_without = original is None or self._wins(in_place, original)
        is_small = in_place.device - packed.device < _WORTH_A_PACK * in_place.device
        return self._wins(packed, in_place) and not (is_small and can_do_without)

    def _verdict(self, case: _Round) -> Choice:
        """Choose the round's best kernel if it clearly beats the original, and say why."""
        if not case.timed:
            return Choice(self.target, case.trouble)
        best = self._best(case)
        ours, theirs = case.timed[best], case.original
        slowest_first = sorted(case.timed, key=lambda x: -case.timed[x].device)
        times = {x.kernel.name: round(case.timed[x].device, 2) for x in (*slowest_first, best)}
        kept = Choice(
            self.target,
            "asked for",
            kernel=best.kernel,
            tile=best.tile,
            packing=self.candidates[best.kernel],
            times_us=times,
        )
        if theirs is None:
            return kept if self.site.match.required else replace(kept, reason=str(DOES_NOT_FIT))
        times[BASELINE], reason = round(theirs.device, 2), self._comparison(ours, theirs)
        if not self._wins(ours, theirs):
            return Choice(self.target, f"{best.kernel.name} {reason}", times_us=times)
        if self._risks_a_wait(ours, theirs):
            risk = f"but takes {ours.host:.0f} us to launch, so a busy host would undo that gain"
            return Choice(self.target, f"{best.kernel.name} {reason}, {risk}", times_us=times)
        # Undoing it for a quicker launch would leave a later, larger call without the memory.
        may_be_undone = not (self.site.is_symbolic and self._stand_ins)
        launch_us = (ours.host, theirs.host) if may_be_undone else None
        return replace(kept, reason=reason, launch_us=launch_us)

    def _unless_a_hard_case_undoes_it(self, choice: Choice) -> Choice:
        """Time the winner on each of the problem's hard cases, and refuse it if it loses one."""
        kernel = choice.kernel.main if isinstance(choice.kernel, by_size.BySize) else choice.kernel
        if kernel is None or self.site.match.required:
            return choice
        for name in self.site.sized.hard_cases():
            if loss := self._loss(self._round_of([Trial(kernel, choice.tile)], name)):
                return Choice(self.target, f"with {name}, {loss}", times_us=choice.times_us)
        return choice

    def _stand_in(self) -> Choice | None:
        """Choose the change that Inductor would make, if making none could run out of memory."""
        site = self.site
        for kernel in self._stand_ins:
            rounds = []
            for sizes in sorted(buckets.buckets(site), key=lambda x: buckets.extent(site, x)):
                with _torch.assuming(sizes):
                    rounds.append(self._round([kernel]))
            if any(why != NO_MEMORY for each in rounds for why in each.failures.values()):
                continue
            if (loss := self._loss(rounds[-1])) == NO_MEMORY:
                return Choice(self.target, f"{loss}, and it saves memory", kernel)
            if site.is_symbolic and not loss:
                return Choice(self.target, "the sizes vary, and large ones need it", kernel)
        return None

    def _over_sizes(self) -> Choice:
        """Choose a kernel that wins in some bucket of sizes, and neither loses nor fails in any."""
        rounds: list[tuple[buckets.Sizes, _Round]] = []
        for sizes in buckets.buckets(self.site):
            with _torch.assuming(sizes):
                case = self._round(self._worth_timing())
            if not (sizes and isinstance(case.trouble, Unsampled)):
                rounds.append((sizes, case))
            if not sizes and self._loss(case):
                return self._verdict(case)
        # Nobody knows where, between two buckets, a kernel starts to go wrong.
        failures = {
            kernel: f"the sizes vary, and at {self._shapes(sizes)} {why}"
            for sizes, case in rounds
            for kernel, why in case.failures.items()
        }
        rounds = [(sizes, case.without(failures)) for sizes, case in rounds]
        won = [(sizes, x) for sizes, case in rounds if (x := self._verdict(case)).kernel]
        if not won:
            return self._verdict(rounds[0][1])
        where, choice = won[0]
        kernel = choice.kernel
        assert kernel is not None
        if where:
            choice = replace(choice, reason=f"{choice.reason} at {self._shapes(where)}")
        is_near = all(self._is_near_the_best(kernel, case) for _, case in rounds)
        adapts = kernel.dynamic_sizes(self.site.problem) is not DynamicSizes.KEEPS_FIRST_TILE
        if len(rounds) == 1 and adapts:
            return choice
        if not (is_near and adapts) and (split := self._by_size(rounds, choice)):
            return split
        for sizes, _ in rounds:
            with _torch.assuming(sizes):
                if loss := self._loss(self._round([kernel])):
                    reason = f"the sizes vary, and at {self._shapes(sizes)} {loss}"
                    return Choice(self.target, f"{reason}: compile with dynamic=False")
        return choice

    def _worth_timing(self) -> list[Kernel]:
        """The kernels worth timing at the sizes now assumed."""
        problem, target = self.site.sized, self.target
        legal = [x for x in self.candidates if not x.refusal(problem, target)] or [*self.candidates]
        likely = [x for x in legal if not x.why_not_timed(problem, target)]
        flexible = [x for x in legal if x.dynamic_sizes(problem) is DynamicSizes.LARGE_GO_TO_VENDOR]
        return likely or flexible or legal[:1]

    def _is_near_the_best(self, kernel: Kernel, case: _Round) -> bool:
        ours, cost = case.timed.get(Trial(kernel, ())), self.measurer.cost
        return bool(ours and cost(ours) <= _NEAR_THE_BEST * cost(case.timed[self._best(case)]))

    def _by_size(self, rounds: list[tuple[buckets.Sizes, _Round]], choice: Choice) -> Choice | None:
        """Give each bucket its own best kernel, if they can share one op and none loses."""
        site = self.site
        if site.trains or site.match.channels_last or not by_size.can_take(site.problem):
            return None
        if site.updated or any(self._loss(case) for _, case in rounds):
            return None
        bests = {buckets.extent(site, sizes): self._best(case).kernel for sizes, case in rounds}
        if any(self.candidates[kernel] for kernel in bests.values()):
            return None
        extents = sorted(bests)
        table = by_size.Table(
            kernels=tuple(bests[extent] for extent in extents),
            bounds=tuple(math.isqrt(a * b) for a, b in itertools.pairwise(extents)),
            spares=self._spares([case for _, case in rounds]),
            varying=buckets.varying(site),
        )
        names = ", then ".join(name for name, _ in itertools.groupby(x.name for x in table.kernels))
        kernel = by_size.BySize(table, main=bests[buckets.extent(site, {})])
        return replace(choice, kernel=kernel, reason=f"{choice.reason}; by size, {names}")

    def _spares(self, cases: Sequence[_Round]) -> tuple[Kernel, ...]:
        """The kernels for shapes that a bucket's own refuses. They have no pack, and no fault."""
        passed = {trial.kernel for case in cases for trial in case.timed}
        return tuple(
            kernel
            for kernel, packing in self.candidates.items()
            if not packing and not any(kernel in case.failures for case in cases)
            if kernel in passed or not kernel.why_unverified(self.site.sized, self.target)
        )

    def _shapes(self, sizes: buckets.Sizes) -> str:
        with _torch.assuming(sizes):
            return summary(self.site.sized)

    def _loss(self, case: _Round) -> str | None:
        """How the best kernel is clearly worse than the original; None if it is not."""
        if not case.timed or case.original is None:
            return case.trouble
        best, cost = self._best(case), self.measurer.cost
        ours, theirs = case.timed[best], case.original
        noise = max(_noise(ours, theirs), _NEGLIGIBLE_US)
        if cost(ours) > ours.device:
            noise = max(noise, _HOST_NOISE * cost(theirs))
        if cost(ours) - cost(theirs) <= noise:
            return None
        return f"{best.kernel.name} {self._comparison(ours, theirs)}"

    def _wins(self, ours: Timing, theirs: Timing) -> bool:
        in_time = self.measurer.cost(ours) <= self.measurer.cost(theirs)
        return in_time and theirs.device - ours.device > _noise(ours, theirs)

    def _risks_a_wait(self, ours: Timing, theirs: Timing) -> bool:
        """Whether a small gain rests on a quick host, in a graph that is never timed whole."""
        if not self.site.trains or self.measurer.under_graphs:
            return False
        would_wait = ours.host > max(theirs.host, theirs.device / _BUSY_HOST)
        return would_wait and theirs.device - ours.device < _WORTH_A_WAIT * theirs.device

    def _comparison(self, ours: Timing, theirs: Timing) -> str:
        if ours.device < theirs.device and self.measurer.cost(ours) > self.measurer.cost(theirs):
            return (
                f"takes {ours.host:.0f} us to launch, against {self.measurer.cost(theirs):.0f} us "
                'in all for Inductor: mode="reduce-overhead" removes that cost'
            )
        is_close = ours.device < theirs.device and not self._wins(ours, theirs)
        verdict = ", which is within the noise" if is_close else ""
        return f"measured {ours.device:.1f} us, against Inductor's {theirs.device:.1f} us{verdict}"


def _noise(ours: Timing, theirs: Timing) -> float:
    # On a shared GPU a few stalled samples can make the spread exceed the time itself.
    spread = min(ours.spread + theirs.spread, theirs.device / 2)
    return max(_MARGIN * theirs.device, _LAUNCH_GAP_US, spread)
