"""Sites: matches that are safe to replace, with their problems and what would replace them."""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from rocmfx import _torch, strided
from rocmfx._torch import retrace
from rocmfx.graph import gradient_flow, regions
from rocmfx.graph.capture import Captured
from rocmfx.graph.rewritten import Chain
from rocmfx.kernels.base import Kernel, Tensors, Tile
from rocmfx.passes.base import Match, NearMiss
from rocmfx.problems import Problem, dtype_name
from rocmfx.runtime.packs import IN_TRAINING, Recipe
from rocmfx.strided import on_meta
from rocmfx.targets import Target

_LONGEST_RECIPE = 64  # nodes from the weights to their packs
_FEWEST_INT8_ROWS = 17


@dataclass(frozen=True)
class Packing:
    """How a kernel's packs are made outside the graph."""

    recipe: Recipe
    sources: tuple[Node, ...]
    values: Tensors
    """The packs, as fake tensors."""

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in self.values)


class Site:
    """A match that is safe to replace. Raises `NearMiss` where no kernel could do that."""

    def __init__(self, match: Match, captured: Captured) -> None:
        self.match, self.captured = match, captured
        self.region = regions.region_of(match, captured)
        self.inputs = list(dict.fromkeys(match.inputs))
        """Without repeats. Methods that take `values` take one for each of these."""
        self.values = [node.meta["val"] for node in self.inputs]
        with _torch.faking(captured.fake_mode):
            self.problem = self.describe(self.values)
        tensors = self.problem.tensors()
        odd = [tensor for tensor in tensors if not _torch.is_plain(tensor)]
        if odd := odd or captured.subclasses_among(tensors):
            raise NearMiss(f"an operand is a {type(odd[0]).__name__}, not a plain dense tensor")
        if len(devices := {tensor.device for tensor in tensors}) > 1:
            raise NearMiss("its operands are on different devices")
        self.device = devices.pop()
        self.updated = [self.inputs.index(x.all_input_nodes[0]) for x in match.updates]
        """The positions of the inputs that it writes to."""
        self._check_written()
        self.is_symbolic = any(_torch.is_symbolic(n) for x in tensors for n in x.shape)
        self.trains = gradient_flow.needs_gradients(match, self.region, captured)
        """Whether gradients flow through it."""
        self.needed = [self.trains and captured.needs_gradient(node) for node in self.inputs]
        """For each input, whether it gets a gradient."""

    def _check_written(self) -> None:
        """A kernel has to write to the inputs themselves, and to nothing that it also reads."""
        written, tensors = self.problem.written(), self.problem.tensors()
        for tensor, position in zip(written, self.updated, strict=True):
            whole = self.values[position]
            if _torch.storages(tensor) != _torch.storages(whole) or _repeats(tensor):
                raise NearMiss("the kernel would read a copy or a broadcast of the cache")
            if sum(x is tensor or _may_overlap(tensor, x) for x in tensors) > 1:
                raise NearMiss("the cache shares its memory with another operand")
            if reason := _why_misplaced(tensor, self.captured):
                raise NearMiss(reason)

    def disposable(self, values: Sequence[Any]) -> list[Any]:
        """The same values, with copies of those that it writes to."""
        return [strided.copy_of(x) if i in self.updated else x for i, x in enumerate(values)]

    @functools.cached_property
    def wanted(self) -> tuple[bool, ...]:
        """For each tensor of the problem, whether it gets a gradient."""
        return gradient_flow.wanted(self.describe, self.values, self.needed, self.captured)

    @property
    def sized(self) -> Problem:
        """The problem on meta tensors, with the sizes of the call being compiled."""
        return self.problem.map(on_meta)

    def why_unrunnable(self, target: Target) -> str | None:
        """Why the original nodes would raise on this target, in all calls of this graph."""
        if target.vendor == "cpu":  # which multiplies every format
            return None
        for name in map(dtype_name, self.match.fp8_needed):
            if not target.fp8 or name.endswith("fnuz") != target.fp8.endswith("fnuz"):
                return f"PyTorch has no product of {name} for {target.name}"
        rows = self.match.int8_rows
        if rows is not None and _torch.guarded(rows < _FEWEST_INT8_ROWS):
            return (
                f"PyTorch has no INT8 product of under {_FEWEST_INT8_ROWS} rows for {target.name}"
            )
        return None

    def _spread(self, values: Sequence[Any]) -> list[Any]:
        return [values[self.inputs.index(node)] for node in self.match.inputs]

    def describe(self, values: Sequence[Any]) -> Problem:
        return self.match.describe(*self._spread(values))

    def finish(self, results: Tensors, values: Sequence[Any]) -> Tensors:
        """A kernel's results, with the shapes, dtypes and strides of the nodes they replace."""
        results = self.match.finish(tuple(results), *self._spread(values))
        pairs = zip(results, self._layouts, strict=True)
        return tuple(_laid_out(result, *layout) for result, layout in pairs)

    @functools.cached_property
    def _layouts(self) -> list[tuple[torch.dtype, list[int]]]:
        olds = [node.meta["val"] for node in self.match.outputs]
        return [(old.dtype, strided.axis_order(old)) for old in olds]

    def replacement(
        self,
        kernel: Kernel,
        target: Target,
        tile: Tile,
        values: Sequence[Any],
        packs: Tensors | None,
    ) -> Tensors:
        """Build the replacement. If `packs` is None, the packed weights are computed inline."""
        problem = self.describe(values)
        packs = kernel.pack(problem, target) if packs is None else packs
        return self.finish(kernel.apply(problem, packs, target, tile), values)

    def packing(self, kernel: Kernel, target: Target) -> Packing | None:
        """How to make the kernel's packs, if it has any. Raises `NearMiss` if none can be kept."""
        with _torch.faking(self.captured.fake_mode):
            values = kernel.pack(self.problem, target)
        if not values:
            return None

        def pack(*values: Any) -> Tensors:
            return kernel.pack(self.describe(values), target)

        traced = _torch.trace(pack, self.captured.fake_mode, self.values)
        results = traced.graph.output_node().args[0]
        assert isinstance(results, tuple | list)
        needed = regions.ancestors(results, lambda node: True, regions.all_operands)  # type: ignore[arg-type]
        stand_for = dict(zip(traced.graph.find_nodes(op="placeholder"), self.inputs))
        weights = [stand_for[node] for node in needed if node in stand_for]
        steps = [node for node in needed if node not in stand_for]
        last, _ = regions.extract(traced, [x for x in needed if x in stand_for], steps, results)  # type: ignore[arg-type]
        upstream = self._static_ancestors(weights)
        sources = [node for node in upstream if node.op == "placeholder"]
        if not sources:
            raise NearMiss("its weight is a constant made in the graph, so is not packed")
        if not self.match.needs_packs and any(map(_is_widened, weights)):
            raise NearMiss("the graph widens its weight, so a packed copy would undo the saving")
        steps = [node for node in upstream if node.op != "placeholder"]
        first, _ = regions.extract(self.captured.module, sources, steps, weights)
        key = hashlib.sha256((first.code + last.code).encode()).hexdigest()
        nbytes = 0 if self.match.needs_packs else sum(value.nbytes for value in values)
        return Packing(Recipe(key, Chain(first, last), nbytes), tuple(sources), tuple(values))

    def _static_ancestors(self, weights: Sequence[Node]) -> list[Node]:
        """All that `weights` are computed from, provided that it is only other weights."""

        def checked(node: Node) -> bool:
            is_weight = node in self.captured.inputs and retrace.is_static(node)
            is_step = _torch.is_pure(node) and not _torch.is_symbolic(node.meta.get("val"))
            if not (is_weight or is_step) or len(seen) > _LONGEST_RECIPE:
                raise NearMiss(
                    "its weight is not a parameter or buffer of a module, so is not packed"
                )
            if self.captured.needs_gradient(node):
                raise NearMiss(IN_TRAINING)
            if self.captured.is_a_piece:
                raise NearMiss("DDP has cut up the graph, so its weight is not packed")
            if self.captured.writers_of(node):
                raise NearMiss("its weight is written to in this graph, so is not packed")
            seen.add(node)
            return True

        seen: set[Node] = set()
        upstream = regions.ancestors(weights, checked, regions.all_operands)
        ours = {*upstream, *self.region.nodes}
        if any(
            node in _torch.operands_read(x) for node in upstream for x in node.users.keys() - ours
        ):
            # Any kernel that reads a weight clears the flag by which its pack watches it.
            raise NearMiss("its weight has other uses in this graph, so is not packed")
        return upstream


