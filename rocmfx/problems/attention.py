"""Attention, however it was spelt."""

import enum
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rocmfx.problems import Fills, Problem, values
from rocmfx.problems.corners import cut, kept
from rocmfx.problems.gradients import Gradients


class MaskOp(enum.IntEnum):
    """What a term does to the scores."""

    ADD = 0  # scores + number * tensor
    KEEP = 1  # where(tensor, scores, number)
    DROP = 2  # where(tensor, number, scores)


@dataclass(frozen=True, eq=False)
class Term(Problem):
    """A mask or a bias. Its tensor has four axes, and broadcasts to [B, H, Sq, Sk]."""

    edit: MaskOp
    tensor: Tensor
    number: float


@dataclass(frozen=True, eq=False)
class Attention(Problem):
    """`softmax(scores) @ v`, of shape [B, H, Sq, Dv].

    The scores are `scale * factor * q @ k.mT`; then `softcap * tanh(scores / softcap)`; then
    each term in order; then minus infinity above the diagonal, if `causal`. A row's sink is
    one more score in its softmax, with no key and no value: it only takes weight from the others.
    """

    q: Tensor
    """[B, H, Sq, D]."""
    k: Tensor
    """[B, Hk, Sk, D], where query head h reads head `h // (H // Hk)`."""
    v: Tensor
    """[B, Hk, Sk, Dv]."""
    scale: float | None = None
    """None is `D ** -0.5`."""
    factor: Tensor | None = None
    """A scale held in a tensor of four axes, which broadcasts to [B, H, Sq, 1]."""
    softcap: float | None = None
    terms: tuple[Term, ...] = ()
    causal: bool = False
    """Query i sees key j where `j <= i`, whatever Sq and Sk are."""
    zero_empty_rows: bool = True
    """A row of scores that are all minus infinity gives zeros, as in SDPA, and not NaN."""
    heads_inner: bool = False
    """The result is wanted in memory as [B, Sq, H, Dv]."""
    table: Tensor | None = None
    """[B, n] page numbers. Then `k` and `v` are [pages, Hk, page size, D], and Sk is n pages."""
    is_fused_already: bool = False
    """The graph calls SDPA, on a K and V that it has not repeated or gathered."""
    sinks: Tensor | None = None
    """Of four axes, and broadcasts to [B, H, Sq, 1]. No scale, cap or term acts on it."""

    @property
    def n_keys(self) -> int:
        return self.k.shape[2] * (1 if self.table is None else self.table.shape[1])

    @property
    def group(self) -> int:
        """The query heads that share a head of K and V."""
        return self.q.shape[1] // self.k.shape[1]

    def lengths(self) -> list[Any]:
        return [self.q.shape[2], self.n_keys]

    def masks(self) -> list[Tensor]:
        return [term.tensor for term in self.terms]

    def samples(self) -> Fills:
        masks: Fills = [(mask, values.mask) for mask in self.masks()]
        return masks if self.table is None else [*masks, (self.table, values.indices(len(self.k)))]

    def hard_cases(self) -> dict[str, Fills]:
        fills: Fills = [(mask, values.mask) for mask in self.masks()]
        return {"a mask that saves no work": fills} if fills else {}

    def corner(self, parts: int, last: bool) -> "Attention":
        n_queries = self.q.shape[2]
        batch, kv_heads, rows = kept((self.q.shape[0], self.k.shape[1], n_queries), parts)

        def by_query(tensor: Tensor | None) -> Tensor:
            return cut(tensor, (batch, kv_heads * self.group, rows), last)

        def by_key(cache: Tensor) -> Tensor:
            if self.table is None:
                return cut(cache, (batch, kv_heads), last)
            pages = cut(cache, (len(cache), kv_heads), last)[cut(self.table, (batch,), last)]
            return pages.transpose(1, 2).flatten(2, 3)

        terms = tuple(replace(term, tensor=by_query(term.tensor)) for term in self.terms)
        if self.causal:  # as a mask, since the corner's first query need not be query 0
            seen = torch.ones(1, 1, rows, self.n_keys, dtype=torch.bool, device=self.q.device)
            terms += (Term(MaskOp.KEEP, seen.tril_(n_queries - rows if last else 0), -math.inf),)
        return replace(
            self,
            q=by_query(self.q),
            k=by_key(self.k),
            v=by_key(self.v),
            factor=by_query(self.factor),
            sinks=by_query(self.sinks),
            terms=terms,
            causal=False,
            table=None,
        )


@dataclass(frozen=True, eq=False)
class AttentionGradients(Gradients[Attention]):
    """A row of scores that are all minus infinity adds nothing to any gradient.

    `kept` is the result, and the log-sum-exp of each row's scores and sink as fp32 [B, H, Sq, 2].
    That is two numbers whose sum is meant, such as the row's maximum and the logarithm of its sum
    of weights. In a row that a mask fills with a huge value, one float would lose the second.
    """

    def lengths(self) -> list[Any]:
        return self.forward.lengths()

    def corner(self, parts: int, last: bool) -> "AttentionGradients":
        """It cuts the batch and the heads, unless a wanted tensor is shared along them."""
        p = self.forward
        if p.table is not None:
            return self
        wanted, sizes = self.wanted_tensors(), (p.q.shape[0], p.k.shape[1])
        can_cut = [all(x.shape[axis] >= n for x in wanted) for axis, n in enumerate(sizes)]
        counts = kept([n if can else 1 for n, can in zip(sizes, can_cut)], parts)
        batch, kv_heads = (count if can else n for count, n, can in zip(counts, sizes, can_cut))
        corner = self.map(lambda x: cut(x, (batch, kv_heads * p.group), last))
        k, v = (cut(x, (batch, kv_heads), last) for x in (p.k, p.v))
        return replace(corner, forward=replace(corner.forward, k=k, v=v))
