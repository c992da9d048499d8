"""Checking and timing candidates beside the nodes that they would replace."""

import dataclasses
import functools
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from rocmfx import _torch, messages, strided
from rocmfx._torch import autograd, inductor
from rocmfx.checks import timing
from rocmfx.checks.timing import Timing
from rocmfx.graph import regions
from rocmfx.graph.sites import Site
from rocmfx.kernels.base import Kernel, Tensors, Tile
from rocmfx.kernels.registry import operation_of
from rocmfx.kernels.trained import Trained
from rocmfx.options import Options
from rocmfx.problems import summary
from rocmfx.selection import memory, samples, shared_work
from rocmfx.selection.both_ways import both_ways, random_gradients
from rocmfx.selection.cache import MeasurementCache, Outcome, fingerprint
from rocmfx.selection.readings import Measurement
from rocmfx.selection.truth import Truth
from rocmfx.strided import on_meta
from rocmfx.targets import Target

BASELINE = "inductor"


class _Transient(str):
    """A reason that may not hold in the next process, and so is not written to disk."""


class Unsampled(_Transient):
    """Why there were no valid inputs to measure on."""


NO_MEMORY = _Transient("there was not enough free memory to measure it")
DOES_NOT_FIT = _Transient("Inductor's code for it needs more memory than there is to spare")


@dataclasses.dataclass(frozen=True)
class Trial:
    kernel: Kernel
    tile: Tile

    @property
    def label(self) -> str:
        backward = f"+{self.kernel.backward.name}" if isinstance(self.kernel, Trained) else ""
        return f"{self.kernel.name}{backward}{list(self.tile)}"


class Measurer:
    """Measures each distinct problem once. The user's tensors and random state are only read."""

    def __init__(self, options: Options, settings: inductor.Settings) -> None:
        self.settings = settings
        self.cache = MeasurementCache(options.cache_dir)
        # The mode counts by itself, for people who turn Inductor's graphs off to capture their own.
        modes = settings, inductor.settings_for(options.mode, None)
        self.under_graphs = any(map(inductor.uses_cuda_graphs, modes))
        self.lasting_settings = sorted(
            (k, v) for k, v in settings.items() if not callable(v) and "cudagraph" not in k
        )
        """Those that can change a time, as they are in every process."""
        self._hidden_share = functools.cache(samples.hidden_share)  # layers share their masks
        self._read: dict[str, dict[str, Outcome]] = {}

    @property
    def is_settled(self) -> bool:
        """Whether another process would take every outcome so far from the cache."""
        outcomes = (outcome for each in self._read.values() for outcome in each.values())
        return not any(isinstance(outcome, _Transient) for outcome in outcomes)

    @staticmethod
    def can_measure(device: torch.device) -> bool:
        return device.type == "cuda" and not torch.cuda.is_current_stream_capturing()

    def cost(self, took: Timing) -> float:
        """What a call costs a model: without CUDA graphs, the longer of issuing and running it."""
        return took.device if self.under_graphs else max(took.device, took.host)

    def measure(
        self, site: Site, target: Target, trials: Sequence[Trial], case: str | None = None
    ) -> dict[str, Outcome]:
        """A time or a reason for each trial's label, and `BASELINE` if the original may stay.

        `case` names one of the problem's hard cases.
        """
        bench = _Bench(site, target, self.settings, case)
        with inductor.outside_the_compile():
            values = case or [self._hidden_share(x, site.captured) for x in samples.masks_of(site)]
        key = fingerprint(site.device, [*bench.facts(), values, self.lasting_settings])
        outcomes = self.cache.load(key)
        jobs: dict[str, Callable[[], Outcome]] = (
            {} if site.match.required else {BASELINE: bench.time_original}
        )
        jobs |= {trial.label: functools.partial(bench.check_and_time, trial) for trial in trials}
        if missing := [label for label in jobs if label not in outcomes]:
            messages.progress(f"measuring {type(site.problem).__name__} {summary(site.problem)}")
            with inductor.outside_the_compile(), _torch.on_device(site.device):
                for label in missing:
                    outcomes[label] = _attempt(jobs[label])
            self.cache.store(key, outcomes, lambda outcome: not isinstance(outcome, _Transient))
        if self._read.get(key) != outcomes:  # layers ask the same
            self._read[key] = dict(outcomes)
            site.captured.readings.append(Measurement(key, self._read[key]))
        return outcomes


