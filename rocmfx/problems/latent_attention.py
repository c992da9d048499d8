"""Attention whose keys and values are projected from one narrow cache, as in DeepSeek's models."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rocmfx.problems import Fills, Problem, values
from rocmfx.problems.attention import MaskOp, Term
from rocmfx.problems.corners import cut, kept

MOST_QUERIES = 64
"""The pass folds the projection for no more queries than these, and our kernel takes no more."""


@dataclass(frozen=True, eq=False)
class LatentAttention(Problem):
    """`softmax(scores) @ v`, of shape [B, H, Sq, Dv], where head h has

        k = latents @ key_weight[h].T
        v = latents @ value_weight[h].T
        scores = scale * (q @ k.mT + q_rotary @ k_rotary.mT)

    `terms`, `causal` and `zero_empty_rows` then mean what they do in `Attention`.
    """

    q: Tensor
    """[B, H, Sq, D]."""
    latents: Tensor
    """[B, Sk, C]."""
    key_weight: Tensor
    """[H, D, C]."""
    value_weight: Tensor
    """[H, Dv, C]."""
    scale: float
    q_rotary: Tensor | None = None
    """[B, H, Sq, R]."""
    k_rotary: Tensor | None = None
    """[B, Sk, R]: the part of the keys that is not projected, and that all heads share."""
    terms: tuple[Term, ...] = ()
    causal: bool = False
    zero_empty_rows: bool = True

    @property
    def n_keys(self) -> int:
        return self.latents.shape[1]

    def lengths(self) -> list[Any]:
        return [self.n_keys]

    def masks(self) -> list[Tensor]:
        return [term.tensor for term in self.terms]

    def samples(self) -> Fills:
        return [(mask, values.mask) for mask in self.masks()]

    def hard_cases(self) -> dict[str, Fills]:
        return {"a mask that saves no work": self.samples()} if self.terms else {}

    def corner(self, parts: int, last: bool) -> "LatentAttention":
        n_queries = self.q.shape[2]
        batch, heads, rows = counts = kept(self.q.shape[:3], parts)
        terms = tuple(replace(term, tensor=cut(term.tensor, counts, last)) for term in self.terms)
        if self.causal:  # as a mask, since the corner's first query need not be query 0
            seen = torch.ones(1, 1, rows, self.n_keys, dtype=torch.bool, device=self.q.device)
            terms += (Term(MaskOp.KEEP, seen.tril_(n_queries - rows if last else 0), -math.inf),)
        return replace(
            self,
            q=cut(self.q, counts, last),
            latents=cut(self.latents, [batch], last),
            key_weight=cut(self.key_weight, [heads], last),
            value_weight=cut(self.value_weight, [heads], last),
            q_rotary=cut(self.q_rotary, counts, last),
            k_rotary=cut(self.k_rotary, [batch], last),
            terms=terms,
            causal=False,
        )
