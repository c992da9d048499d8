"""Repeating the steps of a library's rule for scales and codes, in a kernel."""

from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels import producing
from rocmfx.problems.quant_8bit import Steps

_TAME, _LEAST_NORMAL = tl.constexpr(2.0**40), tl.constexpr(2.0**-126)


def as_text(steps: Steps) -> str:
    """As the argument `STEPS` below: Triton takes no nested tuple as a constant."""
    return " ".join(f"{name} {number!r}" for name, number in steps)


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
