"""Attention and its backward, in the layout [B, S, H, D]. The causal mask ends bottom-right."""

import math
import os

import torch

from aiter import jit
from aiter.jit import require

ENABLE_CK = int(os.environ.get("ENABLE_CK", "1")) != 0

received = []  # the q, k and v of each call


def _module(q, v, causal, bias):
    """The one that the real library would build for this call."""
    (batch, n_queries, heads, _), n_keys = q.shape, v.shape[1]
    sizes, architecture = (_padded(q), _padded(v)), jit.architecture()
    if q.dtype == torch.bfloat16 and bias is None:
        workgroups = batch * heads * math.ceil(n_queries / 128)
        has_keys_to_split = math.ceil(n_keys / 64) >= (20 if workgroups < 24 else 56)
        if (architecture, sizes) == ("gfx942", (64, 64)) and has_keys_to_split and workgroups < 304:
            return "mha_split_keys"
        if (architecture, sizes) == ("gfx1250", (128, 128)):
            return "mha_gfx1250_assembly"
        if (architecture, sizes) == ("gfx950", (192, 128)):
            return "mha_opus"
        has_assembly = architecture in ("gfx942", "gfx950") and sizes in ((128, 128), (192, 128))
        if has_assembly and n_queries > 128:
            return "mha_assembly"
    dtype = "bf16" if q.dtype == torch.bfloat16 else "fp16"
    return f"mha_ck_{dtype}" + "_bias" * (bias is not None) + "_mask" * (causal and n_queries > 1)


def _padded(x):
    return -(-x.shape[3] // 8) * 8


def flash_attn_func(
    q,
    k,
    v,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1, 0),
    bias=None,
    alibi_slopes=None,
    deterministic=True,
    return_lse=False,
    return_attn_probs=False,
    how_v3_bf16_cvt=1,
):
    jit.enter("flash_attn_func", _module(q, v, causal, bias) + "_lse" * return_lse)
    received.append((q, k, v))
    if bias is not None and not ENABLE_CK:
        raise ValueError("the Triton kernel takes no bias")
    assert not (torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)))
    unused = dropout_p, window_size, alibi_slopes, return_attn_probs
    require(unused == (0, (-1, -1, 0), None, False), "the stand-in lacks this option")
    scores = _scores(q, k, v, softmax_scale, causal, bias)
    if q.shape[1] == 1 and q.shape[2] > k.shape[2] and bias is None:
        require(_padded(q) == _padded(v), "the regrouped result is reshaped with q's head size")
    weights = scores.softmax(-1).masked_fill(scores.isneginf().all(-1, True), 0)
    out = q.new_empty(*q.shape[:3], _padded(v))[..., : v.shape[3]]
    out.copy_(torch.einsum("bhqk,bkhd->bqhd", weights, _repeated(v, q)))
    return (out, scores.logsumexp(-1)) if return_lse else out


def _repeated(x, q):
    return x.float().repeat_interleave(q.shape[2] // x.shape[2], 2)


def _scores(q, k, v, softmax_scale, causal, bias=None):
    require(q.dtype in (torch.float16, torch.bfloat16), "only fp16 and bf16 are supported")
    require(q.dtype == k.dtype == v.dtype, "q, k and v must have one dtype")
    (batch, n_queries, heads, size), (_, n_keys, kv_heads, size_v) = q.shape, v.shape
    require(batch > 0 and v.shape[0] == batch, "the batch must be positive, and is not broadcast")
    require(k.shape == (batch, n_keys, kv_heads, size), "k has the wrong shape")
    require(max(size, size_v) <= 256, "the head size is at most 256")
    require(heads % kv_heads == 0, "the heads of k and v must divide those of q")

    scale = size**-0.5 if softmax_scale is None else softmax_scale
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), _repeated(k, q)) * scale
    if bias is not None:
        require(bias.shape == (n_queries, n_keys), "the bias must be [Sq, Sk]")
        require(bias.stride(1) == 1 or n_keys == 1, "the bias must have a contiguous last axis")
        require(bias.dtype == q.dtype, "the bias would be read as q's dtype")
        scores = scores + bias
    if causal:
        above = torch.ones(n_queries, n_keys, dtype=torch.bool).triu(n_keys - n_queries + 1)
        scores = scores.masked_fill(above.to(q.device), -math.inf)
    return scores * math.log2(math.e) * math.log(2)  # in base 2 the lowest finite values overflow


