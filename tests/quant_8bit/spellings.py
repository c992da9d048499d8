"""Quantisers as libraries and models write them, and a comparison of their results."""

import torch

FN, FNUZ, E5M2 = torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2


def by_hand(x, limit=448):
    scale = x.float().abs().amax(-1, keepdim=True).clamp(1e-12, 100) / limit
    return (x.float() / scale).clamp(-limit, limit).to(FN), scale


def in_place(x):
    gain = 127 / x.float().abs().amax(-1, keepdim=True).clamp_(min=1e-5)
    return (x * gain).round_().clamp_(-128, 127).to(torch.int8), gain.reciprocal()


def by_block(x):
    """With a product for the quotient, and no clamp before the cast."""
    blocks = x.view(-1, x.shape[-1] // 128, 128)
    peak = blocks.abs().float().amax(2).clamp(1e-4)
    return (blocks * (448.0 / peak.unsqueeze(2))).to(FN).view(x.shape), peak / 448.0


def repeated(x):
    scale = x.unflatten(-1, (-1, 64)).abs().amax(-1).float() / 240
    return (x / scale.repeat_interleave(64, -1)).clamp(-240, 240).to(FNUZ), scale


def in_16_bits(x):
    scale = x.abs().max(-1).values / 120 + 1e-3
    return torch.round(x / scale[..., None]).to(torch.int8), scale


def hard_rows(k, dtype=torch.bfloat16):
    """Ordinary rows, then zeros, tiny values, an outlier, an infinity and a NaN."""
    x = torch.randn(9, k) * 10
    x[4], x[5], x[6, 1], x[7, 2], x[8, 3] = 0, x[5] * 1e-20, 3e4, -torch.inf, torch.nan
    x[0, 0] = -0.0
    return x.to(dtype)


def assert_same_bits(got, wanted):
    """But for which NaN it is."""
    for a, b in zip(got, wanted, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        a, b = a.float(), b.float()
        assert torch.equal(a.isnan(), b.isnan())
        assert torch.equal(*(x[~b.isnan()].view(torch.int32) for x in (a, b)))
