"""Running the passes over a captured graph: recognise, choose, rewrite."""

import difflib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from torch.fx import Node

from rocmfx import _torch, messages
from rocmfx._torch.inductor import with_rocm_layouts
from rocmfx.graph.capture import Captured, source_line
from rocmfx.graph.choice import Choice
from rocmfx.graph.ledger import Ledger
from rocmfx.graph.rewrite import INSERTED, Rewriter
from rocmfx.graph.sites import Site
from rocmfx.kernels.trained import backward_name
from rocmfx.messages import listing
from rocmfx.options import Options, covers
from rocmfx.passes import nodes
from rocmfx.passes.base import Match, NearMiss, Pass
from rocmfx.passes.registry import PASSES
from rocmfx.problems import summary
from rocmfx.reporting.decisions import Decision, Report
from rocmfx.reporting.dumps import Dump
from rocmfx.selection import budget, joining
from rocmfx.selection.chooser import Chooser
from rocmfx.selection.room import Room

_FUSIONS = "fusions"


@dataclass
class _Finding:
    """What a pass found at one anchor: a choice, or the reason why it never came to one."""

    anchor: Node
    outcome: Choice | str
    site: Site | None = None
    left: dict[Node, str] = field(default_factory=dict)
    """Why each part next to the site did not join it."""

    @property
    def choice(self) -> Choice | None:
        """The outcome if it names a kernel, else None."""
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
        self.room = Room(options.max_packed_bytes, is_dry_run=chooser.dry_run is not None)
        if _is_for_absent_amd(captured, options, chooser):  # the passes then see ROCm's defaults
            self.options = replace(options, inductor=with_rocm_layouts(options.inductor or {}))
        self.applied: list[Choice] = []
        self.has_failed = False
        """Whether a site was left because of a failure inside rocmfx."""

    def run(self) -> Report:
        report, ledger = Report(), Ledger(self.captured, self.options)
        self._check_exclude(report)
        parts: dict[Node, Decision] = {}
        for each in PASSES:
            if not getattr(self.options, each.name, True):
                report.note(f"the {each.name} pass is turned off.")
                continue
            with self.dump.around(each.name, self.captured.module):
                findings = [*self._findings(each), *self._kept_whole(each)]
                self._keep_to_budget(findings)
                entries: list[tuple[Decision, list[Node]]] = []
                for finding in findings:
                    decisions = _decisions(each.name, finding)
                    self.dump.mark(decisions[0], finding.covered)
                    entries += zip(decisions, _worked_on(each, finding))
                    for node, decision in _parts(finding, decisions[0]).items():
                        if decision.applied or node not in parts:  # two sites may border on it
                            parts[node] = decision
                self._rewrite(findings)
            for decision, worked_on in entries:
                ledger.enter(decision, worked_on)
        for decision in parts.values():
            ledger.enter(decision, ())
        ledger.close(report)
        if self.chooser.unusable:
            report.note(f"not using {listing(self.chooser.unusable, named=True)}.")
        return report

    def _check_exclude(self, report: Report) -> None:
        globs, names = self.options.exclude, self.captured.names
        for glob in globs:
            if any(names) and not any(covers(glob, name) for name in names):
                nearest = difflib.get_close_matches(glob, list(names), n=1, cutoff=0)[0]
                report.note(f"{glob!r} in exclude matches no module. The nearest is {nearest!r}.")

    def _findings(self, each: Pass) -> Iterator[_Finding]:
        graph, settled = self.captured.module.graph, set[Node]()
        found = (graph.find_nodes(op="call_function", target=x, sort=False) for x in each.anchors)
        for anchor in sorted(node for group in found for node in group):
            is_our_glue = anchor.meta.get(INSERTED) and _torch.is_aten(anchor)
            if not (anchor in settled or is_our_glue) and (finding := self._look_at(anchor, each)):
                finding = self._with_parts(finding, settled)
                settled.update(finding.covered)
                yield finding

    def _with_parts(self, finding: _Finding, taken: set[Node]) -> _Finding:
        """The finding, grown by whichever of its neighbours should join its kernel."""
        anchor, site, choice = finding.anchor, finding.site, finding.outcome
        if not (self.options.fusions and site and isinstance(choice, Choice)) or site.trains:
            return finding

        def decide(match: Match) -> tuple[Site, Choice]:
            if (larger := self._site(anchor, match)).trains:
                raise NearMiss("it needs gradients, and parts join a kernel only where none flow")
            return larger, self.chooser.choose(larger)

        try:
            site, choice, left = joining.join(site, choice, taken, decide)
        except Exception as error:
            self.has_failed = True
            return replace(finding, left={anchor: messages.failed(error, self.options.strict)})
        return _Finding(anchor, choice, site, left)

    def _kept_whole(self, each: Pass) -> Iterator[_Finding]:
        """The products of this pass's kind that the retrace could not see into."""
        names = {op.__name__ for op in each.multiplications}
        for node in self.captured.module.graph.nodes:
            kind = node.meta.get(_torch.KEPT_WHOLE)
            if kind and getattr(node.target, "__name__", node.target) in names:
                yield _Finding(node, f"an operand is a {kind}, not a plain dense tensor")

    def _look_at(self, anchor: Node, each: Pass) -> _Finding | None:
        """The largest match that a kernel takes, else the refusal of the smallest."""
        finding = None
        try:
            for match in each.recognise(anchor, self.options):
                try:
                    site = self._site(anchor, match)
                    finding = _Finding(anchor, self.chooser.choose(site), site)
                except NearMiss as miss:
                    finding = _Finding(anchor, str(miss))
                if finding.choice:
                    break
        except NearMiss as miss:
            return _Finding(anchor, str(miss))
        except _torch.DataDependent:
            return _Finding(anchor, "a size depends on a tensor's values")
        except Exception as error:
            self.has_failed = True
            return _Finding(anchor, messages.failed(error, self.options.strict))
        return finding

    def _site(self, anchor: Node, match: Match) -> Site:
        self._check_not_excluded(anchor)
        site = Site(match, self.captured)
        for node in site.region.nodes:
            self._check_not_excluded(node)
        if reason := site.why_unrunnable(self.chooser.target_of(site)):
            site.match = replace(match, required=True, note=reason)
        return site

    def _check_not_excluded(self, node: Node) -> None:
        if self.options.exclude and (glob := nodes.excluding(node, self.options)) is not None:
            raise NearMiss(f"excluded by {glob!r} in the exclude option")

    def _keep_to_budget(self, findings: list[_Finding]) -> None:
        """Choose again, without packs, wherever the budget has no room for them."""
        chosen = {x.site: x.choice for x in findings if x.site and x.choice}
        refusals = budget.share_out(self.room, chosen)
        for finding in findings:
            if finding.site and (reason := refusals.get(finding.site)):
                finding.outcome = self.chooser.choose(finding.site, no_packs=reason)

    def _rewrite(self, findings: list[_Finding]) -> None:
        chosen = [
            (finding.site, finding.choice)
            for finding in findings
            if finding.site and finding.choice
        ]
        if chosen:
            rewriter = Rewriter(self.captured, chosen)
            for site, choice in chosen:
                rewriter.apply(site, choice)
                self.applied.append(choice)
            rewriter.finish()


