"""Activations that kernels apply to fp32 values before they store them. All keep NaN."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from rocmfx._triton.triton_language import tl, triton

REFERENCES: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": torch.relu,
    "relu6": F.relu6,
    "relu_squared": lambda x: torch.relu(x).square(),
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "hardswish": F.hardswish,
}

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def times_sigmoid(x: tl.tensor, slope: tl.tensor) -> tl.tensor:
    """`x * sigmoid(slope * x)`. The square of a root takes fewer instructions than a division."""
    root = tl.rsqrt(1 + tl.exp2(x * (slope * -_LOG2_E)))
    return x * root * root


@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif NAME == "relu6":
        x = tl.where(x < 0, 0.0, tl.where(x > 6, 6.0, x))
    elif NAME == "relu_squared":
        x = tl.where(x < 0, 0.0, x * x)
    elif NAME == "silu":
        x = times_sigmoid(x, 1.0)
    elif NAME == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif NAME == "gelu_tanh":  # (1 + tanh(u)) / 2 is the sigmoid of 2u
        x = times_sigmoid(x, 1.5957691216057308 + 1.5957691216057308 * 0.044715 * x * x)
    elif NAME == "hardswish":
        x = x * tl.minimum(tl.maximum(x + 3, 0.0), 6.0) * (1 / 6)
    else:
        tl.static_assert(NAME == "none")
    return x


@triton.jit
def times_sigmoid_slope(x: tl.tensor, slope: tl.tensor, growth: tl.tensor) -> tl.tensor:
    """The derivative of `times_sigmoid`, given `growth`, which is that of `slope * x`."""
    root = tl.rsqrt(1 + tl.exp2(x * (slope * -_LOG2_E)))
    sigmoid = root * root
    return sigmoid + sigmoid * (1 - sigmoid) * x * growth


@triton.jit
def activation_gradient(gradient: tl.tensor, x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """The gradient of `x`, from that of `activate(x, NAME)`."""
    if NAME == "relu":
        gradient = tl.where(x <= 0, 0.0, gradient)
    elif NAME == "relu6":
        gradient = tl.where((x <= 0) | (x >= 6), 0.0, gradient)
    elif NAME == "relu_squared":
        gradient = tl.where(x <= 0, 0.0, 2 * x * gradient)
    elif NAME == "silu":
        gradient *= times_sigmoid_slope(x, 1.0, 1.0)
    elif NAME == "gelu":
        density = 0.3989422804014327 * tl.exp2(x * x * (-0.5 * _LOG2_E))
        gradient *= 0.5 * (1 + tl.erf(x * 0.7071067811865476)) + x * density
    elif NAME == "gelu_tanh":
        cubic = 1.5957691216057308 * 0.044715 * x * x
        gradient *= times_sigmoid_slope(
            x, 1.5957691216057308 + cubic, 1.5957691216057308 + 3 * cubic
        )
    elif NAME == "hardswish":
        gradient = tl.where(x <= -3, 0.0, tl.where(x < 3, gradient * (x * (1 / 3) + 0.5), gradient))
    else:
        tl.static_assert(NAME == "none")
    return gradient
