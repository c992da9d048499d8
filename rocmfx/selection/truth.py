"""What a kernel has to give on a site's samples, worked out in the memory that there is.

The truth comes from the site's own nodes. Where those would take too much memory, as unfused
attention does, it comes from the operation's reference, on the problem's first and last corner.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rocmfx import _torch, accuracy
from rocmfx.accuracy import Expected
from rocmfx.graph import regions
from rocmfx.graph.sites import Site
from rocmfx.kernels.base import Tensors
from rocmfx.kernels.registry import operation_of
from rocmfx.problems import HALVES, corners
from rocmfx.selection import memory

_MOST_SHRINKS = 4  # each to an eighth, after running out of memory


class Truth:
    def __init__(self, site: Site, values: Sequence[Any]) -> None:
        self.site, self.values = site, values
        self.operation = operation_of(site.problem)
        parts = math.ceil(self._bytes_needed() / max(memory.scratch_bytes(site.device), 1))
        self._whole: list[Expected] | None = None
        if parts <= 1 and not site.match.required:  # else the nodes compute something else
            with contextlib.suppress(torch.OutOfMemoryError):
                self._whole = self._from_nodes()
        self._corners = {} if self._whole else self._from_corners(max(parts, 1))

    def miss(self, results: Tensors) -> str | None:
        """How a kernel's results are too far off; None if they are right."""
        if self._whole:
            pairs = list(zip(self.site.finish(results, self.values), self._whole, strict=True))
        else:
            pairs = [
                (corners.cut(got, wanted.truth.shape, last), wanted)
                for last, expected in self._corners.items()
                for got, wanted in zip(results, expected, strict=True)
            ]
        return next(filter(None, (wanted.miss(got) for got, wanted in pairs)), None)

    def _bytes_needed(self) -> int:
        """Roughly: the inputs and a few steps in fp32, and what comparing the outputs takes."""
        site = self.site
        steps = memory.sizes_of(x for x in site.region.nodes if not _torch.is_view(x))
        inputs, outputs = (sum(memory.sizes_of(x)) for x in (site.inputs, site.match.outputs))
        quantising = 20 * inputs if site.match.required else 0
        return 2 * inputs + 6 * max(steps, default=0) + 10 * outputs + quantising

    def _from_corners(self, parts: int) -> dict[bool, list[Expected]]:
        """By whether it is the last corner."""
        problem = self.site.describe(self.values)

        def expected() -> dict[bool, list[Expected]]:
            ends = (False, True) if parts > 1 else (False,)
            return {last: self.operation.expected(problem.corner(parts, last)) for last in ends}

        for _ in range(_MOST_SHRINKS):
            with contextlib.suppress(torch.OutOfMemoryError):
                return expected()
            parts *= 8
        return expected()

    def _from_nodes(self) -> list[Expected]:
        plain, own = self._nodes()(*self.values), dict(enumerate(self.operation.comparisons))
        held = self.site.match.results or range(len(plain))
        comparisons = [own.get(index, accuracy.by_dtype) for index in held]
        return accuracy.expectations(plain, self._in_fp32(), comparisons)

    def _nodes(self) -> torch.fx.GraphModule:
        site = self.site
        outputs = site.match.outputs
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
            return module(*_torch.tree_map_only(Tensor, accuracy.widened, self.values))
        except torch.OutOfMemoryError:
            raise
        except Exception:
            return None
