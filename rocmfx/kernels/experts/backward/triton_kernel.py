"""Our kernels for the gradients of experts: which they give, and the steps that they take.

The gradients of rows go through the forward's routed product, on transposed views of the weights.
`hidden.py` takes them back through the gating, and `banks.py` gives those of weights and biases.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rocmfx.kernels.base import Kernel, Tensors, Tile
from rocmfx.kernels.experts.backward import launching
from rocmfx.kernels.experts.backward.banks import WIDEST_ROW
from rocmfx.kernels.experts.backward.steps import Slots, Stretches, transposed
from rocmfx.kernels.experts.backward.tiles import parts, tiles
from rocmfx.kernels.experts.launching import gating_numbers
from rocmfx.kernels.experts.triton_kernel import TritonExperts, TritonRoutedLinear, with_packs
from rocmfx.problems import Problem
from rocmfx.problems.experts import Bank, Experts, RoutedLinear
from rocmfx.problems.experts_gradients import ExpertsGradients, RoutedLinearGradients
from rocmfx.problems.gradients import Gradients
from rocmfx.targets import Target

_WIDEST = WIDEST_ROW // 2  # the gradients of a gate and of up share a row
# With at least these, the products are nearly all of the time. On an H200, ours then only tie.
_MANY_ROWS, _WIDE = 512, 2048


class TritonExpertsBackward(Kernel[ExpertsGradients]):
    name = "triton.experts_backward"
    uses_matrix_unit = True

    def refusal(self, problem: ExpertsGradients, target: Target) -> str | None:
        reason = TritonExperts().refusal(problem.forward, target)
        return reason or _why_not(problem.forward.banks, problem.needs.banks)

    def why_not_by_default(self, problem: ExpertsGradients, target: Target) -> str | None:
        p, (experts, outer, inner) = problem.forward, problem.forward.down.sizes
        has_rival = p.is_grouped and target.warpgroups and p.x.dtype == torch.bfloat16
        each = p.ids.numel() // experts
        if has_rival and each >= _MANY_ROWS and outer * inner >= _WIDE * (outer + inner):
            sizes = f"{each} rows for each expert of {outer} by {inner}"
            return f"with {sizes}, PyTorch's own grouped GEMM for {target.name} is as fast"
        return None

    def tiles(self, problem: ExpertsGradients, target: Target) -> Sequence[Tile]:
        return tiles(problem.forward.ids.numel(), problem.forward.down.sizes[0], target)

    def apply(
        self, problem: ExpertsGradients, packs: Tensors, target: Target, tile: Tile
    ) -> Tensors:
        p, needs, count = problem.forward, problem.needs, 1 + problem.forward.has_up
        *firsts, down = with_packs(p.banks, problem.kept[count:])
        slots = Slots.sorted(p.live_ids(), down.sizes[0], p.wraps, target, tile)
        upstream = problem.upstream[0].to(p.x.dtype).contiguous()
        early_shares, late_shares = (p.shares, None) if p.shares_scale_input else (None, p.shares)
        needs_rows = needs.x or (needs.shares and p.shares_scale_input)
        needs_first = needs_rows or any(x.weight or x.bias for x in needs.banks[:-1])
        wanted = [needs_first, needs.down.weight, needs.shares and not p.shares_scale_input]
        first, hidden, sums = _through_down(p, down, upstream, problem.kept[:count], slots, wanted)

        # In this order, the widest rows are freed before the last bank's gradient is allocated.
        found: dict[str, Any] = {}
        done = [x for x in (hidden, sums) if x is not None]
        if first is not None:
            halves = first.chunk(2, 1) if p.up else [first]
            if needs_rows:
                rows = [slots.back_through(*each, gathers=False) for each in zip(firsts, halves)]
                found |= _of_inputs(p, needs, rows, slots)
                done += found.values()
            needs_x = any(x.weight for x in needs.banks[:-1])
            x = slots.rows(p.x, early_shares, after=done) if needs_x else None
            for name, bank, need, half in zip(("gate", "up"), p.banks, needs.banks, halves):
                found[name] = slots.of_bank(bank, need, half, x)
                done += [found[name].weight] * need.weight + [found[name].bias] * bool(need.bias)
        if needs.down.weight or needs.down.bias:
            scaled = slots.rows(upstream, late_shares, after=done)
            found["down"] = slots.of_bank(p.down, needs.down, scaled, hidden)
        if sums is not None:
            found["shares"] = _of_shares(sums, upstream, down.bias, slots)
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
        (bank,), experts, x = with_packs([p.bank], problem.kept), p.bank.sizes[0], p.x
        if p.ends is not None:
            if needs.x:
                back = RoutedLinear(upstream, Bank(transposed(bank, x.dtype)), ends=p.ends)
                (x,) = TritonRoutedLinear().apply(back, (), target, parts(tile)[0])
            stretches = Stretches(p.ends, experts, target, tile)
            found = stretches.of_bank(p.bank, needs.bank, upstream, p.x)
        else:
            slots = Slots.sorted(p.slot_ids(), experts, True, target, tile)
            upstream = slots.rows(upstream)
            if needs.x:
                x = slots.add_up(slots.back_through(bank, upstream, gathers=False))
            rows = slots.rows(p.x) if needs.bank.weight else None
            found = slots.of_bank(p.bank, needs.bank, upstream, rows)
        return _wanted(problem, replace(p, x=x, bank=found))


def _through_down(
    p: Experts, down: Bank, upstream: Tensor, kept: Tensors, slots: Slots, wanted: list[bool]
) -> list[Tensor | None]:
    """What `launching.gating_gradients` gives, with None for what is not `wanted`."""
    if not any(wanted):
        return [None] * len(wanted)
    # The hidden rows do not depend on their gradient, for which any rows will then do.
    only_hidden = wanted == [False, True, False]
    results = launching.gating_gradients(
        kept[0] if only_hidden else slots.back_through(down, upstream, gathers=True),
        kept=list(kept),
        wanted=wanted,
        shares=None if p.shares_scale_input else p.shares,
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


def _of_shares(sums: Tensor, upstream: Tensor, bias: Tensor | None, slots: Slots) -> Tensor:
    """For shares that scale the results: each result times its gradient. `sums` lack the bias."""
    sums = sums.view(slots.ids.shape)
    if bias is None:
        return sums
    if spare := -slots.experts % 8:  # Inductor would pad it, after a guard on the number of tokens
        bias = torch.nn.functional.pad(bias, (0, 0, 0, spare))
    is_live, by_expert = slots.is_live(), upstream @ bias.to(upstream.dtype).T
    experts = torch.where(is_live, slots.ids % slots.experts, 0).long()
    return torch.where(is_live, sums + by_expert.gather(1, experts), 0)


def _of_inputs(p: Experts, needs: Any, rows: Sequence[Tensor], slots: Slots) -> dict[str, Tensor]:
    """The gradients of the tokens and of shares that scale them, from each first bank's `rows`."""
    found = {}
    if needs.x:
        shares = p.shares if p.shares_scale_input else None
        first, *others = (slots.add_up(x, shares, is_wide=len(rows) > 1) for x in rows)
        found["x"] = sum(others, first).to(p.x.dtype)
    if needs.shares and p.shares_scale_input:
        shape, x = (*p.ids.shape, p.x.shape[1]), p.x[:, None].float()
        first, *others = ((each.view(shape) * x).sum(2) for each in rows)
        found["shares"] = torch.where(slots.is_live(), sum(others, first), 0)
    return found


def _wanted(problem: Gradients[Any], found: Problem) -> Tensors:
    """`found` is the forward problem, with a gradient in place of each wanted tensor."""
    triples = zip(found.tensors(), problem.forward.tensors(), problem.wanted, strict=True)
    return tuple(gradient.to(x.dtype) for gradient, x, is_wanted in triples if is_wanted)


def _why_not(banks: Sequence[Bank], needs: Sequence[Any]) -> str | None:
    for bank, need in zip(banks, needs):
        if bank.bits < 16 and (need.weight or need.scales):
            return f"it gives no gradients of {bank.bits}-bit weights or their scales: freeze them"
        if max(bank.sizes[1:]) > _WIDEST:
            return f"a weight's shape, {list(bank.sizes)}, has a width over {_WIDEST}"
    return None
