"""Our kernels for the gradients of experts: which they give, and the steps that they take.

The gradients of rows go through the forward's routed product, on transposed views of the weights.
`hidden.py` takes them back through the gating, and `banks.py` gives those of weights and biases.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rocmfx import strided
from rocmfx.kernels.base import Kernel, Tensors, Tile
from rocmfx.kernels.experts import reference
from rocmfx.kernels.experts.backward import launching
from rocmfx.kernels.experts.backward.banks import WIDEST_ROW
from rocmfx.kernels.experts.backward.tiles import parts, tiles
from rocmfx.kernels.experts.launching import gating_numbers
from rocmfx.kernels.experts.triton_kernel import TritonExperts, TritonRoutedLinear, why_not_trained
from rocmfx.problems.experts import Bank, Experts, RoutedLinear
from rocmfx.problems.experts_gradients import ExpertsGradients, RoutedLinearGradients
from rocmfx.targets import Target

_WIDEST = WIDEST_ROW // 2  # the gradients of a gate and of up share a row


class TritonExpertsBackward(Kernel[ExpertsGradients]):
    name = "triton.experts_backward"
    uses_matrix_unit = True

    def refusal(self, problem: ExpertsGradients, target: Target) -> str | None:
        forward = problem.forward
        reason = TritonExperts().refusal(forward, target)
        return reason or _why_not(forward.banks, problem.needs.banks)

    def tiles(self, problem: ExpertsGradients, target: Target) -> Sequence[Tile]:
        return tiles(problem.forward.ids.numel(), problem.forward.down.sizes[0], target)

    def apply(
        self, problem: ExpertsGradients, packs: Tensors, target: Target, tile: Tile
    ) -> Tensors:
        p, needs = problem.forward, problem.needs
        slots = _Slots.sorted(p.live_ids(), p.down.sizes[0], p.wraps, target, tile)
        upstream = problem.upstream[0].to(p.x.dtype).contiguous()
        before, after = (p.shares, None) if p.shares_scale_input else (None, p.shares)
        needs_rows = needs.x or (needs.shares and before is not None)
        needs_first = [x.weight or x.bias for x in needs.banks[:-1]]
        wanted = [
            needs_rows or any(needs_first),
            needs.down.weight,
            needs.shares and not p.shares_scale_input,
        ]
        first, hidden, sums = _through_down(problem, upstream, after, slots, wanted)

        found: dict[str, Any] = {}
        if needs.down.weight or needs.down.bias:
            found["down"] = slots.bank(p.down, needs.down, slots.rows(upstream, after), hidden)
        if sums is not None:
            found["shares"] = _of_shares(sums, upstream, p.down.bias, slots)
        if first is not None:
            halves = first.chunk(2, 1) if p.up else [first]
            if needs_rows:
                found |= _of_rows(problem, halves, slots)
            x = slots.rows(p.x, before) if any(x.weight for x in needs.banks[:-1]) else None
            for name, half in zip(("gate", "up"), halves):
                found[name] = slots.bank(getattr(p, name), getattr(needs, name), half, x)
        return _wanted(problem, replace(p, **found))


class TritonRoutedLinearBackward(Kernel[RoutedLinearGradients]):
    name = "triton.routed_linear_backward"
    uses_matrix_unit = True

    def refusal(self, problem: RoutedLinearGradients, target: Target) -> str | None:
        reason = TritonRoutedLinear().refusal(problem.forward, target)
        return reason or _why_not([problem.forward.bank], [problem.needs.bank])

    def why_not_by_default(self, problem: RoutedLinearGradients, target: Target) -> str | None:
        return TritonRoutedLinear().why_not_by_default(problem.forward, target)

    def tiles(self, problem: RoutedLinearGradients, target: Target) -> Sequence[Tile]:
        return tiles(problem.forward.slots, problem.forward.bank.sizes[0], target)

    def apply(
        self, problem: RoutedLinearGradients, packs: Tensors, target: Target, tile: Tile
    ) -> Tensors:
        p, needs, upstream = problem.forward, problem.needs, problem.upstream[0].contiguous()
        experts, x = p.bank.sizes[0], p.x
        if p.ids is None:
            assert p.ends is not None
            if needs.x:
                back = RoutedLinear(upstream, Bank(_transposed(p.bank, x.dtype)), ends=p.ends)
                (x,) = TritonRoutedLinear().apply(back, (), target, parts(tile)[0])
            bank = _Stretches(p.ends, experts, target, tile).bank(p.bank, needs.bank, upstream, p.x)
        else:
            slots = _Slots.sorted(p.ids, experts, True, target, tile)
            upstream = upstream[slots.order]
            if needs.x:
                x = slots.add_up(slots.product(upstream, p.bank, gathers=False))
            rows = slots.rows(p.x) if needs.bank.weight else None
            bank = slots.bank(p.bank, needs.bank, upstream, rows)
        return _wanted(problem, replace(p, x=x, bank=bank))


@dataclass(frozen=True)
class _Stretches:
    """Where each expert's rows end, among rows that are sorted."""

    ends: Tensor
    experts: int
    target: Target
    tile: Tile

    def bank(self, bank: Bank, needs: Any, upstream: Tensor, x: Tensor | None) -> Bank:
        """The bank with a gradient in place of each tensor that `needs` one."""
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
class _Slots(_Stretches):
    """The slots in the order of their experts, and the steps that go into and out of that order."""

    order: Tensor
    ids: Tensor
    wraps: bool

    @staticmethod
    def sorted(ids: Tensor, experts: int, wraps: bool, target: Target, tile: Tile) -> "_Slots":
        order, ends = launching.sort(ids, experts, wraps, target.key)
        return _Slots(ends, experts, target, tile, order, ids, wraps)

    def rows(self, tokens: Tensor, shares: Tensor | None = None) -> Tensor:
        """Each slot's token, times its share, sorted."""
        rows = tokens[self.order // self.ids.shape[1]]
        return (
            rows if shares is None else (rows * shares.flatten()[self.order, None]).to(rows.dtype)
        )

    def product(self, rows: Tensor, bank: Bank, gathers: bool) -> Tensor:
        """The gradient of the bank's inputs, from that of its outputs."""
        weight, tile = _transposed(bank, rows.dtype), parts(self.tile)[0]
        return launching.product(
            rows, weight, self.order, self.ends, gathers, self.target.key, tile
        )

    def add_up(self, rows: Tensor, shares: Tensor | None = None, is_wide: bool = False) -> Tensor:
        key = self.target.key
        return launching.add_up(rows, self.ids, is_wide, shares, self.experts, self.wraps, key)

    def is_live(self) -> Tensor:
        return (self.ids >= (-self.experts if self.wraps else 0)) & (self.ids < self.experts)


def _through_down(
    problem: ExpertsGradients,
    upstream: Tensor,
    shares: Tensor | None,
    slots: _Slots,
    wanted: list[bool],
) -> list[Tensor | None]:
    """What `launching.gating_gradients` gives, with None for what is not `wanted`."""
    p = problem.forward
    if not any(wanted):
        return [None] * len(wanted)
    # The hidden rows do not depend on their gradient, for which any rows will then do.
    needs_gradient = wanted[0] or wanted[2]
    results = launching.gating_gradients(
        slots.product(upstream, p.down, gathers=True) if needs_gradient else problem.kept[0],
        kept=list(problem.kept),
        wanted=wanted,
        shares=shares,
        order=slots.order,
        ends=slots.ends,
        activation=p.gating.activation,
        numbers=gating_numbers(p.gating),
        interleaved=p.gating.interleaved,
        gate_half=p.gate_half or 0,
        target=slots.target.key,
    )
    each = iter(results)
    return [next(each) if is_wanted else None for is_wanted in wanted]


def _of_shares(sums: Tensor, upstream: Tensor, bias: Tensor | None, slots: _Slots) -> Tensor:
    """For shares that scale the results: each result times its gradient. `sums` lack the bias."""
    sums, is_live = sums.view(slots.ids.shape), slots.is_live()
    if bias is not None:
        biases = bias[torch.where(is_live, slots.ids, 0)]
        sums = sums + (upstream[:, None].float() * biases.float()).sum(2)
    return torch.where(is_live, sums, 0)


def _of_rows(problem: ExpertsGradients, halves: Sequence[Tensor], slots: _Slots) -> dict[str, Any]:
    """The gradients of the tokens, and of shares that scale those."""
    p, needs, found = problem.forward, problem.needs, {}
    rows = [slots.product(x, bank, gathers=False) for x, bank in zip(halves, p.banks)]
    if needs.x:
        shares = p.shares if p.shares_scale_input else None
        first, *others = (slots.add_up(x, shares, is_wide=len(rows) > 1) for x in rows)
        found["x"] = sum(others, first)
    if needs.shares and p.shares_scale_input:
        shape, x = (*p.ids.shape, p.x.shape[1]), p.x[:, None].float()
        first, *others = ((each.view(shape).float() * x).sum(2) for each in rows)
        found["shares"] = torch.where(slots.is_live(), sum(others, first), 0)
    return found


def _transposed(bank: Bank, dtype: torch.dtype) -> Tensor:
    """`[E, K, N]` in 16 bits. Codes are decoded into a copy, as their blocks run the other way."""
    return reference.decoded(bank, dtype).mT


def _wanted(
    problem: ExpertsGradients | RoutedLinearGradients, found: Experts | RoutedLinear
) -> Tensors:
    """`found` is the forward problem, with a gradient in place of each wanted tensor."""
    triples = zip(found.tensors(), problem.forward.tensors(), problem.wanted, strict=True)
    return tuple(gradient.to(x.dtype) for gradient, x, is_wanted in triples if is_wanted)


def _why_not(banks: Sequence[Bank], needs: Sequence[Any]) -> str | None:
    for bank, need in zip(banks, needs):
        if bank.bits < 16 and (need.weight or need.scales):
            return f"it gives no gradients of {bank.bits}-bit codes or their scales: freeze them"
        if max(bank.sizes[1:]) > _WIDEST:
            return f"a weight's shape, {list(bank.sizes)}, has a width over {_WIDEST}"
    return why_not_trained(banks)
