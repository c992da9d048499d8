"""Latent attention in plain PyTorch, as models write it: K and V are made for every head."""

import torch

from rocmfx.kernels.attention.reference import reference as attend
from rocmfx.kernels.base import Tensors
from rocmfx.problems.attention import Attention
from rocmfx.problems.latent_attention import LatentAttention


def reference(problem: LatentAttention) -> Tensors:
    p, q = problem, problem.q
    k, v = (torch.einsum("bkc,hdc->bhkd", p.latents, x) for x in (p.key_weight, p.value_weight))
    if p.q_rotary is not None and p.k_rotary is not None:
        q = torch.cat([q, p.q_rotary], -1)
        k = torch.cat([k, p.k_rotary[:, None].expand(*k.shape[:3], -1)], -1)
    return attend(
        Attention(
            q, k, v, p.scale, terms=p.terms, causal=p.causal, zero_empty_rows=p.zero_empty_rows
        )
    )
