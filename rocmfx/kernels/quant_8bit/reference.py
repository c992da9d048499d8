"""8-bit quantisation in plain PyTorch."""

from dataclasses import replace

import torch
from torch import Tensor

from rocmfx import accuracy
from rocmfx.kernels import producing
from rocmfx.kernels.base import Tensors
from rocmfx.problems.quant_8bit import Quant8bit, Steps

_STEPS = {
    "at_least": torch.maximum,
    "at_most": torch.minimum,
    "plus": torch.add,
    "times": torch.mul,
    "over": torch.div,
    "reciprocal": lambda x, _: x.reciprocal(),
    "fp16": lambda x, _: x.half().float(),
    "bf16": lambda x, _: x.bfloat16().float(),
}


def reference(problem: Quant8bit) -> Tensors:
    total = producing.total_of(problem)
    centred = total.float() - total.float().mean(-1, keepdim=True) if problem.centred else total
    value = producing.value_of(problem, centred)
    if problem.shift is not None:
        value = value.to(problem.product_dtype).float() + problem.shift.float()
    value = value.to(problem.dtype).contiguous()

    rule, blocks = problem.rule, value.float().view(-1, problem.block or value.shape[-1])
    peak = blocks.abs().amax(-1, keepdim=True)
    divisor = _after(rule.to_divisor, peak)
    scaled = _after(rule.to_code, blocks * divisor if rule.multiplies else blocks / divisor)
    codes = (scaled.round() if problem.format == torch.int8 else scaled).to(problem.format)
    scales = _after(rule.to_scale, peak).to(problem.scale_dtype)
    return codes.view(value.shape), scales.flatten(), *producing.kept(problem, total, value)


def _after(steps: Steps, x: Tensor) -> Tensor:
    for name, number in steps:
        x = _STEPS[name](x, x.new_full([1], number))  # type: ignore[operator]
    return x


def compare_scales(plain: Tensor, precise: Tensor | None) -> accuracy.Expected:
    """A scale follows one element, which fusing may round the other way in 16 bits."""
    expected = accuracy.floats(plain, precise)
    return replace(expected, allowed=max(expected.allowed, torch.finfo(torch.bfloat16).eps))
