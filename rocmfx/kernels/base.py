"""What every kernel provides."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic

import torch
from torch import Tensor

from rocmfx import _triton, accuracy
from rocmfx.kernels.gate_rules import GateRules
from rocmfx.problems import HALVES, P
from rocmfx.problems import dtype_name as dtype_name
from rocmfx.targets import Target

Tile = tuple[int, ...]
"""A kernel's tunable numbers, as a NamedTuple. `()` asks its launcher to pick on each call."""

Tensors = tuple[Tensor, ...]


class DynamicSizes(enum.Enum):
    """What a kernel does when one graph serves calls of many sizes."""

    ADAPTS = enum.auto()
    """It suits each call's own sizes."""
    LARGE_GO_TO_VENDOR = enum.auto()
    """It gives large calls to the vendor's library, so a large first call does not rule it out."""
    KEEPS_FIRST_TILE = enum.auto()
    """`apply` settles on a tile as it is traced, so measuring has it applied anew on each call."""
    UNSUITED = enum.auto()
    """It wins at some sizes and loses at others, so only `select="force"` takes it."""


class Kernel(ABC, Generic[P]):
    """One way to solve a kind of problem. Only `name`, `refusal` and `apply` are required.

    `refusal` says what is legal, and every value of `select` obeys it. Three `why_` methods
    only advise against it, each a different set of values:

        method               "measure"   "heuristic"   "force"
        why_unverified                   obeys         obeys
        why_not_timed        obeys       obeys
        why_not_by_default               obeys
    """

    name: ClassVar[str]
    """Provider, dot, name: what reports show."""

    aiter_functions: ClassVar[tuple[str, ...]] = ()
    """Dotted paths inside aiter that must exist, such as `"hipb_mm"`."""

    uses_matrix_unit: ClassVar[bool] = False
    """The tests then look for matrix instructions in its AMD machine code."""

    stands_in_for_inductor: ClassVar[bool] = False
    """It makes a change that saves memory, and that Inductor would make if rocmfx let it.

    So it is also taken where there is no memory to measure, or where it loses only at small sizes.
    """

    is_differentiable: ClassVar[bool] = False
    """`apply` is plain PyTorch, so autograd gives its gradients without a backward kernel."""

    parts: ClassVar[frozenset[str]] = frozenset()
    """The names in `Problem.parts` that `apply` computes. It is never offered any other."""

    yardstick: ClassVar[str] = ""
    """The name of a kernel that gives the parts a launch of ours. Joining them has to beat it."""

    @property
    def provider(self) -> str:
        return self.name.partition(".")[0]

    @abstractmethod
    def refusal(self, problem: P, target: Target) -> str | None:
        """Why this kernel cannot solve `problem` on `target`; None if it can.

        Sizes may be symbolic. Comparing one adds a guard, which is safe but may cost a recompile.
        """

    def why_illegal(self, problem: P, target: Target) -> str | None:
        """`refusal`, after that of any part which this kernel does not know."""
        if unknown := sorted(problem.parts() - self.parts):
            return f"it cannot include the {' or the '.join(unknown)}"
        return self.refusal(problem, target)

    def is_relevant(self, problem: P, target: Target) -> bool:
        """False where nobody would expect this kernel, so that reports do not list its refusal."""
        return True

    def why_unverified(self, problem: P, target: Target) -> str | None:
        """Why this may run only after a check on the user's GPU. Sizes are concrete."""
        return None

    def why_not_timed(self, problem: P, target: Target) -> str | None:
        """Why this is so sure to lose that timing it would waste time. Sizes are concrete."""
        return None

    def why_not_by_default(self, problem: P, target: Target) -> str | None:
        """Why fixed rules do not expect this to beat Inductor. Sizes are concrete."""
        return None

    def why_by_default(self, problem: P, target: Target) -> str:
        """The rule that it meets, with its numbers, where `why_not_by_default` has no objection."""
        first, *others = problem.tensors()
        operands = first, *sorted(others, key=Tensor.numel)[-1:]
        shapes = " and ".join(f"{dtype_name(x.dtype)}{list(x.shape)}" for x in operands)
        return f"it is the first kernel whose rules expect a gain on {shapes}"

    def dynamic_sizes(self, problem: P) -> DynamicSizes:
        """How it copes with the sizes of `problem` that are symbolic."""
        return DynamicSizes.ADAPTS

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

    def why_not_trained(self, problem: P, target: Target) -> str | None:
        """Why it cannot be the forward kernel of a site that needs gradients; None if it can."""
        return None if self.is_differentiable else "it needs gradients, and has no backward"

    def apply_keeping(
        self, problem: P, wanted: tuple[bool, ...], packs: Tensors, target: Target, tile: Tile
    ) -> tuple[Tensors, Tensors]:
        """`apply`, and the `kept` of its operation's `Gradients`, which also has `wanted`."""
        return self.apply(problem, packs, target, tile), ()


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
    gate: GateRules[P] = field(default_factory=GateRules)
    comparisons: Sequence[accuracy.Comparison] = ()
    """How the first results are compared with the truth. The rest are compared by their dtypes."""
    backward: "Operation[Any] | None" = None
    """The operation of its `Gradients`, if it trains."""

    def __post_init__(self) -> None:
        vars(self)["_first_kernels"] = list(self.kernels)

    @property
    def is_extended(self) -> bool:
        """Whether its list of kernels has been changed since it was made."""
        return list(self.kernels) != vars(self)["_first_kernels"]

    def expected(self, problem: P) -> list[accuracy.Expected]:
        """What each result of a kernel has to be near, going by the reference."""
        plain, precise = self.reference(problem), self.reference(problem.map(accuracy.widened))
        return accuracy.expectations(plain, precise, self.comparisons)


def why_not_half(dtype: torch.dtype) -> str | None:
    return None if dtype in HALVES else f"the dtype is {dtype_name(dtype)}, not bf16 or fp16"


def why_not_gpu(target: Target) -> str | None:
    """The limit that all our Triton and Gluon kernels share."""
    if target.vendor == "cpu":
        return 'the tensors are not on a GPU: move the model, or try emulate="gfx942"'
    if target.vendor == "nvidia" and target.capability < 80:
        return f"{target.name} is older than sm_80, the first that Triton supports"
    oldest = max(_triton.OLDEST, target.oldest_triton)
    return _triton.why_older_than(oldest, f"a kernel for {target.name}")


def why_no_gluon() -> str | None:
    """The limit of all our Gluon kernels."""
    return _triton.why_older_than(_triton.OLDEST_GLUON, "a Gluon kernel")


def why_no_matrix_product(target: Target) -> str | None:
    """The limit of kernels that multiply fp16 or bf16 on the matrix unit."""
    return _triton.why_older_than(target.matrix_triton, f"a 16-bit matrix product on {target.name}")
