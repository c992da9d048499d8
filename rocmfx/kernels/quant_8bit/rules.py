"""Repeating the steps of a library's rule for scales and codes, in a kernel."""

from typing import Any

from rocmfx import _triton
from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels import producing
from rocmfx.problems.quant_8bit import Rule, Step, Steps
from rocmfx.targets import Target

_TAME, _LEAST_NORMAL = tl.constexpr(2.0**40), tl.constexpr(2.0**-126)


def why_inexact(target: Target) -> str | None:
    """On NVIDIA, Triton 3.5 flushes a quotient's subnormal operands to zero."""
    return _triton.why_older_than((3, 6), "exact division") if target.vendor == "nvidia" else None


def as_text(steps: Steps) -> str:
    """As the argument `STEPS` below: Triton takes no nested tuple as a constant."""
    return " ".join(f"{name} {number!r}" for name, number in steps)


def from_lists(given: list[Any]) -> Rule:
    """A rule that has been through JSON."""
    *chains, multiplies = given
    to_scale, to_divisor, to_code = (tuple(Step(*step) for step in chain) for chain in chains)
    return Rule(to_scale, to_divisor, to_code, multiplies)


@triton.constexpr_function
def _count(steps: str) -> int:
    return len(steps.split()) // 2


@triton.constexpr_function
def _name(steps: str, index: int) -> str:
    return steps.split()[2 * index]


@triton.constexpr_function
def _number(steps: str, index: int) -> float:
    return float(steps.split()[2 * index + 1])


@triton.jit
def after(x: tl.tensor, STEPS: tl.constexpr) -> tl.tensor:
    for index in tl.static_range(_count(STEPS)):
        x = _after_step(x, _name(STEPS, index), _number(STEPS, index))
    return x


@triton.jit
def quotients(blocks: tl.tensor, divisors: tl.tensor, peaks: tl.tensor) -> tl.tensor:
    """Each block over its divisor, correctly rounded wherever that is near any code but zero.

    With a correctly rounded reciprocal, one step of correction gives the rounded quotient, unless
    something overflows or underflows (Brisebarre, Muller and Raina, 2004).
    """
    least = tl.where(peaks == 0, _LEAST_NORMAL, 1 / _TAME)
    is_tame = (divisors >= least) & (divisors < _TAME) & (peaks < _TAME)
    divisors = divisors[:, :, None]
    if tl.min(is_tame.to(tl.int32)) == 1:
        reciprocals = _after_step(divisors, "reciprocal", 0.0)
        rough = blocks * reciprocals
        # With the signs this way round, -0 stays -0.
        found = tl.fma(tl.fma(rough, divisors, blocks * -1.0), reciprocals * -1.0, rough)
    else:
        found = tl.div_rn(blocks, divisors.broadcast_to(blocks.shape))
    return found


@triton.jit
def prepared(divisors: tl.tensor) -> tl.tuple:
    """For `divided`: a power of two that brings each near 1, the product, and its reciprocal."""
    exponents = divisors.to(tl.int32, bitcast=True) & 0x7F800000
    powers = tl.maximum(0x7F000000 - exponents, 0x00800000).to(tl.float32, bitcast=True)
    near_one = divisors * powers
    return powers, near_one, _after_step(near_one, "reciprocal", 0.0)


@triton.jit
def divided(x: tl.tensor, by: tl.tuple) -> tl.tensor:
    """`quotients` with no branch or barrier, for a pipelined loop. `by` is from `prepared`."""
    x *= by[0]
    rough = x * by[2]
    found = tl.fma(tl.fma(rough, by[1], x * -1.0), by[2] * -1.0, rough)
    # Only an infinity or a zero divisor makes the correction NaN, and they need none.
    return tl.where(found != found, rough, found)


@triton.jit
def _after_step(x: tl.tensor, NAME: tl.constexpr, NUMBER: tl.constexpr) -> tl.tensor:
    number = tl.full(x.shape, NUMBER, tl.float32)
    if NAME == "at_least":
        x = tl.maximum(x, number, propagate_nan=tl.PropagateNan.ALL)
    elif NAME == "at_most":
        x = tl.minimum(x, number, propagate_nan=tl.PropagateNan.ALL)
    elif NAME == "plus":
        x = x + number
    elif NAME == "times":
        x = x * number
    elif NAME == "over":
        x = tl.div_rn(x, number)
    elif NAME == "reciprocal":
        x = tl.div_rn(tl.full(x.shape, 1.0, tl.float32), x)
    elif NAME == "fp16":
        x = producing.rounded(x, tl.float16)
    else:
        tl.static_assert(NAME == "bf16")
        x = producing.rounded(x, tl.bfloat16)
    return x
