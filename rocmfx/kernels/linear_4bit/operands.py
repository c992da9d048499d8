"""What every kernel does to a problem's operands before it multiplies them."""

import torch
from torch import Tensor

from rocmfx.kernels.base import Kernel, Tensors, Tile, why_not_gpu, why_not_half
from rocmfx.problems.linear_4bit import (
    OUR_SCALE_MODE,
    CodeBookWeight,
    DenseWeight,
    Linear4bit,
    Mxfp4Weight,
)
from rocmfx.problems.linear_gradients import ROUNDS_ITS_INPUT
from rocmfx.problems.mxfp4_quant import QUANTIZE
from rocmfx.targets import Target


def pack(problem: Linear4bit) -> Tensors:
    """Only a 16-bit weight is packed. Kernels read 4-bit weights where their library keeps them."""
    dense = (weight.values for weight in problem.weights if isinstance(weight, DenseWeight))
    return tuple(part for each in dense for part in QUANTIZE(each, OUR_SCALE_MODE, False, False))


class Trainable(Kernel[Linear4bit]):
    """A kernel that reads `pack`, and keeps it, so that the backward has the same weight."""

    def why_not_trained(self, problem: Linear4bit, target: Target) -> str | None:
        return why_not_trained(problem)

    def pack(self, problem: Linear4bit, target: Target) -> Tensors:
        return pack(problem)

    def apply_keeping(
        self,
        problem: Linear4bit,
        wanted: tuple[bool, ...],
        packs: Tensors,
        target: Target,
        tile: Tile,
    ) -> tuple[Tensors, Tensors]:
        return self.apply(problem, packs, target, tile), packs


def why_not_trained(problem: Linear4bit) -> str | None:
    return ROUNDS_ITS_INPUT if problem.input_scale_mode else why_not_plain(problem)


def why_not_plain(problem: Linear4bit) -> str | None:
    return None if problem.is_plain else "it takes one weight, with no activation or gate"


def weights_of(problem: Linear4bit, packs: Tensors) -> list[Mxfp4Weight | CodeBookWeight]:
    pairs = map(Mxfp4Weight, packs[::2], packs[1::2])
    return [next(pairs) if isinstance(each, DenseWeight) else each for each in problem.weights]


def quantised_input(problem: Linear4bit) -> tuple[Tensor, Tensor]:
    """The input's codes and scales. Siblings share this public op, and the next pass fuses it."""
    return QUANTIZE(problem.x, problem.input_scale_mode, False, problem.like_torchao)


def biases_of(problem: Linear4bit) -> list[Tensor | None]:
    return [None if bias is None else bias.contiguous() for bias in problem.biases]


def product_dtype(problem: Linear4bit) -> torch.dtype:
    """The dtype to decode into. W4A4 needs bf16, since its scales have fp32's range."""
    return torch.bfloat16 if problem.input_scale_mode else problem.x.dtype


def why_not(problem: Linear4bit, target: Target) -> str | None:
    """The limits that all the GPU kernels share."""
    if reason := why_not_gpu(target) or why_not_half(problem.x.dtype):
        return reason
    k = problem.x.shape[1]
    for weight, n in zip(problem.weights, problem.widths):
        stored = () if isinstance(weight, DenseWeight) else weight.tensors()
        if not all(x.is_contiguous() for x in stored):
            return "the weight's codes or scales are not contiguous"
        if n * k == 0:
            return f"the weight is empty (N={n}, K={k})"
        if n * k >= 2**32:
            return f"the weight has {n * k} elements, and offsets reach 2**32"
    return None


def why_w4a4(problem: Linear4bit, target: Target) -> str:
    rows = f"at any of M={problem.sizes[0]} rows"
    return f"both operands are MXFP4, which {target.name} multiplies without decoding, {rows}"


def why_not_w4a4(problem: Linear4bit, target: Target) -> str | None:
    """The limits of the kernels that give both operands to FP4 matrix instructions."""
    if not problem.input_scale_mode:
        return "it would quantise the input, which the model does not"
    if not target.fp4_matrix:
        return f"{target.name} has no FP4 matrix instructions"
    if isinstance(problem.weights[0], CodeBookWeight):
        return "bitsandbytes' formats are not MXFP4, and are never requantised"
    return why_not_plain(problem) or why_not(problem, target)
