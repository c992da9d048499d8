"""Latent attention as plain products, for any device and float dtype.

It stores the scores, in fp32 at least, and reads every key whatever the masks hide.
"""

import torch
from torch import Tensor

from rocmfx.kernels.attention.reference import edited
from rocmfx.kernels.base import Kernel, Tensors, Tile
from rocmfx.kernels.latent_attention import folding
from rocmfx.problems.latent_attention import LatentAttention
from rocmfx.targets import Target


class AtenLatentAttention(Kernel[LatentAttention]):
    name = "aten.latent_attention"

    def refusal(self, problem: LatentAttention, target: Target) -> str | None:
        return None

    def why_not_by_default(self, problem: LatentAttention, target: Target) -> str | None:
        return folding.why_too_small(problem)

    def why_by_default(self, problem: LatentAttention, target: Target) -> str:
        return folding.why_large_enough(problem)

    def apply(
        self, problem: LatentAttention, packs: Tensors, target: Target, tile: Tile
    ) -> Tensors:
        p = problem
        scores = _scores(folding.queries(p), p.latents)
        if p.q_rotary is not None and p.k_rotary is not None:
            scores = scores + _scores(p.q_rotary, p.k_rotary)
        scores = edited(scores * p.scale, p.terms, 0 if p.causal else None)
        weights = scores.softmax(-1)
        if p.zero_empty_rows and p.terms:
            weights = weights.masked_fill(scores.isneginf().all(-1, keepdim=True), 0)
        attended = _for_all_heads(weights.to(p.latents.dtype), p.latents)
        return (folding.result(p, attended),)


def _scores(q: Tensor, keys: Tensor) -> Tensor:
    """In fp32 at least, as SDPA holds them: in 16 bits they would be the largest error."""
    wide = torch.promote_types(q.dtype, torch.float32)
    return _for_all_heads(q.to(wide), keys.to(wide).mT)


def _for_all_heads(rows: Tensor, shared: Tensor) -> Tensor:
    """[B, H, Sq, K] times [B, K, N], in one product for each sequence."""
    batch, heads, n_queries, size = rows.shape
    product = torch.bmm(rows.reshape(batch, heads * n_queries, size), shared)
    return product.view(batch, heads, n_queries, shared.shape[2])
