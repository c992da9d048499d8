"""The host side that our flash kernels share: the op and its limits.

Every kernel computes `problems.attention.Attention` for fp16 or bf16 operands with any head sizes
up to 256. Scores, softmax and sums are fp32; the weights are rounded to V's dtype for the second
product. The score matrix is never stored. NaN in a visible score gives NaN in that row; tiles
that the masks hide are not read, so NaN there gives none. No keys give zeros.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from rocmfx import _torch
from rocmfx.kernels import base
from rocmfx.kernels.attention import merge, rules, summary
from rocmfx.kernels.attention.plan import Request, make_plan
from rocmfx.kernels.attention.specialisation import Tile, padded
from rocmfx.kernels.attention.views import broadcast_view, geometry, view
from rocmfx.kernels.base import DynamicSizes, Kernel, Tensors
from rocmfx.kernels.ops import launcher
from rocmfx.problems.attention import Attention
from rocmfx.targets import Target


class Arguments(NamedTuple):
    """What every kernel takes, in this order. From `log_sums` to `table` are `views.View`s."""

    Out: Tensor
    out_strides: tuple[int, ...]
    log_sums: Any
    q: Any
    k: Any
    v: Any
    terms: Any
    factor: Any
    sinks: Any
    summary: Any
    table: Any
    sizes: tuple[int, ...]  # batch, heads, group, queries, keys, heads that run together
    scale: float
    softcap: float
    S: Any  # the constants of a `Specialisation`


Start = Callable[[tuple[int, int], Arguments, Target, Tile], None]


def _allocate(q: Tensor, k: Tensor, v: Tensor, heads_inner: bool, *rest: Any) -> Tensor:
    batch, heads, n_queries, _ = q.shape
    if heads_inner:
        return q.new_empty((batch, n_queries, heads, v.shape[3])).transpose(1, 2)
    return q.new_empty((batch, heads, n_queries, v.shape[3]))


def _allocate_keeping(q: Tensor, *rest: Any) -> list[Tensor]:
    return [_allocate(q, *rest), q.new_empty((*q.shape[:3], 2), dtype=torch.float32)]


def flash_op(name: str, start: Start, keeps: bool = False) -> Callable[..., Any]:
    """Register the op `rocmfx::name`, whose kernel `start` launches.

    It gives the result or, if it `keeps`, the `kept` of `AttentionGradients`.
    """
    allocate: Callable[..., Any] = _allocate_keeping if keeps else _allocate
    returned: Any = list[Tensor] if keeps else Tensor

    @launcher(name, allocate)
    def attend(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads_inner: bool,
        terms: list[Tensor],
        edits: list[int],
        numbers: list[float],
        factor: Tensor | None,
        sinks: Tensor | None,
        route: Tensor | None,
        table: Tensor | None,
        scale: float | None,
        softcap: float | None,
        causal: bool,
        zero_empty_rows: bool,
        heads_per_tile: int,
        target: str,
        tile: list[int],
    ) -> returned:
        results = allocate(q, k, v, heads_inner)
        out, log_sums = results if keeps else (results, None)
        if not k.numel() or not out.numel() or (table is not None and not table.numel()):
            return [x.zero_() for x in results] if keeps else out.zero_()
        scale = q.shape[3] ** -0.5 if scale is None else scale
        request = Request(
            q=geometry(q),
            k=geometry(k),
            v=geometry(v),
            out_strides=out.stride(),
            terms=tuple(map(geometry, terms)),
            sinks=() if sinks is None else (geometry(sinks),),
            edits=tuple(edits),
            numbers=tuple(numbers),
            pages=0 if table is None else table.shape[1],
            flipped=factor is not None or not scale > 0,
            capped=softcap is not None,
            causal=causal,
            zero_empty_rows=zero_empty_rows,
            heads_per_tile=heads_per_tile,
            target=target,
            tile=tuple(tile),
        )
        plan = make_plan(request)
        shares = plan.grid[1]
        written = out if shares == 1 else merge.allocate_shares(out, shares, padded(v.shape[3]))
        arguments = Arguments(
            Out=written,
            out_strides=written.stride(),
            log_sums=broadcast_view(log_sums),
            q=view(q),
            k=view(k),
            v=view(v),
            terms=tuple(map(broadcast_view, terms)),
            factor=broadcast_view(factor),
            sinks=broadcast_view(sinks),
            summary=summary.summary_view(route, plan.steps),
            table=() if table is None else (table, *table.stride(), k.shape[0]),
            sizes=plan.sizes,
            scale=scale,
            softcap=softcap or 0.0,
            S=plan.constants,
        )
        start(plan.grid, arguments, plan.target, plan.tile)
        if shares > 1:
            merge.merge(written, out, shares, plan.constants, arguments.sinks, arguments.log_sums)
        return results

    return attend


class Flash(Kernel[Attention]):
    """A flash kernel. Subclasses give the op, the tiles and any limits of their own."""

    op: ClassVar[Callable[..., Tensor]]
    keeping_op: ClassVar[Callable[..., list[Tensor]]]
    uses_matrix_unit = True

    def refusal(self, problem: Attention, target: Target) -> str | None:
        reason = base.why_not_gpu(target) or rules.why_illegal(problem)
        return reason or base.why_no_matrix_product(target)

    def why_not_by_default(self, problem: Attention, target: Target) -> str | None:
        return rules.why_no_gain(problem, target)

    def why_by_default(self, problem: Attention, target: Target) -> str:
        return rules.why_large_enough(problem, target.flash_sdpa)

    def dynamic_sizes(self, problem: Attention) -> DynamicSizes:
        varies = _torch.is_symbolic(problem.q.shape[2])  # the tile depends on it
        return DynamicSizes.KEEPS_FIRST_TILE if varies else DynamicSizes.ADAPTS

    @abstractmethod
    def tiles(self, problem: Attention, target: Target) -> Sequence[Tile]:
        """Lengths may be symbolic here: `apply` needs a tile to summarise the masks by."""

    def apply(self, problem: Attention, packs: Tensors, target: Target, tile: base.Tile) -> Tensors:
        return (self._call(type(self).op, problem, target, tile),)

    def why_not_trained(self, problem: Attention, target: Target) -> str | None:
        return rules.why_no_backward(problem)

    def apply_keeping(
        self,
        problem: Attention,
        wanted: tuple[bool, ...],
        packs: Tensors,
        target: Target,
        tile: base.Tile,
    ) -> tuple[Tensors, Tensors]:
        out, log_sums = self._call(type(self).keeping_op, problem, target, tile)
        return (out,), (out, log_sums)

    def _call(
        self, op: Callable[..., Any], problem: Attention, target: Target, tile: base.Tile
    ) -> Any:
        p, shape = problem, Tile(*tile) if tile else self.tiles(problem, target)[0]
        terms = [term.tensor for term in p.terms]
        edits, numbers = [int(term.edit) for term in p.terms], [term.number for term in p.terms]
        route = None
        if rules.is_worth_summarising(p, shape):
            route = summary.of_problem(p, shape.rows, shape.keys)
        return op(
            p.q,
            p.k,
            p.v,
            heads_inner=p.heads_inner,
            terms=terms,
            edits=edits,
            numbers=numbers,
            factor=p.factor,
            sinks=p.sinks,
            route=route,
            table=p.table,
            scale=p.scale,
            softcap=p.softcap,
            causal=p.causal,
            zero_empty_rows=p.zero_empty_rows,
            heads_per_tile=rules.heads_per_tile(p),
            target=target.key,
            tile=list(shape),
        )
