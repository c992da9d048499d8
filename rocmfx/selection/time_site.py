"""Checking and timing candidates beside the nodes that they would replace."""

import dataclasses
import functools
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from rocmfx import _torch, accuracy, messages, strided
from rocmfx._torch import inductor
from rocmfx.checks import timing
from rocmfx.checks.timing import Timing
from rocmfx.graph import regions
from rocmfx.graph.sites import Site
from rocmfx.kernels.base import Kernel, Tensors, Tile
from rocmfx.kernels.registry import operation_of
from rocmfx.options import Options
from rocmfx.problems import HALVES, summary
from rocmfx.selection import samples
from rocmfx.selection.cache import MeasurementCache, Outcome, fingerprint
from rocmfx.strided import on_meta
from rocmfx.targets import Target

BASELINE = "inductor"

_NO_MEMORY = "there was not enough free memory to measure it"


@dataclasses.dataclass(frozen=True)
class Trial:
    kernel: Kernel
    tile: Tile

    @property
    def label(self) -> str:
        return f"{self.kernel.name}{list(self.tile)}"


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

    @staticmethod
    def can_measure(device: torch.device) -> bool:
        return device.type == "cuda" and not torch.cuda.is_current_stream_capturing()

    def cost(self, took: Timing) -> float:
        """Without CUDA graphs, a call that is slower to issue than to run leaves the GPU idle."""
        return took.device if self.under_graphs else max(took.device, took.host)

    def measure(
        self, site: Site, target: Target, trials: Sequence[Trial], worst_masks: bool = False
    ) -> dict[str, Outcome]:
        """A time or a reason for each trial's label, and `BASELINE` if the original may stay."""
        bench = _Bench(site, target, self.settings, worst_masks)
        with inductor.outside_the_compile():
            masks = [worst_masks or self._hidden_share(x, site.captured) for x in bench.masks]
        key = fingerprint(site.device, [*bench.facts(), masks, self.lasting_settings])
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
        return outcomes


class _Transient(str):
    """A reason that may not hold in the next process, and so is not written to disk."""


def _attempt(job: Callable[[], Outcome]) -> Outcome:
    try:
        return job()
    except torch.OutOfMemoryError:
        return _Transient(_NO_MEMORY)
    except Exception as error:
        messages.log.debug("a measurement failed", exc_info=error)
        return _Transient(f"it failed when tried, with {messages.one_line(error)}")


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
        self, site: Site, target: Target, settings: inductor.Settings, worst_masks: bool
    ) -> None:
        self.site, self.target, self.settings = site, target, settings
        self.worst_masks = worst_masks
        self.original, self.arguments = self._extract(site.match.outputs)
        self.unfused, _ = self._extract([self._before_fused_tail(x) for x in site.match.outputs])

    def _extract(self, outputs: Sequence[Node]) -> tuple[GraphModule, list[Node]]:
        site = self.site
        return regions.extract(site.captured.module, site.inputs, site.region.nodes, outputs)

    def _before_fused_tail(self, node: Node) -> Node:
        """Inductor gets a region's elementwise tail for free if only elementwise code reads it."""
        inside = set(self.site.region.nodes)
        if not all(map(_torch.is_elementwise, node.users.keys() - inside)):
            return node
        while _torch.is_elementwise(node):
            operands = [x for x in _torch.operands_read(node) if x in inside]
            if len(operands) != 1:
                break
            node = operands[0]
        return node

    @functools.cached_property
    def masks(self) -> list[Node]:
        """The arguments that the problem's masks may be made from."""
        if not (masks := {id(mask) for mask in self.site.problem.masks()}):
            return []
        others = _torch.storages([x for x in self.site.problem.tensors() if id(x) not in masks])
        tensors = [x for x in self.site.inputs if isinstance(x.meta["val"], Tensor)]
        return [x for x in tensors if not _torch.storages(x.meta["val"]) & others]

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
        return [*codes, operands, problem, self.site.match.channels_last]

    @functools.cached_property
    def copies(self) -> list[list[Any]]:
        values = [
            samples.random_like(node.meta["val"])
            if self.worst_masks and node in self.masks
            else samples.sample(node, self.site.captured)
            for node in self.arguments
        ]
        if self.site.match.channels_last:
            values[0] = strided.relayout(values[0], strided.CHANNELS_LAST)
        tensors = [
            part for x in values if isinstance(x, Tensor) for part in _torch.inner_tensors(x)
        ]
        count = timing.cold_copies(sum(map(strided.footprint, tensors)), self.site.device)
        return [
            values,
            *(_torch.tree_map_only(Tensor, strided.copy_of, values) for _ in range(count - 1)),
        ]

    def time_original(self) -> Outcome:
        settings = inductor.without_attention_fusion(self.settings)
        compiled = inductor.compile_aside(self.unfused, self.copies[0], settings)
        took = timing.time_calls([functools.partial(compiled, *values) for values in self.copies])
        # A model pays for entering a compiled graph once, and not at each of its sites.
        return dataclasses.replace(took, host=max(took.host - _entry_cost(), 0))

    def check_and_time(self, trial: Trial) -> Outcome:
        site, kernel, target = self.site, trial.kernel, self.target
        operands = [[*x, *kernel.pack(site.describe(x), target)] for x in self.copies]
        traced = self._traced(trial, operands[0])
        calls = [functools.partial(traced, *x) for x in operands]
        for got, wanted in zip(calls[0](), self.expected, strict=True):
            if miss := wanted.miss(got):
                return f"it failed its check on this GPU: {miss}"
        return timing.time_calls(calls)

    def _traced(self, trial: Trial, operands: Sequence[Any]) -> Callable[..., Tensors]:
        """The trial as a graph: the Python that only leads to its ops is no part of its time."""
        site, count = self.site, len(self.arguments)

        def replacement(*values: Any) -> Tensors:
            given = values[:count], values[count:]
            return site.replacement(trial.kernel, self.target, trial.tile, *given)

        mode = _torch.FakeTensorMode(allow_non_fake_inputs=True)
        fakes = _torch.tree_map_only(Tensor, mode.from_tensor, list(operands))
        module = _torch.trace(replacement, mode, fakes)
        if site.match.channels_last:  # Inductor will not go back to the traced strides
            for node in module.graph.output_node().all_input_nodes:
                if node.target is strided.RELAYOUT:
                    node.replace_all_uses_with(node.all_input_nodes[0])
                    module.graph.erase_node(node)
        module.recompile()
        return module.forward

    @functools.cached_property
    def expected(self) -> list[accuracy.Expected]:
        """For each output, the truth and the error allowed: twice the original's own."""
        site, values = self.site, self.copies[0]
        if site.match.required:
            problem = site.describe(values)
            plain, precise = site.finish(operation_of(problem).reference(problem), values), None
        else:
            plain, precise = self.original(*values), self._in_fp32(values)
        own = dict(enumerate(operation_of(site.problem).comparisons))
        held = site.match.results or range(len(plain))
        return accuracy.expectations(plain, precise, [own.get(i, accuracy.by_dtype) for i in held])

    def _in_fp32(self, values: Sequence[Any]) -> Tensors | None:
        """None for nodes that mean something else in fp32, such as those that reinterpret bits."""
        module, _ = self._extract(self.site.match.outputs)
        for node in module.graph.nodes:
            node.args, node.kwargs = _torch.tree_map_only(
                torch.dtype,
                lambda x: torch.float32 if x in HALVES else x,
                (node.args, dict(node.kwargs)),
            )
        module.recompile()
        try:
            return module(*_torch.tree_map_only(Tensor, accuracy.widened, values))
        except Exception:
            return None
