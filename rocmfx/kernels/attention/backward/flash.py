"""The host side that our backward kernels share: the op of one sweep, and the order of the work.

Every kernel computes `problems.attention.AttentionGradients` for whatever the forward takes, but
pages. The weights are computed again from the log-sum-exp, and never stored. They and the scores'
gradients are rounded to Q's dtype for their products, and all sums are fp32. Tiles that the masks
hide are not read.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from rocmfx import _torch, strided
from rocmfx.kernels import base
from rocmfx.kernels.attention import rules, summary
from rocmfx.kernels.attention.backward import bias, notes, routes
from rocmfx.kernels.attention.backward.plan import K, Plan, Q, Request, V, make_plan
from rocmfx.kernels.attention.backward.tiles import Sweeping, Tiles
from rocmfx.kernels.attention.views import View, broadcast_view, geometry, view
from rocmfx.kernels.base import Kernel, Tensors
from rocmfx.kernels.ops import launcher
from rocmfx.problems.attention import AttentionGradients
from rocmfx.targets import Target


class Arguments(NamedTuple):
    """What every kernel takes. From `own` to `summary`, they are `views.View`s or several."""

    own: tuple[View, View]  # Q and `upstream`, or K and V
    other: tuple[View, View]
    noted: View
    terms: Any
    factor: View
    summary: View
    sizes: tuple[int, ...]
    scale: float
    softcap: float


Start = Callable[[Plan, list[Tensor], Arguments], None]
"""Fills the gradients."""


def _allocate(
    operands: list[Tensor],
    wanted: list[int],
    heads_inner: list[bool],
    dtype: torch.dtype,
    *rest: Any,
) -> list[Tensor]:
    def like(operand: Tensor, is_inner: bool) -> Tensor:
        strides = strided.dense_strides(operand.shape, (0, 2, 1, 3) if is_inner else range(4))
        return operand.new_empty_strided(operand.shape, strides, dtype=dtype)

    return [like(operands[index], is_inner) for index, is_inner in zip(wanted, heads_inner)]


def sweep_op(name: str, start: Start) -> Callable[..., list[Tensor]]:
    """Register the op `rocmfx::name`, whose kernel `start` launches."""

    @launcher(name, _allocate)
    def sweep(
        operands: list[Tensor],
        wanted: list[int],
        heads_inner: list[bool],
        dtype: torch.dtype,
        noted: Tensor,
        terms: list[Tensor],
        edits: list[int],
        numbers: list[float],
        factor: Tensor | None,
        route: Tensor | None,
        scale: float | None,
        softcap: float | None,
        causal: bool,
        target: str,
        tile: list[int],
    ) -> list[Tensor]:
        """The operands are Q, K, V and `upstream`. Q's gradient is not multiplied by `factor`."""
        gradients = _allocate(operands, wanted, heads_inner, dtype)
        if not all(x.numel() for x in operands):
            return [x.zero_() for x in gradients]
        request = Request(
            operands=tuple(map(geometry, (*operands, *gradients))),
            terms=tuple(map(geometry, terms)),
            edits=tuple(edits),
            numbers=tuple(numbers),
            capped=softcap is not None,
            causal=causal,
            wanted=tuple(wanted),
            target=target,
            tile=tuple(tile),
        )
        plan, (q, k, v, upstream) = make_plan(request), map(view, operands)
        arguments = Arguments(
            own=(q, upstream) if Q in wanted else (k, v),
            other=(k, v) if Q in wanted else (q, upstream),
            noted=view(noted),
            terms=tuple(map(broadcast_view, terms)),
            factor=broadcast_view(factor),
            summary=summary.summary_view(route, plan.steps),
            sizes=plan.sizes,
            scale=operands[Q].shape[3] ** -0.5 if scale is None else scale,
            softcap=softcap or 0.0,
        )
        start(plan, gradients, arguments)
        return gradients

    return sweep


