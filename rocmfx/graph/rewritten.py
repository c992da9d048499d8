"""A graph after the passes, and how it becomes a function of the arguments of Dynamo's graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from rocmfx import _torch
from rocmfx._torch import shards
from rocmfx.runtime import packs
from rocmfx.runtime.packs import Recipe

Compiled = Callable[..., Any]


@dataclass(frozen=True)
class Chain:
    """A recipe's steps: from the graph's inputs to a site's weights, and from those to packs."""

    first: GraphModule
    last: GraphModule

    def __call__(self, *sources: Tensor) -> tuple[Tensor, ...]:
        return self.last(*self.first(*sources))


@dataclass(frozen=True)
class Wiring:
    """Where a rewritten graph's inputs come from. Positions count those that `boundary` gives."""

    boundary: shards.Boundary
    kept: tuple[int, ...]
    """The inputs that the graph still takes. Its packs follow them."""
    recipes: tuple[tuple[Recipe, tuple[int, ...]], ...]
    """Each with the positions of its weights."""

    def around(
        self,
        compiled: Compiled,
        example: Sequence[Any],
        pack_limit: float,
        retire: Callable[[], bool] | None = None,
    ) -> Compiled:
        """`compiled` as a function of Dynamo's arguments, of which `example` is one call's."""
        if not self.recipes:
            return self.boundary.around(compiled)
        look_up = packs.Lookup(self.recipes, self.boundary.inputs(example), pack_limit, retire)
        pick = _torch.picker(self.kept)
        return self.boundary.around(lambda *args: compiled(*pick(args), *look_up(args)))


@dataclass(frozen=True)
class Rewritten:
    module: GraphModule
    wiring: Wiring
    packed: tuple[Tensor, ...]
    """The packs, as fake tensors."""
    may_repeat: bool
    """Whether a call that failed can be made again: it writes to no input, and needs no rank."""

    def examples(self, inputs: Sequence[Any]) -> list[Any]:
        """What to compile `module` for, given the arguments of Dynamo's graph."""
        values = self.wiring.boundary.inputs(inputs)
        return [*(values[position] for position in self.wiring.kept), *self.packed]
