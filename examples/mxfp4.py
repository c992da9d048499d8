"""Quantise to MXFP4 in one kernel with the add and norm before it, and run a layer in 4 bits."""

import torch
from machine import DEVICE, OPTIONS

import rocmfx

torch.set_grad_enabled(False)
norm, layer = (
    x.to(DEVICE, torch.bfloat16) for x in (torch.nn.RMSNorm(256), torch.nn.Linear(256, 128))
)
x, residual = torch.randn(2, 16, 256).to(DEVICE, torch.bfloat16)


def error(got, exact):
    return f"{(got - exact).float().norm() / exact.float().norm():.1%}"


@torch.compile(backend="rocmfx", options=OPTIONS)
def add_norm_quantise(x, residual):
    return rocmfx.quantize_mxfp4(norm(x + residual))


codes, scales = add_norm_quantise(x, residual)
print("MXFP4's error:", error(rocmfx.dequantize_mxfp4(codes, scales, x.dtype), norm(x + residual)))

# Lossy, so it has to be asked for. The layer's own weight is not changed.
in_4_bits = torch.compile(layer, backend="rocmfx", options=OPTIONS | {"quantize": "mxfp4_w4a16"})
print("A layer's error with 4-bit weights:", error(in_4_bits(x), layer(x)))
print(rocmfx.report())
