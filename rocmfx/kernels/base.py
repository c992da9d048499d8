"""What every kernel provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic

import torch
from torch import Tensor

from rocmfx import _triton
from rocmfx.problems import HALVES, P
from rocmfx.problems import dtype_name as dtype_name
from rocmfx.targets import Target

Tile = tuple[int, ...]
"""A kernel's tunable numbers, as a NamedTuple. `()` asks its launcher to pick on each call."""

Tensors = tuple[Tensor, ...]


class Kernel(ABC, Generic[P]):
    """One way to solve a kind of problem. Is it legal, does it pay, and how is it called."""

    name: ClassVar[str]
    """Provider, dot, name: what reports show."""

    aiter_functions: ClassVar[tuple[str, ...]] = ()
    """Dotted paths inside aiter that must exist, such as `"hipb_mm"`."""

    needs_static_sizes: ClassVar[bool] = False
    """It wins at some sizes and loses at others, so only `"force"` gives it symbolic ones."""

    @property
    def provider(self) -> str:
        return self.name.partition(".")[0]

    def is_for(self, problem: P, target: Target) -> bool:
        """False where nobody would expect this kernel, so that reports do not list its refusal."""
        return True

    def hands_back(self, problem: P) -> bool:
        """Whether, on each call, it gives sizes that are too large for it to the vendor's library.

        Then it is worth having for symbolic sizes even if those of the first call are large.
        """
        return False

    def follows_sizes(self, problem: P) -> bool:
        """Whether `apply`, traced with these symbolic sizes, suits each call's own sizes.

        If not, measuring has it applied anew on each call.
        """
        return True

    @abstractmethod
    def refusal(self, problem: P, target: Target) -> str | None:
        """Why this kernel cannot solve `problem` on `target`; None if it can.

        Sizes may be symbolic. Comparing one adds a guard, which is safe but may cost a recompile.
        """

    def doubt(self, problem: P, target: Target) -> str | None:
        """Why this may run only once `select="measure"` has checked it on the GPU; usually None."""
        return None

    def drawback(self, problem: P, target: Target) -> str | None:
        """Why, by fixed rules, this would not beat Inductor; None if it should.

        Only `select="heuristic"` asks. Sizes are concrete.
        """
        return None

    def futility(self, problem: P, target: Target) -> str | None:
        """Why this is so sure to lose that timing it would only cost compile time; usually None.

        Both `"heuristic"` and `"measure"` ask. Sizes are concrete.
        """
        return None

    def tiles(self, problem: P, target: Target) -> Sequence[Tile]:
        """The few tiles worth timing. The first is the default. Sizes are concrete."""
        return [()]

    def tiles_to_time(self, problem: P, target: Target, device: torch.device) -> Sequence[Tile]:
        """`tiles`, and any that only the GPU itself can list."""
        return self.tiles(problem, target)

    def pack(self, problem: P, target: Target) -> Tensors:
        """Copies derived from weights alone, in plain PyTorch or opaque ops.

        They are computed outside the graph, and again whenever a weight changes.
        """
        return ()

    @abstractmethod
    def apply(self, problem: P, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        """Solve the problem with PyTorch ops and opaque ops, without changing any input.

        This is traced into the graph, where equal calls on equal inputs are made once. `tile`
        is `()` when sizes are symbolic.
        """


@dataclass(frozen=True)
class Operation(Generic[P]):
    """A kind of problem with everything that solves it."""

    problem: type[P]
    reference: Callable[[P], Tensors]
    """Plain PyTorch, in the precision of the problem's tensors."""
    kernels: Sequence[Kernel[P]]
    """Within one provider, in order of preference."""
    examples: Callable[[torch.device], Iterable[P]]
    """Random problems that between them reach every kernel and each row of its tile table."""


def why_not_half(dtype: torch.dtype) -> str | None:
    if dtype in HALVES:
        return None
    mend = ": cast the model to bf16 or fp16, or use autocast" if dtype == torch.float32 else ""
    return f"the dtype is {dtype_name(dtype)}, not bf16 or fp16{mend}"


def why_not_gpu(target: Target) -> str | None:
    """The limit that all our Triton and Gluon kernels share."""
    if target.vendor == "cpu":
        return 'the tensors are not on a GPU: move the model, or try emulate="gfx942"'
    if target.vendor == "nvidia" and target.capability < 80:
        return f"{target.name} is older than sm_80, the first that Triton supports"
    return None


def why_no_matrix_product(target: Target) -> str | None:
    """The limit of GEMMs that use `tl.dot` on fp16 or bf16."""
    if target.name == "gfx1250" and _triton.VERSION < (3, 8):
        return "Triton before 3.8 has no 16-bit matrix product for gfx1250: update Triton"
    return None
