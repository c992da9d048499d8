"""`apply_swizzle`: aiter's preshuffled GEMM for people who do not compile."""

from pathlib import Path
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rocmfx import _torch, messages, targets
from rocmfx.kernels import aiter_library
from rocmfx.kernels.aiter_base import AiterKernel
from rocmfx.kernels.base import Kernel
from rocmfx.kernels.linear import OPERATION, layout
from rocmfx.options import read_options
from rocmfx.problems.linear import Linear
from rocmfx.runtime import packs
from rocmfx.selection import aiter_probe
from rocmfx.targets import Target

M = TypeVar("M", bound=nn.Module)

_KERNELS = [kernel for kernel in OPERATION.kernels if isinstance(kernel, AiterKernel)]
_SHUFFLE = packs.Recipe("shuffle_weight", lambda weight: (layout.shuffle_weight(weight),))


def apply_swizzle(model: M) -> M:
    """Make the model's large `nn.Linear` layers use aiter's preshuffled GEMM, and return it.

    The weights and `state_dict()` stay as they were: each layer keeps a shuffled copy, which
    follows its weight. A call that aiter cannot take, or that needs gradients, runs as before.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"rocmfx: apply_swizzle needs an nn.Module, not a {type(model).__name__}")
    if reason := aiter_library.why_absent():
        raise ImportError(f"rocmfx: apply_swizzle needs AMD's aiter, but {reason}.")
    options = read_options()
    for layer in model.modules():
        if type(layer) is nn.Linear:
            shape = layer.out_features, layer.in_features
            if not (layout.why_not_shuffled(*shape) or layout.why_too_small(*shape)):
                layer.__class__ = SwizzledLinear
                vars(layer)["swizzle_options"] = options.emulate, options.cache_dir
    return model


class SwizzledLinear(nn.Linear):
    swizzle_options: tuple[Target | None, Path | None]

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if not torch.compiler.is_compiling() and _is_plain_inference(input, weight, bias):
            problem = Linear(input.reshape(-1, weight.shape[1]), (weight,), (bias,))
            chosen = _kernel_for(*self.swizzle_options, problem)
            if chosen and not packs.why_unwatchable(weight):
                kernel, target = chosen
                (product,) = kernel.apply(problem, packs.packed(_SHUFFLE, [weight]), target, ())
                return product.view(*input.shape[:-1], weight.shape[0])
        return F.linear(input, weight, bias)


def _is_plain_inference(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    tensors = [x, weight] if bias is None else [x, weight, bias]
    if _torch.is_transformed() or (
        torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
    ):
        return False
    if not all(_torch.is_plain(t) and (t.dtype, t.device) == (x.dtype, x.device) for t in tensors):
        return False
    if x.device.type not in ("cuda", "cpu") or aiter_library.why_not_on(x.device):
        return False
    kind = x.device.type
    is_recast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) != x.dtype
    return not is_recast and x.shape[-1:] == weight.shape[1:]


def _kernel_for(
    emulate: Target | None, cache_dir: Path | None, problem: Linear
) -> tuple[Kernel[Linear], Target] | None:
    device = problem.x.device
    # CPU tensors have no target of their own. gfx942's GEMM takes the most shapes.
    target = targets.of_device(device) if problem.x.is_cuda else emulate or targets.named("gfx942")
    for kernel in _KERNELS:
        if kernel.refusal(problem, target) is None:
            trouble = aiter_probe.why_unusable(
                kernel, problem, target, device=device, cache_dir=cache_dir, is_tuned=False
            )
            if trouble is None:
                return kernel, target
            warning = f"apply_swizzle cannot use {kernel.name}: {trouble.reason}."
            messages.warn_once(warning, warning)
    return None