def _is_for_absent_amd(captured: Captured, options: Options, chooser: Chooser) -> bool:
    """Whether decisions are made for an AMD target by `explain` or `emulate`."""
    is_on_gpu = any(getattr(x, "is_cuda", False) for x in captured.inputs.values())
    target = chooser.dry_run or (None if is_on_gpu else options.emulate)
    return target is not None and target.vendor == "amd"


def _worked_on(each: Pass, finding: _Finding) -> list[list[Node]]:
    """For each of the finding's anchors, the nodes whose work it stands for."""
    if finding.site is None:
        try:
            return [list(each.products(finding.anchor))]
        except _torch.DataDependent:
            return [[finding.anchor]]
    first, *others = finding.anchors
    region = [node for node in finding.site.region.nodes if node not in others]
    return [[first, *region], *([anchor] for anchor in others)]


def _parts(finding: _Finding, host: Decision) -> dict[Node, Decision]:
    """A decision for each part next to the finding's site, whose own decision is `host`."""
    joined = finding.site.match.joined if finding.site else ()
    reason = f"it joins the {host.pass_name} kernel" if host.applied else host.reason
    return {
        node: Decision(
            _FUSIONS,
            node.meta.get("module", ""),
            applied=host.applied and node in joined,
            kernel=host.kernel if node in joined else None,
            reason=why,
            source=source_line(node),
            node=node.name,
            target=host.target,
        )
        for node, why in (finding.left | dict.fromkeys(joined, reason)).items()
    }


def _decisions(pass_name: str, finding: _Finding) -> list[Decision]:
    """A decision for each of the finding's anchors. A pack that they share counts at the first."""
    choice, site, decisions = finding.outcome, finding.site, list[Decision]()
    for anchor in finding.anchors:
        decision = Decision(
            pass_name,
            anchor.meta.get("module", ""),
            applied=False,
            kernel=None,
            reason=choice if isinstance(choice, str) else choice.reason,
            source=source_line(anchor),
            node=anchor.name,
        )
        if site and isinstance(choice, Choice):
            kernel = choice.kernel
            note = site.match.note if kernel else ""
            decision = replace(
                decision,
                applied=kernel is not None,
                reason=f"{choice.reason}; {note}" if note else choice.reason,
                kernel=kernel.name if kernel else None,
                problem=summary(site.problem),
                target=choice.target.name,
                tile=repr(choice.tile) if choice.tile else "",
                packed_bytes=choice.packing.nbytes if choice.packing and not decisions else 0,
                times_us=dict(choice.times_us),
                backward_kernel=backward_name(kernel) if kernel and site.trains else None,
            )
        decisions.append(decision)
    return decisions