def _attempt(job: Callable[[], Outcome]) -> Outcome:
    try:
        return job()
    except samples.NoSample as reason:
        return Unsampled(reason)
    except Exception as error:
        if memory.ran_out(error):
            return NO_MEMORY
        messages.log.debug("a measurement failed", exc_info=error)
        return _Transient(f"it failed when tried, with {messages.one_line(error)}")


def _time(call: Callable[..., object], copies: Sequence[Sequence[Any]]) -> Timing:
    return timing.time_calls([functools.partial(call, *values) for values in copies])


def _entry_cost() -> float:
    """The host's microseconds for a call to a compiled graph that does nothing."""
    return min(timeit.repeat(_empty_graph(), number=10, repeat=3)) * 1e5


@functools.cache
def _empty_graph() -> Callable[[], object]:
    x = torch.empty(0)
    return functools.partial(
        inductor.compile_aside(torch.fx.symbolic_trace(lambda x: (x,)), [x], {}), x
    )


class _Bench:
    """One site's original nodes, and sample values for them, made when first needed."""

    def __init__(
        self, site: Site, target: Target, settings: inductor.Settings, case: str | None
    ) -> None:
        self.site, self.target, self.settings = site, target, settings
        self.case = case
        self.original, self.arguments = self._extract(site.match.outputs)
        self.unfused, _ = self._extract([self._before_fused_tail(x) for x in site.match.outputs])
        self.masks, self.sharers = shared_work.masks_and_sharers(site) if site.trains else ([], 1)

    def _extract(self, outputs: Sequence[Node]) -> tuple[GraphModule, list[Node]]:
        site = self.site
        return regions.extract(site.captured.module, site.inputs, site.region.nodes, outputs)

    def _before_fused_tail(self, node: Node) -> Node:
        """The node before the elementwise steps that Inductor would fuse into what follows."""
        inside = set(self.site.region.nodes)
        if not all(map(_torch.is_elementwise, node.users.keys() - inside)):
            return node
        while _torch.is_elementwise(node):
            operands = [x for x in _torch.operands_read(node) if x in inside]
            if len(operands) != 1:
                break
            node = operands[0]
        return node

    def facts(self) -> list[object]:
        """What the outcomes depend on, besides the machine, Inductor's settings and the masks."""
        values = [node.meta["val"] for node in self.arguments]
        metas = [on_meta(x) if isinstance(x, Tensor) else _torch.hint(x) for x in values]
        operands = [
            (x.dtype, x.shape, x.stride(), x.storage_offset() % 16) if isinstance(x, Tensor) else x
            for x in metas
        ]
        problem = self.site.sized.map(lambda x: (x.dtype, x.shape, x.stride()))
        codes = self.original.code, self.unfused.code
        gradients = [self.site.needed, self.sharers] if self.site.trains else []
        return [*codes, operands, problem, self.site.match.channels_last, *gradients]

    @functools.cached_property
    def values(self) -> list[Any]:
        """The samples, which no timed call writes to."""
        values = samples.samples(self.site, self.arguments, self.case)
        if self.site.match.channels_last:
            values[0] = strided.relayout(values[0], strided.CHANNELS_LAST)
        return values

    @functools.cached_property
    def copies(self) -> list[list[Any]]:
        values = self.site.disposable(self.values)
        tensors = [
            part for x in values if isinstance(x, Tensor) for part in _torch.inner_tensors(x)
        ]
        nbytes, device = sum(map(strided.footprint, tensors)), self.site.device
        room = int(memory.scratch_bytes(device) // max(2 * nbytes, 1))  # packs may double each
        spares = range(min(timing.cold_copies(nbytes, device) - 1, room))
        return [values, *(_torch.tree_map_only(Tensor, strided.copy_of, values) for _ in spares)]

    @functools.cached_property
    def upstream(self) -> list[Tensor]:
        """A gradient for each output, if the site trains."""
        outputs = self.site.match.outputs if self.site.trains else ()
        found = random_gradients([on_meta(x.meta["val"]) for x in outputs], self.site.device)
        if self.site.match.channels_last:
            return [strided.relayout(x, strided.CHANNELS_LAST) for x in found]
        return found

    def _both_ways(self, forward: Callable[..., Any], operands: Sequence[Any]) -> GraphModule:
        joint = both_ways(forward, self.site.needed, len(self.upstream))
        return autograd.flattened(joint, [*self.upstream, *operands])

    def time_original(self) -> Outcome:
        if self._stores_too_much():
            return DOES_NOT_FIT
        copies, settings = self.copies, inductor.without_attention_fusion(self.settings)

        def by_inductor(module: GraphModule, copies: Sequence[Sequence[Any]]) -> Timing:
            took = _time(inductor.compile_aside(module, copies[0], settings), copies)
            # A model pays for entering a compiled graph once, and not at each of its sites.
            return dataclasses.replace(took, host=max(took.host - _entry_cost(), 0))

        try:
            module = self._both_ways(self.unfused, copies[0]) if self.site.trains else self.unfused
            return self._timed(module, copies, by_inductor)
        except Exception as error:
            if memory.ran_out(error):
                return DOES_NOT_FIT
            raise

    def _timed(
        self,
        module: GraphModule,
        operands: Sequence[Sequence[Any]],
        time: Callable[[GraphModule, Sequence[Sequence[Any]]], Timing],
    ) -> Timing:
        """By `time`, less the other layers' shares of what it does with masks alone."""
        copies = [[*self.upstream, *values] for values in operands]
        masks = [len(self.upstream) + position for position in self.masks]
        shared = shared_work.part_of(module, masks) if self.sharers > 1 else None
        whole = time(module, copies)
        return shared_work.less(whole, time(shared, copies), self.sharers) if shared else whole

    def _stores_too_much(self) -> bool:
        """Whether the nodes hold a huge tensor that Inductor, left to itself, would not store."""
        site = self.site
        stored = memory.sizes_of(x for x in site.region.nodes if not _torch.is_view(x))
        return max(stored, default=0) > memory.scratch_bytes(site.device) and any(
            kernel.stands_in_for_inductor and not kernel.refusal(site.sized, self.target)
            for kernel in operation_of(site.problem).kernels
        )

    def check_and_time(self, trial: Trial) -> Outcome:
        kernel, target, truth = trial.kernel, self.target, self.truth
        packs = [kernel.pack(self.site.describe(values), target) for values in self.copies]
        if miss := truth.miss(lambda problem: kernel.apply(problem, packs[0], target, trial.tile)):
            return f"it failed its check on this GPU: {miss}"
        operands = [[*values, *packed] for values, packed in zip(self.copies, packs)]
        traced = self._traced(trial, operands[0])
        return self._timed(traced, operands, lambda module, copies: _time(module.forward, copies))

    def _traced(self, trial: Trial, operands: Sequence[Any]) -> GraphModule:
        """Trace the trial, so that the Python which only leads to its ops is not timed."""
        site, count = self.site, len(self.arguments)

        def replacement(*values: Any) -> Tensors:
            given = values[:count], values[count:]
            return site.replacement(trial.kernel, self.target, trial.tile, *given)

        if site.trains:
            module = self._both_ways(replacement, operands)
        else:
            mode = _torch.FakeTensorMode(allow_non_fake_inputs=True)
            fakes = _torch.tree_map_only(Tensor, mode.from_tensor, list(operands))
            module = _torch.trace(replacement, mode, fakes)
            shared_work.hoist_counters(module, site)
        if site.match.channels_last:  # Inductor will not go back to the traced strides
            last = module.graph.output_node().all_input_nodes
            for node in list(module.graph.nodes) if site.trains else last:
                if node.target is strided.RELAYOUT:
                    node.replace_all_uses_with(node.all_input_nodes[0])
                    module.graph.erase_node(node)
        module.recompile()
        return module

    @functools.cached_property
    def truth(self) -> Truth:
        return Truth(self.site, self.values, self.upstream)
