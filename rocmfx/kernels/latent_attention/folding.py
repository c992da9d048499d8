"""What both kernels do around their attention: the projection, moved to the queries and the result.

`q @ (latents @ W.T).mT` is `(q @ W) @ latents.mT`, and `p @ (latents @ W.T)` is
`(p @ latents) @ W.T`. So the weight meets a few queries where it met every key. Each is one batched
product by the vendor's library, on a view of the model's own weight.
"""

import torch
from torch import Tensor

from rocmfx.problems.latent_attention import LatentAttention

_LEAST_SAVED = 2**31  # multiplications. A GPU does fewer in about the time of the added launches


def queries(problem: LatentAttention) -> Tensor:
    """The queries as [B, H, Sq, C], to be multiplied by the latents."""
    return _by_head(problem.q, problem.key_weight)


def result(problem: LatentAttention, attended: Tensor) -> Tensor:
    """The result, from the weighted averages of the latents, which are [B, H, Sq, C]."""
    return _by_head(attended, problem.value_weight.mT)


def _by_head(rows: Tensor, weight: Tensor) -> Tensor:
    batch, heads, n_queries, size = rows.shape
    product = torch.bmm(rows.transpose(0, 1).reshape(heads, batch * n_queries, size), weight)
    return product.view(heads, batch, n_queries, weight.shape[2]).transpose(0, 1)


def why_too_small(problem: LatentAttention) -> str | None:
    if _projecting(problem) < _LEAST_SAVED:
        return f"with {problem.n_keys} keys the projection is too small to repay more launches"
    return None


def why_large_enough(problem: LatentAttention) -> str:
    cost = f"projecting {problem.n_keys} keys takes {_projecting(problem)} multiplications"
    return f"{cost}, enough to repay more launches (from {_LEAST_SAVED})"


def _projecting(problem: LatentAttention) -> int:
    weights = problem.key_weight.numel() + problem.value_weight.numel()
    return problem.q.shape[0] * problem.n_keys * weights
