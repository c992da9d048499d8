"""What a kernel has to give on a site's samples, worked out in the memory that there is.

The truth comes from the site's own nodes. Where those would take too much memory, as unfused
attention does, it comes from the operation's reference, on the problem's first and last corner.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from rocmfx import _torch, accuracy
from rocmfx.accuracy import Expected
from rocmfx.graph import regions
from rocmfx.graph.sites import Site
from rocmfx.kernels.base import Operation, Tensors
from rocmfx.kernels.gradients import by_autograd
from rocmfx.kernels.registry import operation_of
from rocmfx.problems import HALVES, Problem, corners
from rocmfx.problems.gradients import Gradients
from rocmfx.selection import memory
from rocmfx.selection.both_ways import both_ways, random_gradients

_MOST_SHRINKS = 4  # each to an eighth, after running out of memory

Corners = dict[bool, list[Expected]]
"""By whether it is the last corner."""


class Truth:
    def __init__(self, site: Site, values: Sequence[Any], upstream: Sequence[Tensor] = ()) -> None:
        """`upstream` has a gradient for each output of a site that trains."""
        self.site, self.values, self.upstream = site, values, upstream
        self.operation = operation_of(site.problem)
        self._parts = max(
            math.ceil(self._bytes_needed() / max(memory.scratch_bytes(site.device), 1)), 1
        )
        self._whole: list[Expected] | None = None
        if self._parts == 1 and not site.match.required:  # else the nodes compute something else
            with contextlib.suppress(torch.OutOfMemoryError):
                self._whole = self._from_nodes()
        self._corners = {} if self._whole else self._from_corners(site.describe(values))
        self._gradient_corners: Corners = {}

    def miss(self, solve: Callable[[Problem], Tensors]) -> str | None:
        """How a kernel's results, or their gradients, are too far off; None if they are right."""
        site = self.site

        def replacement(*values: Any) -> Tensors:
            results = site.finish(solve(site.describe(values)), values)
            return (*results, *(values[position] for position in site.updated))

        if self._whole:
            return _miss(zip(self._run(replacement, self.values), self._whole, strict=True))
        results = solve(problem := site.describe(site.disposable(self.values)))
        if (miss := _miss_at_corners(results, self._corners)) or not site.trains:
            return miss
        kind = self.operation.backward.problem if self.operation.backward else Gradients
        gradients = kind(problem, site.wanted, tuple(random_gradients(results, site.device)))
        self._gradient_corners = self._gradient_corners or self._from_corners(gradients)
        return _miss_at_corners(by_autograd(solve)(gradients), self._gradient_corners)

    def _run(self, forward: Callable[..., Tensors], values: Sequence[Any]) -> Tensors:
        if not self.site.trains:
            return forward(*self.site.disposable(values))
        return both_ways(forward, self.site.needed, len(self.upstream))(*self.upstream, *values)

    def _bytes_needed(self) -> int:
        """Roughly: the inputs and a few steps in fp32, and what comparing the outputs takes."""
        site = self.site
        steps = memory.sizes_of(x for x in site.region.nodes if not _torch.is_view(x))
        results = *site.match.outputs, *site.match.updates
        inputs, outputs = (sum(memory.sizes_of(x)) for x in (site.inputs, results))
        quantising = 20 * inputs if site.match.required else 0
        backward = 10 * inputs + 2 * sum(steps) if site.trains else 0
        return 2 * inputs + 6 * max(steps, default=0) + 10 * outputs + quantising + backward

    def _from_corners(self, problem: Problem) -> Corners:
        operation, parts = self.operation, self._parts
        if isinstance(problem, Gradients):
            plain = Operation(Gradients, by_autograd(operation.reference), (), lambda device: ())
            operation = operation.backward or plain

        def expected() -> Corners:
            ends = (False, True) if parts > 1 else (False,)
            return {last: operation.expected(problem.corner(parts, last)) for last in ends}

        for _ in range(_MOST_SHRINKS):
            with contextlib.suppress(torch.OutOfMemoryError):
                return expected()
            parts *= 8
        return expected()

    def _from_nodes(self) -> list[Expected]:
        plain, own = (
            self._run(self._nodes(), self.values),
            dict(enumerate(self.operation.comparisons)),
        )
        held = self.site.match.results or range(len(plain))
        comparisons = [own.get(index, accuracy.by_dtype) for index in held]
        return accuracy.expectations(plain, self._in_fp32(), comparisons)

    def _nodes(self) -> torch.fx.GraphModule:
        site = self.site
        outputs = *site.match.outputs, *site.match.updates
        return regions.extract(site.captured.module, site.inputs, site.region.nodes, outputs)[0]

    def _in_fp32(self) -> Tensors | None:
        """None for nodes that mean something else in fp32, such as those that reinterpret bits."""
        module = self._nodes()
        for node in module.graph.nodes:
            node.args, node.kwargs = _torch.tree_map_only(
                torch.dtype,
                lambda x: torch.float32 if x in HALVES else x,
                (node.args, dict(node.kwargs)),
            )
        module.recompile()
        try:
            return self._run(module, _torch.tree_map_only(Tensor, accuracy.widened, self.values))
        except torch.OutOfMemoryError:
            raise
        except Exception:
            return None


def _miss(pairs: Iterable[tuple[Tensor, Expected]]) -> str | None:
    return next(filter(None, (wanted.miss(got) for got, wanted in pairs)), None)


def _miss_at_corners(results: Tensors, truths: Corners) -> str | None:
    return _miss(
        (corners.cut(got, wanted.truth.shape, last), wanted)
        for last, expected in truths.items()
        for got, wanted in zip(results, expected, strict=True)
    )