class FlashBackward(Kernel[AttentionGradients]):
    """Subclasses give the op, the tiles and any limits of their own."""

    op: ClassVar[Callable[..., list[Tensor]]]
    uses_matrix_unit = True

    def refusal(self, problem: AttentionGradients, target: Target) -> str | None:
        reason = base.why_not_gpu(target) or rules.why_illegal(problem.forward)
        return (
            reason or rules.why_no_backward(problem.forward) or base.why_no_matrix_product(target)
        )

    def why_not_by_default(self, problem: AttentionGradients, target: Target) -> str | None:
        return rules.why_no_gain_in_training(problem.forward, target)

    def why_by_default(self, problem: AttentionGradients, target: Target) -> str:
        return rules.why_large_enough(problem.forward, target.flash_sdpa)

    @abstractmethod
    def tiles(self, problem: AttentionGradients, target: Target) -> Sequence[Tiles]:
        """Lengths may be symbolic here: `apply` needs tiles to summarise the masks by."""

    def apply(
        self, problem: AttentionGradients, packs: Tensors, target: Target, tile: base.Tile
    ) -> Tensors:
        p, needs, (out, log_sums) = problem.forward, problem.needs, problem.kept
        tiles = Tiles(*tile) if tile else self.tiles(problem, target)[0]
        upstream = _with_whole_rows(problem.upstream[0], out)
        noted = notes.take(out, upstream, log_sums)
        operands = [p.q, p.k, p.v, upstream]

        def sweep(wanted: list[int], shape: Sweeping, dtype: torch.dtype) -> dict[int, Tensor]:
            summarise = summary.of_problem if Q in wanted else routes.by_key
            is_long = bool(p.terms) and not _torch.surely(p.n_keys <= 2 * tiles.by_query.other)
            gradients = type(self).op(
                operands,
                wanted=wanted,
                heads_inner=[_has_heads_inner(operands[index]) for index in wanted],
                dtype=dtype,
                noted=noted,
                terms=p.masks(),
                edits=[int(term.edit) for term in p.terms],
                numbers=[term.number for term in p.terms],
                factor=p.factor,
                route=summarise(p, shape.own, shape.other) if is_long else None,
                scale=p.scale,
                softcap=p.softcap,
                causal=p.causal,
                target=target.key,
                tile=list(shape),
            )
            return dict(zip(wanted, gradients))

        found: dict[int, Tensor] = {}
        if needs.q or needs.factor:
            found |= sweep([Q], tiles.by_query, p.q.dtype if p.factor is None else torch.float32)
        by_key = [index for index, is_wanted in ((K, needs.k), (V, needs.v)) if is_wanted]
        for wanted in [[index] for index in by_key] if tiles.apart else [by_key] * bool(by_key):
            found |= sweep(wanted, tiles.by_key, p.k.dtype)

        gradients = [found[index] for index in by_key]
        if needs.q:
            gradients.insert(
                0, found[Q] if p.factor is None else (found[Q] * p.factor).to(p.q.dtype)
            )
        if p.factor is not None and needs.factor:
            gradients.append(notes.summed_like(found[Q] * p.q, p.factor))
        for index, term in enumerate(needs.terms):
            if term.tensor:
                gradients.append(bias.gradient(p, index, upstream, noted, target))
        if p.sinks is not None and needs.sinks:
            gradients.append(notes.gradient_of_sinks(p.sinks, noted, p.q.shape[2]))
        return tuple(gradients)


def _has_heads_inner(tensor: Tensor) -> bool:
    order = strided.axis_order(tensor)
    return order.index(2) < order.index(1)


def _with_whole_rows(upstream: Tensor, out: Tensor) -> Tensor:
    """`upstream`, copied unless its rows can be read in vectors. Each is read many times."""
    steps = [
        step for step, n in zip(upstream.stride()[:3], upstream.shape) if not _torch.surely(n == 1)
    ]
    is_aligned = all(
        _torch.surely(step % 8 == 0) and not _torch.surely(step == 0) for step in steps
    )
    if is_aligned and _torch.surely(upstream.stride(3) == 1):
        return upstream
    return strided.laid_out(upstream, (0, 2, 1, 3) if _has_heads_inner(out) else (0, 1, 2, 3))
