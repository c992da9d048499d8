"""`flash_attn_func`, in the layout [B, S, H, D], with a causal mask that ends bottom-right."""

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
    jit.enter("flash_attn_func", _module(q, v, causal, bias))
    received.append((q, k, v))
    if bias is not None and not ENABLE_CK:
        raise ValueError("the Triton kernel takes no bias")
    assert not (torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)))
    unused = dropout_p, window_size, alibi_slopes, return_lse, return_attn_probs
    require(unused == (0, (-1, -1, 0), None, False, False), "the stand-in lacks this option")
    require(q.dtype in (torch.float16, torch.bfloat16), "only fp16 and bf16 are supported")
    require(q.dtype == k.dtype == v.dtype, "q, k and v must have one dtype")
    (batch, n_queries, heads, size), (_, n_keys, kv_heads, size_v) = q.shape, v.shape
    require(batch > 0 and v.shape[0] == batch, "the batch must be positive, and is not broadcast")
    require(k.shape == (batch, n_keys, kv_heads, size), "k has the wrong shape")
    require(max(size, size_v) <= 256, "the head size is at most 256")
    require(heads % kv_heads == 0, "the heads of k and v must divide those of q")
    if n_queries == 1 and heads > kv_heads and bias is None:
        require(_padded(q) == _padded(v), "the regrouped result is reshaped with q's head size")

    k, v = (x.float().repeat_interleave(heads // kv_heads, 2) for x in (k, v))
    scale = size**-0.5 if softmax_scale is None else softmax_scale
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k) * scale
    if bias is not None:
        require(bias.shape == (n_queries, n_keys), "the bias must be [Sq, Sk]")
        require(bias.stride(1) == 1 or n_keys == 1, "the bias must have a contiguous last axis")
        require(bias.dtype == q.dtype, "the bias would be read as q's dtype")
        scores = scores + bias
    if causal:
        above = torch.ones(n_queries, n_keys, dtype=torch.bool).triu(n_keys - n_queries + 1)
        scores = scores.masked_fill(above.to(q.device), -math.inf)
    scores = scores * math.log2(math.e)  # in which the lowest finite values overflow
    weights = (scores * math.log(2)).softmax(-1).masked_fill(scores.isneginf().all(-1, True), 0)
    out = q.new_empty(batch, n_queries, heads, _padded(v))[..., :size_v]
    return out.copy_(torch.einsum("bhqk,bkhd->bqhd", weights, v))
