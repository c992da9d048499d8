"""The gating between the two products of experts, in fp32, and its gradients.

`S` has the fields of a `Gating`.
"""

from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels.activations import (
    activate,
    activation_gradient,
    times_sigmoid,
    times_sigmoid_slope,
)


@triton.jit
def _clamp(x: tl.tensor, BOUNDS: tl.constexpr) -> tl.tensor:
    """It keeps NaN."""
    if BOUNDS[0] != float("-inf"):
        x = tl.where(x < BOUNDS[0], BOUNDS[0], x)
    if BOUNDS[1] != float("inf"):
        x = tl.where(x > BOUNDS[1], BOUNDS[1], x)
    return x


@triton.jit
def marked(x: tl.tensor, BOUNDS: tl.constexpr) -> tl.tensor:
    """With an infinity for each value past a bound, so that no rounding moves one across."""
    y = x
    if BOUNDS[0] != float("-inf"):
        y = tl.where(x < BOUNDS[0], float("-inf"), y)
    if BOUNDS[1] != float("inf"):
        y = tl.where(x > BOUNDS[1], float("inf"), y)
    return y


@triton.jit
def _clamp_gradient(gradient: tl.tensor, x: tl.tensor, BOUNDS: tl.constexpr) -> tl.tensor:
    """`x` is `marked`. As in PyTorch, nothing passes where it is NaN."""
    if BOUNDS[0] != float("-inf"):
        gradient = tl.where(x > float("-inf"), gradient, 0.0)
    if BOUNDS[1] != float("inf"):
        gradient = tl.where(x < float("inf"), gradient, 0.0)
    return gradient


@triton.jit
def _activation(x: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return activate(x, S.activation) if S.slope == 1 else times_sigmoid(x, S.slope)


@triton.jit
def activated(gate: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return _clamp(_activation(_clamp(gate, S.before), S), S.after)


@triton.jit
def shifted(up: tl.tensor, S: tl.constexpr) -> tl.tensor:
    up = _clamp(up, S.up_bounds)
    if S.up_offset != 0:
        up += S.up_offset
    return up


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, S: tl.constexpr) -> tl.tensor:
    up = shifted(up, S)
    return activated(gate, S) * up


@triton.jit
def gate_gradient(gradient: tl.tensor, gate: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """From that of `activated`, for a `marked` gate."""
    x = _clamp(gate, S.before)
    gradient = _clamp_gradient(gradient, marked(_activation(x, S), S.after), S.after)
    if S.slope == 1:
        gradient = activation_gradient(gradient, x, S.activation)
    else:
        gradient *= times_sigmoid_slope(x, S.slope, S.slope)
    return _clamp_gradient(gradient, gate, S.before)


@triton.jit
def up_gradient(gradient: tl.tensor, up: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """From that of `shifted`, for a `marked` up."""
    return _clamp_gradient(gradient, up, S.up_bounds)
