"""A forward kernel and a backward one, as a single kernel through which autograd can go.

Passes see one op. AOTAutograd opens it, so that the two kernels and their plain PyTorch land in
its forward and backward graphs, where Inductor compiles them with the rest.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rocmfx import _torch
from rocmfx.kernels.base import DynamicSizes, Kernel, Tensors, Tile
from rocmfx.kernels.entries import ENTRIES
from rocmfx.kernels.ops import HOMES, LIBRARY
from rocmfx.problems import Problem, with_constants
from rocmfx.problems.gradients import Gradients
from rocmfx.targets import Target

BY_AUTOGRAD = "aten.autograd"
"""What reports call the backward of a kernel that is plain PyTorch."""


class Tiles(NamedTuple):
    forward: Tile
    backward: Tile


@dataclass(frozen=True)
class Trained(Kernel[Any]):
    """Reports know it by its forward kernel's name. Each rule holds if it holds for both."""

    forward: Kernel[Any]
    backward: Kernel[Any]
    wanted: tuple[bool, ...]

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.forward.name

    def gradients(self, problem: Problem, target: Target) -> Gradients[Any]:
        return gradients_of(self.forward, problem, self.wanted, target)

    def _either(self, rule: str, problem: Problem, target: Target) -> str | None:
        if reason := getattr(self.forward, rule)(problem, target):
            return reason
        reason = getattr(self.backward, rule)(self.gradients(problem, target), target)
        return reason and f"for its backward, {reason}"

    def refusal(self, problem: Problem, target: Target) -> str | None:
        return self._either("refusal", problem, target)

    def why_unverified(self, problem: Problem, target: Target) -> str | None:
        return self._either("why_unverified", problem, target)

    def why_not_timed(self, problem: Problem, target: Target) -> str | None:
        return self._either("why_not_timed", problem, target)

    def why_not_by_default(self, problem: Problem, target: Target) -> str | None:
        return self._either("why_not_by_default", problem, target)

    def why_by_default(self, problem: Problem, target: Target) -> str:
        return self.forward.why_by_default(problem, target)

    def dynamic_sizes(self, problem: Problem) -> DynamicSizes:
        return self.forward.dynamic_sizes(problem)

    def tiles(self, problem: Problem, target: Target) -> Sequence[Any]:
        return self._with_default_backward(self.forward.tiles(problem, target), problem, target)

    def tiles_to_time(
        self, problem: Problem, target: Target, device: torch.device
    ) -> Sequence[Any]:
        """Those of the forward kernel. `refinements` has the backward's, for the best of them."""
        forward = self.forward.tiles_to_time(problem, target, device)
        return self._with_default_backward(forward, problem, target)

    def refinements(self, tile: Any, problem: Problem, target: Target) -> Sequence[Any]:
        others = self.backward.tiles(self.gradients(problem, target), target)[1:]
        return [Tiles(tile.forward, backward) for backward in others]

    def _with_default_backward(
        self, tiles: Sequence[Tile], problem: Problem, target: Target
    ) -> list[Tiles]:
        backward = self.backward.tiles(self.gradients(problem, target), target)[0]
        return [Tiles(forward, backward) for forward in tiles]

    def pack(self, problem: Problem, target: Target) -> Tensors:
        return self.forward.pack(problem, target)

    def apply(self, problem: Problem, packs: Tensors, target: Target, tile: Any) -> Tensors:
        template = with_constants(problem, _torch.guarded).map(lambda _: _NOTHING)
        entry = _Entry(self, template, target, Tiles(*tile or ((), ())))
        facts = self.name, self.backward.name, self.wanted, template, target, entry.tiles
        key = hashlib.sha256(repr(facts).encode()).hexdigest()[:24]
        ENTRIES[key] = entry
        return tuple(torch.ops.rocmfx.trained([*problem.tensors(), *packs], key))


def backward_name(kernel: Kernel[Any]) -> str:
    """What computes the gradients at a site that this kernel has taken in training."""
    return kernel.backward.name if isinstance(kernel, Trained) else BY_AUTOGRAD


def gradients_of(
    forward: Kernel[Any], problem: Problem, wanted: tuple[bool, ...], target: Target
) -> Gradients[Any]:
    """The backward's problem, for a forward one on fake or meta tensors that the kernel takes."""
    packs = forward.pack(problem, target)
    results, kept = forward.apply_keeping(problem, wanted, packs, target, ())
    return _gradients_kind(problem)(problem, wanted, tuple(results), tuple(kept))


def _gradients_kind(problem: Problem) -> type[Gradients[Any]]:
    from rocmfx.kernels.registry import operation_of  # which imports every kernel

    operation = operation_of(problem).backward
    assert operation is not None
    return operation.problem


@dataclass(frozen=True)
class _Entry:
    kernel: Trained
    template: Problem
    """With tensors that hold nothing."""
    target: Target
    tiles: Tiles

    def split(self, tensors: Sequence[Tensor]) -> tuple[Problem, Tensors]:
        """The problem that takes the first of these tensors, and the rest of them."""
        remaining = iter(tensors)
        return self.template.map(lambda _: next(remaining)), tuple(remaining)


_NOTHING = torch.empty(0, device="cpu")


class _BothWays(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, entry: _Entry, *tensors: Tensor) -> Tensors:
        kernel, (problem, packs) = entry.kernel, entry.split(tensors)
        if any(need > given for need, given in zip(context.needs_input_grad[1:], kernel.wanted)):
            raise RuntimeError(f"{kernel.backward.name} was chosen for too few gradients")
        with _torch.without_autocast():
            results, kept = kernel.forward.apply_keeping(
                problem, kernel.wanted, packs, entry.target, entry.tiles.forward
            )
        context.entry, context.packs = entry, len(packs)
        context.save_for_backward(*problem.tensors(), *kept)
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        entry: _Entry = context.entry
        kernel, (problem, kept) = entry.kernel, entry.split(context.saved_tensors)
        gradients = _gradients_kind(problem)(problem, kernel.wanted, upstream, kept)
        with _torch.without_autocast():
            found = iter(kernel.backward.apply(gradients, (), entry.target, entry.tiles.backward))
        by_tensor = (next(found) if is_wanted else None for is_wanted in kernel.wanted)
        return None, *by_tensor, *[None] * context.packs


def _trained(tensors: Sequence[Tensor], key: str) -> list[Tensor]:
    return list(_BothWays.apply(ENTRIES[key], *tensors))


LIBRARY.define("trained(Tensor[] tensors, str key) -> Tensor[]")
LIBRARY.impl("trained", _trained, "CompositeImplicitAutograd")
HOMES["trained"] = __name__
