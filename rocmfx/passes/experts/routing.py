"""What the spellings of experts have to say of how rows reach their experts, and come back."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torch.fx import Node

from rocmfx.passes.base import NearMiss
from rocmfx.passes.experts import rows
from rocmfx.passes.experts.products import Product
from rocmfx.passes.nodes import name_of, value
from rocmfx.passes.reading import same


@dataclass(frozen=True)
class Shares:
    """The router's weights, a number for each slot in the order of the tokens."""

    node: Node
    finish: Callable[[Tensor], Tensor] = lambda shares: shares
    """What the graph goes on to do with them, as `[T, k]`."""


class Routing(ABC):
    """Made from the second product. Its methods raise `NearMiss` for what does not fit."""

    ids: Node
    """One for each slot that counts, in the order of the tokens."""
    wraps = False
    mask: Node | None = None
    """With `mask_drops`, as in `problems.experts.Experts`."""
    mask_drops = True

    def __init__(self, last: Product) -> None:
        self.last, self.experts = last, last.weight.sizes[0]
        self.exact = rows.as_exact_as(last.dtype)

    def skip(self, node: Node) -> Node:
        """Back past the nodes that change no row of a slot that has an expert."""
        return rows.source(node, self.exact)

    @abstractmethod
    def agrees_with(self, product: Product) -> bool:
        """Whether this product, of the same spelling, gives each row to the same expert."""

    @abstractmethod
    def bias(self, added: Node, total: Node) -> Node | None:
        """The `[E, N]` from which each row of `total` gets its expert's, if `added` is that."""

    @abstractmethod
    def shares(self, factor: Node, is_input: bool) -> Shares:
        """`factor` has a number for each row that it multiplies, before the experts or after."""

    @abstractmethod
    def tokens(self, first: Product, node: Node, k: int) -> Node:
        """The tokens of which `node`, the first product's input, holds a row for each slot."""

    @abstractmethod
    def choices(self, total: Node, node: Node) -> int:
        """k, provided that `total` adds up each token's rows of `node`."""

    def step(self, before: Node, node: Node) -> None:
        """Read a step of this spelling's own, between the second product and the sum."""
        raise NearMiss(f"its results pass through {name_of(node)}, which no kernel applies")

    def check(self, biases: list[Node | None], is_input_scaled: bool, keeps_zero: bool) -> None:
        """The last word, once all else is read. `keeps_zero` is said of the gating."""
        return

    def looked_up_bias(self, added: Node, total: Node) -> tuple[Node, Node] | None:
        """The table and the ids, if `added` is `table[ids]` and does not broadcast."""
        found = rows.looked_up(rows.source(added, self.exact))
        is_whole = found and rows.equal(rows.count(added), rows.count(total))
        is_table = found and same(value(found[0]).shape[:-1], [self.experts])
        return found if is_whole and is_table else None
