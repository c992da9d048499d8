"""MXFP4 quantisers. As in aiter, the mode is always `even`, and NaN is not carried to the scale."""

import torch

from aiter import jit

_SIZES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
_EVENS_FIRST = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])


def _quantize(x):
    assert x.dim() == 2 and x.shape[1] % 32 == 0, "would read past a row's end"
    assert x.numel(), "would launch an empty grid"
    blocks = x.double().nan_to_num(0, 2.0**130, -(2.0**130)).unflatten(1, (-1, 32))
    mantissa, exponent = torch.frexp(blocks.abs().amax(-1, keepdim=True))
    scales = torch.where(mantissa == 0, 0, exponent + 124 + (mantissa >= 0.875)).clamp(0, 254)
    sizes = blocks.abs() * 2.0 ** (127 - scales.double())
    codes = _EVENS_FIRST[(sizes[..., None] - _SIZES[_EVENS_FIRST]).abs().argmin(-1)]
    codes = (codes + 8 * blocks.signbit()).flatten(1)
    return (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), scales.squeeze(-1).byte()


def dynamic_mxfp4_quant(*, x, scaling_mode="even"):
    jit.enter("dynamic_mxfp4_quant", f"quant_{x.dtype}_{x.shape[1]}")
    codes, scales = _quantize(x)
    return codes, scales.t().contiguous().t()


def fused_rms_mxfp4_quant(*, x1, x1_weight, x1_epsilon, res1=None, output_unquantized_inp1=False):
    options = "_residual" * (res1 is not None) + "_value" * output_unquantized_inp1
    jit.enter("fused_rms_mxfp4_quant", f"rms_quant_{x1.dtype}_{x1.shape[1]}{options}")
    assert len(x1) * x1.stride(0) <= 2**31, "32-bit offsets would wrap"
    assert all(x is None or x.stride(-1) == 1 for x in (x1, x1_weight, res1)), "assumed unchecked"
    assert x1_weight.shape == x1.shape[1:] and (res1 is None or res1.shape == x1.shape)
    total = x1.float() if res1 is None else x1.float() + res1.float()
    normed = total * torch.rsqrt(total.square().mean(1, True) + x1_epsilon) * x1_weight.float()
    value = normed.to(x1.dtype) if output_unquantized_inp1 else None
    return _quantize(normed), value, None, None if res1 is None else total.to(x1.dtype)
