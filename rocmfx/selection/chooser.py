"""The chooser: which kernel, if any, takes a site. Legal comes before profitable."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace

import torch

from rocmfx import _torch, targets
from rocmfx._torch.symbols import Symbols
from rocmfx.graph.capture import Captured
from rocmfx.graph.choice import Choice
from rocmfx.graph.sites import Packing, Site
from rocmfx.kernels import aiter_library
from rocmfx.kernels.aiter_base import AiterKernel
from rocmfx.kernels.base import DynamicSizes, Kernel, why_not_half
from rocmfx.kernels.registry import operation_of
from rocmfx.kernels.trained import Trained, gradients_of
from rocmfx.messages import listing
from rocmfx.options import Options
from rocmfx.passes.base import NearMiss
from rocmfx.problems import HALVES, Problem
from rocmfx.runtime import packs
from rocmfx.selection import aiter_probe, memory
from rocmfx.selection.by_timing import Contest
from rocmfx.selection.readings import AiterVerdict, Reading, Watchability
from rocmfx.selection.time_site import Measurer
from rocmfx.targets import Target

_LARGE_BYTES = 2**28
_SMALL = 4  # a batch or a length at which tokens are generated
_STREAMS = "the graph switches between streams: switch outside the compiled function"


class Chooser:
    def __init__(self, options: Options, measurer: Measurer, dry_run: Target | None) -> None:
        self.options, self.measurer, self.dry_run = options, measurer, dry_run
        self.unusable: dict[str, str] = {}
        """Why each aiter kernel that was wanted cannot be used at all. It is said once."""
        self.needs_inductors_own = False
        """Whether a site was left for which Inductor has a change that we cannot stand in for."""
        self._read: set[Reading] = set()
        self._has_streams = functools.cache(_has_streams)

    def target_of(self, site: Site) -> Target:
        emulated = self.options.emulate if site.device.type == "cpu" else None
        return self.dry_run or emulated or targets.of_device(site.device)

    def choose(self, site: Site, no_packs: str | None = None) -> Choice:
        """Decide for one site. `no_packs` is a reason to pass over kernels that need a pack."""
        target = self.target_of(site)
        if self._has_streams(site.captured):
            return Choice(target, _STREAMS)
        kernels = self._kernels(site, target)
        choice = self._choose(site, target, kernels, no_packs)
        flexible = [x for x in kernels if _copes(x, site) is DynamicSizes.LARGE_GO_TO_VENDOR]
        if choice.kernel is None and flexible and self._select(site) == "heuristic":
            values = Symbols(site.problem.tensors()).values
            with _torch.assuming({symbol: min(n, _SMALL) for symbol, n in values.items()}):
                small = self._choose(site, target, flexible, no_packs)
            if small.kernel:
                return replace(small, reason=f"{small.reason} when the sizes are small")
        with contextlib.suppress(_torch.DataDependent):
            return choice if choice.kernel else self._stand_in(site, target) or choice
        return choice

    def _stand_in(self, site: Site, target: Target) -> Choice | None:
        """Choose the change that Inductor would make, if making none could run out of memory."""
        for kernel in operation_of(site.problem).kernels:
            if not kernel.stands_in_for_inductor or kernel.why_illegal(site.problem, target):
                continue
            if site.trains and kernel.why_not_trained(site.problem, target):
                self.needs_inductors_own = True
                continue
            is_allowed = kernel.provider in self.options.providers
            if is_allowed and self._select(site) == "measure":  # then measuring has considered it
                continue
            is_large = max(memory.sizes_of(site.region.nodes)) >= _LARGE_BYTES
            if is_large or (is_allowed and site.is_symbolic):
                return Choice(target, "it saves memory where the sizes are large", kernel)
        return None

    def _choose(
        self, site: Site, target: Target, kernels: list[Kernel], no_packs: str | None
    ) -> Choice:
        select = self._select(site)
        passed_over: dict[str, str] = {}
        candidates: dict[Kernel, Packing | None] = {}
        for kernel in kernels:
            try:
                self._check(kernel, site, target, select)
                candidates[kernel] = self._packing(kernel, site, target, no_packs)
            except NearMiss as refusal:
                passed_over[kernel.name] = str(refusal)
            except _torch.DataDependent:
                passed_over[kernel.name] = "a size depends on a tensor's values"
            if candidates and select != "measure":
                break
        if not candidates:
            return Choice(target, listing(passed_over) or self._nobody("kernel"))
        if select == "measure":
            contest = Contest(self.measurer, site, target, candidates)
            if choice := contest.run():
                return choice
        kernel, packing = next(iter(candidates.items()))
        if site.match.required:
            reason = "asked for"
        else:
            reason = "forced" if select == "force" else kernel.why_by_default(site.sized, target)
        others = {
            name: why for name, why in passed_over.items() if why not in self.unusable.values()
        }
        others.pop(kernel.name, None)  # it was passed over with another backward
        if others:
            reason += f"; not {listing(others, named=True)}"
        tile = () if site.is_symbolic else kernel.tiles(site.sized, target)[0]
        return Choice(target, reason, kernel, tile, packing)

    def _nobody(self, kind: str) -> str:
        return f"none of providers={list(self.options.providers)} has a {kind} for this"

    def _select(self, site: Site) -> str:
        can_measure = self.dry_run is None and self.measurer.can_measure(site.device)
        select = self.options.select or "measure"
        return "heuristic" if select == "measure" and not can_measure else select

    def _kernels(self, site: Site, target: Target) -> list[Kernel]:
        """The kernels to consider, best first. In training, each with each backward kernel."""
        kernels = self._allowed(site.problem, target)
        if not site.trains:
            return kernels
        return [each for kernel in kernels for each in self._with_backward(kernel, site, target)]

    def _allowed(self, problem: Problem, target: Target) -> list[Kernel]:
        """Best first. Irrelevant ones only if there are no others."""
        kernels = operation_of(problem).kernels
        allowed = [
            x for provider in self.options.providers for x in kernels if x.provider == provider
        ]
        likely = [x for x in allowed if x.provider != "aiter" or target.vendor == "amd"]
        likely = [x for x in likely if problem.parts() <= x.parts]
        return [x for x in likely if x.is_relevant(problem, target)] or allowed

    def _with_backward(self, kernel: Kernel, site: Site, target: Target) -> Sequence[Kernel]:
        """The kernel by itself if it needs no backward or can have none, as `_check` will say."""
        problem = site.problem
        with _torch.faking(site.captured.fake_mode), contextlib.suppress(_torch.DataDependent):
            is_out = kernel.refusal(problem, target) or kernel.why_not_trained(problem, target)
            if not (is_out or kernel.is_differentiable):
                gradients = gradients_of(kernel, problem, site.wanted, target)
                backwards = self._allowed(gradients, target)
                if kernel.provider == "aiter" and gradients.kept:  # only their probes cover that
                    backwards = [x for x in backwards if x.provider == "aiter"]
                return [Trained(kernel, x, site.wanted) for x in backwards] or [kernel]
        return [kernel]

    def _check(self, kernel: Kernel, site: Site, target: Target, select: str) -> None:
        with _torch.faking(site.captured.fake_mode):
            reason = kernel.why_illegal(site.problem, target)
            if site.trains and not (reason or isinstance(kernel, Trained)):
                reason = kernel.why_not_trained(site.problem, target)
                reason = reason or (None if kernel.is_differentiable else self._nobody("backward"))
        if reason and reason == why_not_half(torch.float32):
            reason += _advice_on_fp32(site.captured)
        needs_check = not reason and select != "measure"
        if needs_check and (doubt := kernel.why_unverified(site.sized, target)):
            reason = f'{doubt}: select="measure" checks it on the GPU, and may then use it'
        if not reason and not site.match.needs_kernel and select != "force":
            copes = _copes(kernel, site)
            if not (select == "measure" and copes is DynamicSizes.LARGE_GO_TO_VENDOR):
                reason = kernel.why_not_timed(site.sized, target)
            if not reason and select == "heuristic":
                reason = kernel.why_not_by_default(site.sized, target)
            if not reason and copes is DynamicSizes.UNSUITED:
                reason = "the sizes vary, and it wins only at some: compile with dynamic=False"
        if reason:
            raise NearMiss(reason)
        parts = [(kernel, site.problem)]
        if isinstance(kernel, Trained):
            with _torch.faking(site.captured.fake_mode):
                gradients = kernel.gradients(site.problem, target)
            parts = [(kernel.forward, site.problem), (kernel.backward, gradients)]
        for part, problem in parts:
            if isinstance(part, AiterKernel) and not self.dry_run:
                self._probe(part, problem, site, target)

    def _probe(self, kernel: AiterKernel, problem: Problem, site: Site, target: Target) -> None:
        is_tuned = self._select(site) == "measure" and not site.is_symbolic
        is_absent = aiter_library.why_absent()  # which a stored graph's key holds
        variants = () if is_absent else tuple(kernel.variants(problem, target, is_tuned))
        asked = kernel, variants, target, site.device
        trouble = aiter_probe.why_variants_unusable(*asked, self.options.cache_dir)
        if not is_absent:
            self._note(AiterVerdict(*asked, trouble), site)
        if trouble:
            if trouble.is_general:
                self.unusable[kernel.name] = trouble.reason
            raise NearMiss(trouble.reason)

    def _note(self, reading: Reading, site: Site) -> None:
        if reading not in self._read:  # layers ask the same
            self._read.add(reading)
            site.captured.readings.append(reading)

    def _packing(
        self, kernel: Kernel, site: Site, target: Target, no_packs: str | None
    ) -> Packing | None:
        try:
            packing = site.packing(kernel, target)
            if packing and no_packs:
                raise NearMiss(no_packs)
            for source in packing.sources if packing and self.dry_run is None else ():
                reason = packs.why_unwatchable(site.captured.inputs[source])
                self._note(Watchability(site.captured.positions[source], reason), site)
                if reason and not (reason == packs.GIVEN_UP and site.match.needs_packs):
                    raise NearMiss(reason)
        except NearMiss:
            if site.match.needs_packs:  # then the graph packs for itself, on every call
                return None
            raise
        return packing


def _has_streams(captured: Captured) -> bool:
    """Rewrites move work and share scratch memory as if the nodes ran one after another."""
    return any("stream" in (x.meta.get("custom") or ()) for x in captured.module.graph.nodes)


def _advice_on_fp32(captured: Captured) -> str:
    """A model that is in 16 bits elsewhere has chosen fp32 here, as for a router."""
    values = (node.meta.get("val") for node in captured.module.graph.nodes)
    if any(getattr(value, "dtype", None) in HALVES for value in values):
        return ": the model is in 16 bits elsewhere, so that is taken to be on purpose"
    return ": cast the model to bf16 or fp16, or use autocast"


def _copes(kernel: Kernel, site: Site) -> DynamicSizes | None:
    """How the kernel copes with the site's sizes varying; None if they do not."""
    return kernel.dynamic_sizes(site.problem) if site.is_symbolic else None
