"""What the backward kernels of all Linear layers share: each gradient times its frozen weight."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from rocmfx import _torch
from rocmfx.kernels.base import Tensors
from rocmfx.kernels.linear.tiles import FEW_ROWS
from rocmfx.kernels.ops import opaque
from rocmfx.problems.gradients import wanting
from rocmfx.problems.linear import Linear
from rocmfx.problems.linear_8bit import Linear8bit
from rocmfx.problems.linear_gradients import BEING_TRAINED, FrozenGradients

PACK_GOES_STALE = "it needs gradients, and a backward that read the weight would outdate its pack"


def gradients(
    problem: FrozenGradients[Any], weights: Iterable[Tensor], scale: float = 1.0
) -> Tensors:
    """`weights` are `[N, K]`, in the input's dtype. Each is asked for only as it is needed."""
    forward, needs, total = problem.forward, problem.needs, None
    for upstream, weight in zip(problem.upstream, weights) if needs.x else ():
        upstream = upstream.to(weight.dtype)
        total = upstream @ weight if total is None else torch.addmm(total, upstream, weight)
    of_x = () if total is None else (total if scale == 1 else total * scale,)
    of_biases = (
        upstream.sum(0, dtype=torch.float32).to(bias.dtype)
        for upstream, bias, is_needed in zip(problem.upstream, forward.biases, needs.biases)
        if is_needed
    )
    return *of_x, *of_biases


def why_not_frozen(problem: FrozenGradients[Any]) -> str | None:
    needs = problem.needs
    given = sum(need is True for need in (needs.x, *needs.biases))
    return BEING_TRAINED if sum(problem.wanted) > given else None


def why_not_bare(problem: Linear | Linear8bit) -> str | None:
    if problem.gated or problem.activation != "none":
        return "it needs gradients, for which the product has to be kept before its activation"
    return None


def why_too_long(rows: int) -> str | None:
    """In inference a long call may be followed by short ones. One in training is not."""
    if _torch.is_symbolic(rows) and (first := _torch.hint(rows)) > FEW_ROWS:
        return f"it trains on M={first} rows: the vendor's GEMM is faster above {FEW_ROWS}"
    return None


def why_not_twice(rows: int, most: int) -> str | None:
    """For a weight that Inductor would decode once, and save for the backward."""
    if rows > most:
        return f"M={rows} rows: above {most}, decoding the weight a second time is not won back"
    return None


@opaque("copied_after", lambda tensors, upstream: list(map(torch.empty_like, tensors)))
def copied_after(tensors: Sequence[Tensor], upstream: Tensor) -> list[Tensor]:
    """Copies that wait for `upstream`, so that what is made of them belongs to the backward.

    AOTAutograd would merge it with the same work in the forward, and keep the result till then.
    """
    return [torch.empty_like(x).copy_(x) for x in tensors]


def example(kind: Any, forward: Any, kept: Tensors = (), trains_biases: bool = False) -> Any:
    """The problem of this kind with random upstream gradients, in which `x` is wanted."""
    x, trained = forward.x, forward.biases if trains_biases else ()
    wanted = wanting(forward, lambda tensor: any(tensor is each for each in (x, *trained)))
    upstream = (torch.randn(len(x), n, dtype=x.dtype, device=x.device) for n in forward.widths)
    return kind(forward, wanted, tuple(upstream), kept)
