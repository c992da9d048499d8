"""The fused mixture of experts, for 16-bit weights."""

import enum

import torch
import torch.nn.functional as F

from aiter import jit
from aiter.jit import require
from aiter.ops.shuffle import unshuffled


class ActivationType(enum.Enum):
    Silu = 0
    Gelu = 1
    Swiglu = 2


_FUNCTIONS = {ActivationType.Silu: F.silu, ActivationType.Gelu: F.gelu}


def _check_routing(tokens, experts, ids, weights):
    require(ids.dtype == torch.int32, "the real sort does nothing with these ids, and says nothing")
    require(weights.dtype == torch.float32, "the real library aborts on these routing weights")
    require(ids.shape == weights.shape and len(ids) == tokens, "ids and weights must be [M, k]")
    require(ids.is_contiguous() and weights.is_contiguous(), "they are read through bare pointers")
    require(0 < tokens < 2**24 and ids.shape[1] < 256, "the sort packs both into 32 bits")
    if jit.is_capturing():  # nothing may be read back
        return
    require(bool(((ids >= 0) & (ids < experts)).all()), "this id would be used as an index")
    require(bool(ids.sort().values.diff().all()), "an id that a token repeats would lose a slot")


def fused_moe(
    *,
    hidden_states,
    w1,
    w2,
    topk_weight,
    topk_ids,
    activation=ActivationType.Silu,
    bias1=None,
    bias2=None,
    swiglu_limit=None,
    hidden_pad=0,
    intermediate_pad=0,
):
    x, (experts, outer, inner) = hidden_states, w2.shape
    require(jit.architecture() in ("gfx942", "gfx950"), "there is no 16-bit kernel for this GPU")
    require(x.dtype == w1.dtype == w2.dtype and x.dtype.itemsize == 2, "unsupported dtype")
    require(all(t.is_contiguous() for t in (x, w1, w2)), "operands are read through bare pointers")
    require(w1.shape == (experts, 2 * inner, outer) and x.shape[1:] == (outer,), "shapes differ")
    require(all(getattr(w, "is_shuffled", False) for w in (w1, w2)), "the shuffle is assumed")
    fits = outer % 128 == 0 and inner % (64 if inner <= 192 else 128) == 0
    require(fits, "device_gemm with the specified compilation parameters does not support this")
    require(w1.nbytes < 2**32, "32-bit offsets would wrap at 4 GiB")
    require(bias1 is None and bias2 is None, "the real library drops biases silently")
    require(activation in _FUNCTIONS and swiglu_limit is None, "these kernels do not clamp")
    require(not (hidden_pad or intermediate_pad), "these kernels ignore padding")
    require(not torch.are_deterministic_algorithms_enabled(), "the real kernels add atomically")
    _check_routing(len(x), experts, topk_ids, topk_weight)
    module = f"moe {x.dtype} {activation.name} {1 << (len(x) - 1).bit_length()}"
    require(module in jit.built or not jit.is_capturing(), "it would compile during a capture")
    jit.enter("fused_moe", module)
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in range(experts):
        gate, up = (x.float() @ unshuffled(w1[expert]).float().T).chunk(2, 1)
        hidden = (_FUNCTIONS[activation](gate) * up).to(x.dtype).float()
        share = (topk_weight * (topk_ids == expert)).sum(1, keepdim=True)
        total += share * (hidden @ unshuffled(w2[expert]).float().T)
    return total.to(x.dtype)
