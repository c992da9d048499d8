"""The host side that our flash kernels share: the op, its limits, and how work is divided.

Every kernel computes `problems.attention.Attention` for fp16 or bf16 operands with any head sizes
up to 256. Scores, softmax and sums are fp32; the weights are rounded to V's dtype for the second
product. The score matrix is never stored. NaN in a visible score gives NaN in that row; tiles
that the masks hide are not read, so NaN there gives none. No keys give zeros.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from rocmfx import targets
from rocmfx.kernels import base
from rocmfx.kernels.attention import merge, rules, summary
from rocmfx.kernels.attention.form import (
    Form,
    Tile,
    broadcast_view,
    by_row,
    constants,
    is_wide,
    padded,
    view,
)
from rocmfx.kernels.base import Kernel, Tensors
from rocmfx.kernels.ops import opaque
from rocmfx.problems.attention import Attention
from rocmfx.targets import Target

_CACHED_BYTES = 2**24  # of K and V, for the heads that run at the same time
_LEAST_STEPS = 2  # that make a share of the keys worth a workgroup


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

    @opaque(name, _allocate)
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
        out, gpu, shape = (
            _allocate(q, k, v, heads_inner),
            targets.of_architecture(target),
            Tile(*tile),
        )
        (batch, heads, n_queries, size), (n_pages, kv_heads, page, size_v) = q.shape, v.shape
        n_keys = page if table is None else page * table.shape[1]
        if not n_keys or not out.numel():
            return out.zero_()
        jobs = batch * heads // pack * -(-n_queries * pack // shape.rows)
        shares = _shares(jobs, -(-n_keys // shape.keys), gpu, shape)
        written = out if shares == 1 else merge.allocate_shares(out, shares, padded(size_v))
        scale = size**-0.5 if scale is None else scale
        views = view(q), view(k), view(v)
        odd = size_v
        for each in views:
            odd |= each[1] | each[2] | each[3]
        form = Form(
            *(shape.rows, shape.keys, tuple(edits), tuple(numbers), by_row(terms), causal),
            ragged=n_keys % shape.keys != 0,
            wide=any(map(is_wide, (q, k, v, written, *terms))),
            size=size,
            size_v=size_v,
            width=padded(size),
            width_v=padded(size_v),
            pack=pack,
            page=0 if table is None else page,
            align=1 if odd % 8 else 8,
            split=shares > 1,
            flipped=factor is not None or not scale > 0,
            capped=softcap is not None,
            zero_empty_rows=zero_empty_rows,
            native_tanh=gpu.vendor == "nvidia",
        )
        group = heads // kv_heads
        cached = _CACHED_BYTES * group // (2 * n_keys * (size + size_v))
        together = min(32, max(8, cached // 8 * 8))
        arguments = Arguments(
            *(written, written.stride(), *views),
            terms=tuple(map(broadcast_view, terms)),
            factor=broadcast_view(factor),
            summary=broadcast_view(route),
            table=() if table is None else (table, *table.stride(), n_pages),
            sizes=(batch, heads, group, n_queries, n_keys, together),
            scale=scale,
            softcap=softcap or 0.0,
            F=constants(form),
        )
        start((jobs, shares), arguments, gpu, shape)
        if shares > 1:
            merge.merge(written, out, shares, form)
        return out

    return attend


def _shares(jobs: int, steps: int, target: Target, tile: Tile) -> int:
    """Among how many workgroups to split each row's keys, so that a few rows fill the GPU."""
    if tile.rows > rules.DECODE_ROWS:
        return 1
    wanted = (tile.variant or 2) * target.compute_units // jobs
    return max(1, min(wanted, steps // _LEAST_STEPS, merge.MOST_SHARES))


class Flash(Kernel[Attention]):
    """A flash kernel. Subclasses give the op, the tiles and any limits of their own."""

    op: ClassVar[Callable[..., Tensor]]

    def refusal(self, problem: Attention, target: Target) -> str | None:
        return (
            base.why_not_gpu(target) or rules.why_illegal(problem) or rules.why_unbuildable(target)
        )

    def drawback(self, problem: Attention, target: Target) -> str | None:
        return rules.why_no_gain(problem)

    def tiles(self, problem: Attention, target: Target) -> Sequence[Tile]:
        """As the summary is cut to the tile, this is asked for symbolic lengths too."""
        raise NotImplementedError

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
