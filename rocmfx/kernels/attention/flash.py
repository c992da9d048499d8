"""The host side that our flash kernels share: the op and its limits.

Every kernel computes `problems.attention.Attention` for fp16 or bf16 operands with any head sizes
up to 256. Scores, softmax and sums are fp32; the weights are rounded to V's dtype for the second
product. The score matrix is never stored. NaN in a visible score gives NaN in that row; tiles
that the masks hide are not read, so NaN there gives none. No keys give zeros.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from rocmfx import _torch
from rocmfx.kernels import base
from rocmfx.kernels.attention import merge, rules, summary
from rocmfx.kernels.attention.form import Tile, broadcast_view, geometry, padded, view
from rocmfx.kernels.attention.plan import make_plan
from rocmfx.kernels.base import DynamicSizes, Kernel, Tensors
from rocmfx.kernels.ops import launcher
from rocmfx.problems.attention import Attention
from rocmfx.targets import Target


class Arguments(NamedTuple):
    """What every kernel takes, in this order."""

    Out: Tensor
    out_strides: tuple[int, ...]
    q: Any
    k: Any
    v: Any
    terms: Any
    factor: Any
    summary: Any
    table: Any
    sizes: tuple[int, ...]  # batch, heads, group, queries, keys, heads that run together
    scale: float
    softcap: float
    F: Any  # the constants of a Form


Start = Callable[[tuple[int, int], Arguments, Target, Tile], None]


def _allocate(q: Tensor, k: Tensor, v: Tensor, heads_inner: bool, *rest: Any) -> Tensor:
    batch, heads, n_queries, _ = q.shape
    if heads_inner:
        return q.new_empty((batch, n_queries, heads, v.shape[3])).transpose(1, 2)
    return q.new_empty((batch, heads, n_queries, v.shape[3]))


def flash_op(name: str, start: Start) -> Callable[..., Tensor]:
    """Register the op `rocmfx::name`, whose kernel `start` launches."""

    @launcher(name, _allocate)
    def attend(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads_inner: bool,
        terms: list[Tensor],
        edits: list[int],
        numbers: list[float],
        factor: Tensor | None,
        route: Tensor | None,
        table: Tensor | None,
        scale: float | None,
        softcap: float | None,
        causal: bool,
        zero_empty_rows: bool,
        pack: int,
        target: str,
        tile: list[int],
    ) -> Tensor:
        out = _allocate(q, k, v, heads_inner)
        if not k.numel() or not out.numel() or (table is not None and not table.numel()):
            return out.zero_()
        scale = q.shape[3] ** -0.5 if scale is None else scale
        plan = make_plan(
            *(geometry(q), geometry(k), geometry(v), out.stride(), tuple(map(geometry, terms))),
            *(tuple(edits), tuple(numbers), 0 if table is None else table.shape[1]),
            *(factor is not None or not scale > 0, softcap is not None, causal, zero_empty_rows),
            *(pack, target, tuple(tile)),
        )
        shares = plan.grid[1]
        written = out if shares == 1 else merge.allocate_shares(out, shares, padded(v.shape[3]))
        arguments = Arguments(
            *(written, written.stride(), view(q), view(k), view(v)),
            terms=tuple(map(broadcast_view, terms)),
            factor=broadcast_view(factor),
            summary=summary.summary_view(route, plan.steps),
            table=() if table is None else (table, *table.stride(), k.shape[0]),
            sizes=plan.sizes,
            scale=scale,
            softcap=softcap or 0.0,
            F=plan.form,
        )
        start(plan.grid, arguments, plan.target, plan.tile)
        if shares > 1:
            merge.merge(written, out, shares, plan.form)
        return out

    return attend


class Flash(Kernel[Attention]):
    """A flash kernel. Subclasses give the op, the tiles and any limits of their own."""

    op: ClassVar[Callable[..., Tensor]]
    uses_matrix_unit = True

    def refusal(self, problem: Attention, target: Target) -> str | None:
        reason = base.why_not_gpu(target) or rules.why_illegal(problem)
        return reason or base.why_no_matrix_product(target)

    def why_not_by_default(self, problem: Attention, target: Target) -> str | None:
        return rules.why_no_gain(problem)

    def dynamic_sizes(self, problem: Attention) -> DynamicSizes:
        varies = _torch.is_symbolic(problem.q.shape[2])  # the tile depends on it
        return DynamicSizes.KEEPS_FIRST_TILE if varies else DynamicSizes.ADAPTS

    @abstractmethod
    def tiles(self, problem: Attention, target: Target) -> Sequence[Tile]:
        """As the summary is cut to the tile, this is asked for symbolic lengths too."""

    def apply(self, problem: Attention, packs: Tensors, target: Target, tile: base.Tile) -> Tensors:
        p, shape = problem, Tile(*tile) if tile else self.tiles(problem, target)[0]
        pack = rules.heads_per_tile(p)
        terms = (
            [term.tensor for term in p.terms],
            [int(term.edit) for term in p.terms],
            [term.number for term in p.terms],
        )
        route = None
        if rules.is_worth_summarising(p, shape):
            varies = p.causal or any(term.tensor.shape[2] != 1 for term in p.terms)
            sizes = p.q.shape[2] if varies else 1, p.n_keys, summary.gap_for(p.q.dtype)
            route = summary.summarise(*terms, p.causal, *sizes, shape.rows, shape.keys)
        tensors = p.q, p.k, p.v, p.heads_inner, *terms, p.factor, route, p.table
        options = p.scale, p.softcap, p.causal, p.zero_empty_rows, pack, target.name, list(shape)
        return (type(self).op(*tensors, *options),)
