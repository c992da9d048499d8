"""The steps of which the gradients of experts are made, on banks and on sorted slots."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rocmfx import strided
from rocmfx.kernels.base import Tile
from rocmfx.kernels.experts import reference
from rocmfx.kernels.experts.backward import launching
from rocmfx.kernels.experts.backward.tiles import parts
from rocmfx.problems.experts import Bank
from rocmfx.targets import Target


def transposed(bank: Bank, dtype: torch.dtype) -> Tensor:
    """`[E, K, N]` in 16 bits. Codes are decoded into a copy, as their blocks run the other way."""
    return reference.decoded(bank, dtype).mT


@dataclass(frozen=True)
class Stretches:
    """Where each expert's rows end, among rows that are sorted."""

    ends: Tensor
    experts: int
    target: Target
    tile: Tile

    def of_bank(self, bank: Bank, needs: Any, upstream: Tensor, x: Tensor | None) -> Bank:
        """The bank with a gradient in place of each tensor that `needs` one.

        `x` is its sorted inputs, and `upstream` the gradient of its sorted outputs.
        """
        where = self.ends, self.experts
        if needs.bias:
            assert bank.bias is not None
            bias = launching.bias_gradient(upstream, *where, bank.bias.dtype, self.target.key)
            bank = replace(bank, bias=bias)
        if not needs.weight:
            return bank
        assert x is not None
        order = strided.axis_order(bank.weight)
        is_along_k = order.index(2) > order.index(1)
        left, right = (upstream, x) if is_along_k else (x, upstream)
        found = launching.weight_gradient(left, right, *where, self.target.key, parts(self.tile)[1])
        return replace(bank, weight=found if is_along_k else found.mT)


@dataclass(frozen=True)
class Slots(Stretches):
    """The slots in the order of their experts, and the steps that go into and out of that order."""

    order: Tensor
    ids: Tensor
    wraps: bool

    @staticmethod
    def sorted(ids: Tensor, experts: int, wraps: bool, target: Target, tile: Tile) -> "Slots":
        order, ends = launching.sort(ids, experts, wraps, target.key)
        return Slots(ends, experts, target, tile, order, ids, wraps)

    def is_live(self) -> Tensor:
        return (self.ids >= (-self.experts if self.wraps else 0)) & (self.ids < self.experts)

    def rows(self, x: Tensor, shares: Tensor | None = None, after: Sequence[Tensor] = ()) -> Tensor:
        """Each slot's row times its share, sorted. `x` has one for each token, or for each slot."""
        return launching.sort_rows(x, self.order, self.ends, shares, self.target.key, list(after))

    def back_through(self, bank: Bank, upstream: Tensor, gathers: bool) -> Tensor:
        """The gradient of the bank's inputs. `launching.product` says in which order."""
        weight, tile = transposed(bank, upstream.dtype), parts(self.tile)[0]
        where = self.order, self.ends
        return launching.product(upstream, weight, *where, gathers, self.target.key, tile)

    def add_up(self, rows: Tensor, shares: Tensor | None = None, is_wide: bool = False) -> Tensor:
        """The sum of each token's rows, times their shares."""
        key = self.target.key
        return launching.add_up(rows, self.ids, is_wide, shares, self.experts, self.wraps, key)
