"""Our router: which problems it takes, and how it is launched. See `choosing.py`."""

import functools

import torch
from torch import Tensor

from rocmfx import _triton, targets
from rocmfx.kernels import base, overlap
from rocmfx.kernels.base import Kernel, Tensors, Tile, dtype_name
from rocmfx.kernels.constants import Constants
from rocmfx.kernels.ops import launcher
from rocmfx.kernels.router.choosing import Specialisation, rocmfx_router
from rocmfx.problems import HALVES
from rocmfx.problems.router import Router
from rocmfx.targets import Target

MOST_EXPERTS = 512  # above it, ROCm's topk settles ties by a race
MOST_CHOICES = 32
_SCORES_A_LANE = 8
_constants = functools.cache(Constants)


class TritonRouter(Kernel[Router]):
    name = "triton.router"

    def refusal(self, problem: Router, target: Target) -> str | None:
        if reason := base.why_not_gpu(target) or _triton.why_older_than((3, 6), "the router"):
            return reason
        for dtype in (problem.scores.dtype, problem.ranked, problem.dtype):
            if dtype not in (*HALVES, torch.float32):
                return f"the dtype is {dtype_name(dtype)}, not bf16, fp16 or fp32"
        if (experts := problem.scores.shape[1]) > MOST_EXPERTS:
            return f"it chooses among {experts}, which is over {MOST_EXPERTS}"
        if not 0 < problem.k <= MOST_CHOICES:
            return f"it chooses {problem.k}, and not from 1 to {MOST_CHOICES}"
        return None

    def why_unverified(self, problem: Router, target: Target) -> str | None:
        if problem.softmax == "first":
            return "its ids are the graph's only if its softmax has PyTorch's very bits"
        if problem.softmax == "last" and target.vendor == "amd":
            return "ROCm's builds of topk differ in whether 0 ties with -0"
        return None

    def why_by_default(self, problem: Router, target: Target) -> str:
        choice = f"{problem.k} of {problem.scores.shape[1]} experts"
        return f"one launch picks {choice} and weighs them, where Inductor makes several"

    def apply(self, problem: Router, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        return _route(
            problem.scores,
            k=problem.k,
            dtype=problem.dtype,
            softmax=problem.softmax,
            ranked=problem.ranked,
            epsilon=problem.epsilon,
            scale=problem.scale,
            target=target.key,
        )


def _empty(scores: Tensor, k: int, dtype: torch.dtype, *unused: object) -> tuple[Tensor, Tensor]:
    shape = scores.shape[0], k
    return scores.new_empty(shape, dtype=torch.int64), scores.new_empty(shape, dtype=dtype)


@launcher("router", _empty)
def _route(
    scores: Tensor,
    k: int,
    dtype: torch.dtype,
    softmax: str,
    ranked: torch.dtype,
    epsilon: float | None,
    scale: float,
    target: str,
) -> tuple[Tensor, Tensor]:
    (tokens, experts), gpu = scores.shape, targets.of_key(target)
    scores = scores if scores.stride(1) == 1 else scores.contiguous()
    ids, shares = _empty(scores, k, dtype)
    columns, slots = (1 << (n - 1).bit_length() for n in (experts, k))
    specialisation = Specialisation(
        experts=experts,
        columns=columns,
        k=k,
        slots=slots,
        rows=max(_SCORES_A_LANE * gpu.lanes // columns, 1),
        lanes=min(gpu.lanes, columns),
        softmax=softmax,
        ranked=dtype_name(ranked),
        signs_zeros=gpu.vendor == "nvidia",  # CUDA's topk ranks bits, and ROCm's compares numbers
        epsilon=epsilon,
        scale=scale,
    )
    _triton.launch(
        rocmfx_router,
        (-(-tokens // specialisation.rows),),
        scores,
        ids,
        shares,
        tokens,
        scores.stride(0),
        S=_constants(specialisation),
        num_warps=1,
        **overlap.options(gpu),
        **({"enable_reflect_ftz": False} if gpu.vendor == "nvidia" else {}),  # keep denormals
    )
    return ids, shares
