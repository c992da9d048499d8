"""Running the passes over a captured graph: recognise, choose, rewrite."""

import difflib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from rocmfx import _torch, messages
from rocmfx.graph import arithmetic
from rocmfx.graph.capture import Captured, source_line
from rocmfx.graph.choice import Choice
from rocmfx.graph.rewrite import INSERTED, Rewriter
from rocmfx.graph.sites import Site
from rocmfx.messages import listing
from rocmfx.options import Options, covers
from rocmfx.passes import nodes
from rocmfx.passes.base import Match, NearMiss, Pass
from rocmfx.passes.registry import PASSES
from rocmfx.problems import summary
from rocmfx.reporting.decisions import Decision, Report
from rocmfx.reporting.dumps import Dump
from rocmfx.runtime import packs
from rocmfx.selection.chooser import Chooser
from rocmfx.selection.time_site import BASELINE

# By default, packs may take this share of the GPU memory that is free when a graph is compiled.
_SHARE_OF_FREE_MEMORY = 0.25


@dataclass
class _Place:
    """One place that a pass looked at: a choice, or the reason why it never came to one."""

    anchor: Node
    outcome: Choice | str
    site: Site | None = None

    @property
    def choice(self) -> Choice | None:
        """If a kernel was chosen."""
        return self.outcome if isinstance(self.outcome, Choice) and self.outcome.kernel else None

    @property
    def anchors(self) -> tuple[Node, ...]:
        return (self.site and self.site.match.anchors) or (self.anchor,)

    @property
    def covered(self) -> list[Node]:
        return [*self.anchors, *(self.site.region.nodes if self.site and self.choice else ())]