def _backward(dout, q, k, v, out, softmax_lse, dropout_p, scale, causal, left, right):
    """The three gradients and the rows' sums, in fp32. It trusts `out` and `softmax_lse`."""
    require((dropout_p, left, right) == (0, -1, -1), "the stand-in lacks this option")
    require(isinstance(scale, float), "the scale has no default")
    require(all(x.stride(3) == 1 for x in (dout, q, k, v, out)), "the last strides must be 1")
    require(q.shape[3] % 8 == 0 == v.shape[3] % 8, "head sizes must be multiples of 8")
    require(dout.dtype == out.dtype == q.dtype, "dout and out must have q's dtype")
    require(
        dout.shape == out.shape == (*q.shape[:3], v.shape[3]), "dout or out has the wrong shape"
    )
    require(
        softmax_lse.dtype == torch.float32 and softmax_lse.is_contiguous(), "the LSE is misread"
    )
    require(softmax_lse.shape == q.transpose(1, 2).shape[:3], "the LSE must be [B, H, Sq]")
    weights = (_scores(q, k, v, scale, causal) - softmax_lse[..., None]).exp()
    sums = torch.einsum("bqhd,bqhd->bhq", dout.float(), out.float())
    slopes = torch.einsum("bqhd,bkhd->bhqk", dout.float(), _repeated(v, q)) - sums[..., None]
    slopes = slopes * weights * scale
    dk, dv = (
        torch.einsum("bhqk,bqhd->bkhd", left, right.float()).unflatten(2, (k.shape[2], -1)).sum(3)
        for left, right in ((slopes, q), (weights, dout))
    )
    return torch.einsum("bhqk,bkhd->bqhd", slopes, _repeated(k, q)), dk, dv, sums


def mha_bwd(
    dout, q, k, v, out, softmax_lse, dropout_p, softmax_scale, is_causal, window_size_left,
    window_size_right, deterministic, dq=None, dk=None, dv=None,
):  # fmt: skip
    dtype = "bf16" if q.dtype == torch.bfloat16 else "fp16"
    jit.enter(
        "mha_bwd", f"mha_bwd_{dtype}" + "_mask" * is_causal + "_deterministic" * deterministic
    )
    options = dropout_p, softmax_scale, is_causal, window_size_left, window_size_right
    *gradients, sums = _backward(dout, q, k, v, out, softmax_lse, *options)
    return *(x.copy_(y) for x, y in zip((dq, dk, dv), gradients)), sums


def fmha_v3_bwd(
    dout, q, k, v, out, softmax_lse, dropout_p, softmax_scale, is_causal, window_size_left,
    window_size_right, deterministic, is_v3_atomic_fp32, how_v3_bf16_cvt, dq=None, dk=None, dv=None,
):  # fmt: skip
    """Assembly, which has no fallback, and adds to `dq`."""
    jit.enter("fmha_v3_bwd", "mha_bwd_assembly")
    size, size_v = q.shape[3], v.shape[3]
    has_kernel = {
        "gfx942": size == size_v and 64 <= size <= 192,
        "gfx950": (64 < size <= 128 or (size, size_v) == (192, 128)) and how_v3_bf16_cvt == 0,
    }
    require(has_kernel.get(jit.architecture()) and q.shape[1] > 16, "no assembly for this")
    require(is_v3_atomic_fp32 and not deterministic, "no assembly for this mode")
    options = dropout_p, softmax_scale, is_causal, window_size_left, window_size_right
    *gradients, sums = _backward(dout, q, k, v, out, softmax_lse, *options)
    return dq.add_(gradients[0]), dk.copy_(gradients[1]), dv.copy_(gradients[2]), sums