def _why_misplaced(written: Tensor, captured: Captured) -> str | None:
    """Why Inductor might give an op other memory to write to than this.

    It rebuilds such an operand from the graph's input and an offset in the storage. Some versions
    then count the input's own offset twice, and some take an offset that varies for zero.
    """
    memory, inputs = _torch.storage_id(written), (x.meta.get("val") for x in captured.inputs)
    plain = (x for x in inputs if isinstance(x, Tensor) and _torch.is_plain(x))
    owners = [x for x in plain if _torch.storage_id(x) == memory]
    if not owners:
        return "the cache is made in the graph, and is not one of its inputs"
    if len(owners) > 1 or not _torch.surely(owners[0].storage_offset() == 0):
        return "the cache is cut from a larger tensor outside the graph: pass that tensor whole"
    if _torch.is_symbolic(written.storage_offset()):
        return "the cache's place in its tensor depends on sizes: compile with dynamic=False"
    return None


def _repeats(tensor: Tensor) -> bool:
    meta = on_meta(tensor)
    return any(size > 1 and not step for size, step in zip(meta.shape, meta.stride()))


def _may_overlap(first: Tensor, second: Tensor) -> bool:
    """Whether the stretches of memory from their first elements to their last do. It may guard."""
    if not _torch.storages(first) & _torch.storages(second):
        return False
    starts = [x.storage_offset() * x.element_size() for x in (first, second)]
    ends = [start + strided.footprint(x) for start, x in zip(starts, (first, second))]
    return bool(starts[0] < ends[1] and starts[1] < ends[0])


def _is_widened(weight: Node) -> bool:
    """Whether it takes more memory than all that it is computed from, as a decoded weight does."""

    def nbytes(node: Node) -> int:
        values = _torch.tree_leaves(node.meta["val"])
        parts = [part for x in values if isinstance(x, Tensor) for part in _torch.inner_tensors(x)]
        return sum(on_meta(part).nbytes for part in parts)

    def is_in(node: Node, source: Node) -> bool:
        return bool(_torch.storages(node.meta["val"]) & _torch.storages(source.meta["val"]))

    upstream = regions.ancestors([weight], lambda node: True, regions.all_operands)
    sources = [node for node in upstream if node.op == "placeholder"]
    # Of a buffer that holds several weights, only the slice that is read counts.
    read = (
        min(nbytes(x) for x in upstream if is_in(x, source) and nbytes(x))
        for source in sources
        if nbytes(source)
    )
    return bool(sources) and nbytes(weight) > sum(read)


def _laid_out(tensor: Tensor, dtype: torch.dtype, order: list[int]) -> Tensor:
    """Give a result the old node's dtype and strides, which later views depend on."""
    return strided.laid_out(tensor if tensor.dtype == dtype else tensor.to(dtype), order)