class Pipeline:
    def __init__(self, captured: Captured, options: Options, chooser: Chooser, dump: Dump) -> None:
        self.captured, self.options, self.chooser, self.dump = captured, options, chooser, dump
        self.pack_limit = math.inf
        """The bytes that all this process's packs may take."""
        self.applied: list[Choice] = []
        self._budget: float | None = None

    def run(self) -> Report:
        report = Report(flops=sum(map(arithmetic.flops, self.captured.module.graph.nodes)))
        self._check_exclude(report)
        for each in PASSES:
            if not getattr(self.options, each.name, True):
                report.note(f"the {each.name} pass is turned off.")
                continue
            with self.dump.around(each.name, self.captured.module):
                places = [*self._places(each), *self._kept_whole(each)]
                self._keep_to_budget(places)
                for place in places:
                    report.decisions += (decisions := _decisions(each.name, place))
                    self.dump.mark(decisions[0], place.covered)
                self._rewrite(places)
        if self.chooser.unusable:
            report.note(f"not using {listing(self.chooser.unusable, named=True)}.")
        return report

    def _check_exclude(self, report: Report) -> None:
        globs, names = self.options.exclude, self.captured.names
        if globs:
            names.keep_apart(lambda name: any(covers(glob, name) for glob in globs))
        for glob in globs:
            if any(names) and not any(covers(glob, name) for name in names):
                nearest = difflib.get_close_matches(glob, list(names), n=1, cutoff=0)[0]
                report.note(f"{glob!r} in exclude matches no module. The nearest is {nearest!r}.")

    def _places(self, each: Pass) -> Iterator[_Place]:
        graph, settled = self.captured.module.graph, set[Node]()
        found = (graph.find_nodes(op="call_function", target=x, sort=False) for x in each.anchors)
        for anchor in sorted(node for group in found for node in group):
            is_our_glue = anchor.meta.get(INSERTED) and _torch.is_aten(anchor)
            if not (anchor in settled or is_our_glue) and (place := self._look_at(anchor, each)):
                settled.update(place.covered)
                yield place

    def _kept_whole(self, each: Pass) -> Iterator[_Place]:
        """The products of this pass's kind that the retrace could not see into."""
        names = {op.__name__ for op in each.multiplications}
        for node in self.captured.module.graph.nodes:
            kind = node.meta.get(_torch.KEPT_WHOLE)
            if kind and getattr(node.target, "__name__", node.target) in names:
                yield _Place(node, f"an operand is a {kind}, not a plain dense tensor")

    def _look_at(self, anchor: Node, each: Pass) -> _Place | None:
        """The largest match that a kernel takes, else the refusal of the smallest."""
        place = None
        try:
            for match in each.recognise(anchor, self.options):
                try:
                    site = self._site(anchor, match)
                    place = _Place(anchor, self.chooser.choose(site), site)
                except NearMiss as miss:
                    place = _Place(anchor, str(miss))
                if place.choice:
                    break
        except NearMiss as miss:
            return _Place(anchor, str(miss))
        except _torch.DataDependent:
            return _Place(anchor, "a size depends on a tensor's values")
        except Exception as error:
            return _Place(anchor, messages.failed(error, self.options.strict))
        return place

    def _site(self, anchor: Node, match: Match) -> Site:
        self._check_not_excluded(anchor)
        site = Site(match, self.captured)
        for node in site.region.nodes:
            self._check_not_excluded(node)
        return site

    def _check_not_excluded(self, node: Node) -> None:
        if self.options.exclude and (glob := nodes.excluding(node, self.options)) is not None:
            raise NearMiss(f"excluded by {glob!r} in the exclude option")

    def _keep_to_budget(self, places: list[_Place]) -> None:
        """Give the memory for packs to the places that gain most from each byte."""
        wanting = [
            (place, place.site, place.choice, place.choice.packing)
            for place in places
            if place.site and place.choice and place.choice.packing
        ]
        wanting.sort(key=lambda x: -_gain(x[1], x[2]) / max(x[3].nbytes, 1))
        for place, site, _, packing in wanting:
            if self._budget is None:
                self.pack_limit = self._pack_limit(site.device)
                spent = 0 if self.chooser.dry_run else packs.total_bytes()
                self._budget = self.pack_limit - spent
            weights = [self.captured.inputs[source] for source in packing.sources]
            if site.match.required or (
                not self.chooser.dry_run and packs.exists(packing.recipe, weights)
            ):
                continue
            if packing.nbytes <= self._budget:
                self._budget -= packing.nbytes
                continue
            reason = (
                f"its packed copy ({messages.size(packing.nbytes)}) does not fit "
                "the memory left for packs: raise max_packed_bytes"
            )
            place.outcome = self.chooser.choose(site, no_packs=reason)

    def _pack_limit(self, device: torch.device) -> float:
        if self.options.max_packed_bytes is not None:
            return self.options.max_packed_bytes
        if device.type != "cuda" or self.chooser.dry_run:
            return math.inf
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free, _ = torch.cuda.mem_get_info(device)
        return _SHARE_OF_FREE_MEMORY * (free + cached + packs.total_bytes())

    def _rewrite(self, places: list[_Place]) -> None:
        chosen = [(place.site, place.choice) for place in places if place.site and place.choice]
        if chosen:
            rewriter = Rewriter(self.captured)
            for site, choice in chosen:
                rewriter.apply(site, choice)
                self.applied.append(choice)
            rewriter.finish()


def _gain(site: Site, choice: Choice) -> float:
    """The time saved where it was measured, else the work done, which it should follow."""
    if choice.kernel and BASELINE in choice.times_us:
        return choice.times_us[BASELINE] - choice.times_us[choice.kernel.name]
    return sum(map(arithmetic.flops, site.region.nodes))


def _decisions(pass_name: str, place: _Place) -> list[Decision]:
    """One for each anchor. A pack that they share is counted at the first."""
    choice, site, decisions = place.outcome, place.site, list[Decision]()
    for anchor in place.anchors:
        worked = site.region.nodes if site and len(place.anchors) == 1 else [anchor]
        decision = Decision(
            pass_name,
            anchor.meta.get("module", ""),
            applied=False,
            kernel=None,
            reason=choice if isinstance(choice, str) else choice.reason,
            source=source_line(anchor),
            node=anchor.name,
            flops=sum(map(arithmetic.flops, worked)),
        )
        if site and isinstance(choice, Choice):
            decision = replace(
                decision,
                applied=choice.kernel is not None,
                kernel=choice.kernel.name if choice.kernel else None,
                problem=summary(site.problem),
                target=choice.target.name,
                tile=repr(choice.tile) if choice.tile else "",
                packed_bytes=choice.packing.nbytes if choice.packing and not decisions else 0,
                times_us=dict(choice.times_us),
            )
        decisions.append(decision)
    return decisions
