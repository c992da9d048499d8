"""Random problems of attention's gradients."""

from collections.abc import Iterator

import torch
from torch import Tensor

from rocmfx import accuracy
from rocmfx.kernels.attention.examples import additive, random_problem, visible, with_sinks
from rocmfx.kernels.attention.reference import log_sums, reference
from rocmfx.problems.attention import Attention, AttentionGradients, MaskOp, Term
from rocmfx.problems.gradients import wanting


def gradients_of(forward: Attention, *learned: Tensor | None) -> AttentionGradients:
    """Those of Q, K, V and the `learned` tensors, with what is kept worked out in plain PyTorch."""
    p, chosen = forward, (forward.q, forward.k, forward.v, *learned)
    if p.q.is_meta:
        out, sums = p.q.new_empty(*p.q.shape[:3], p.v.shape[3]), p.q.new_empty(*p.q.shape[:3], 2)
    else:
        (out,), sums = reference(p.map(accuracy.widened)), log_sums(p)
    out = out.to(p.q.dtype).transpose(1, 2).contiguous().transpose(1, 2)
    wanted = wanting(p, lambda tensor: any(tensor is x for x in chosen))
    return AttentionGradients(p, wanted, (torch.randn_like(out),), (out, sums.float()))


def examples(device: torch.device) -> Iterator[AttentionGradients]:
    window = additive(visible(device, 400, [400], window=128))
    problem = with_sinks(random_problem(device, 1, (2, 1), (400, 400), 64, terms=(window,)))
    yield gradients_of(problem, problem.sinks)
    yield gradients_of(random_problem(device, 1, (4, 2), (256, 256), 128, causal=True))
    bias = Term(MaskOp.ADD, torch.randn(1, 2, 48, 32, dtype=torch.float16, device=device), 1.0)
    problem = random_problem(device, 2, (2, 2), (48, 32), 256, torch.float16, terms=(bias,))
    yield gradients_of(problem, bias.tensor)
