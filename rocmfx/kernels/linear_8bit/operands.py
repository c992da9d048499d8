"""What every kernel does to a problem's operands before it multiplies them."""

from dataclasses import replace

import torch
from torch import Tensor

from rocmfx.kernels import codes
from rocmfx.kernels.base import Kernel, Tensors, Tile
from rocmfx.kernels.linear import frozen
from rocmfx.problems.linear_8bit import Linear8bit, Weight8bit, stored
from rocmfx.problems.linear_gradients import ROUNDS_ITS_INPUT
from rocmfx.problems.quant_8bit import WHOLE, our_rule
from rocmfx.targets import Target


def is_dense(problem: Linear8bit) -> bool:
    """Whether the weights are 16-bit ones, which the `quantize` option is to quantise."""
    return isinstance(problem.weights[0], Tensor)


def pack(problem: Linear8bit, target: Target) -> Tensors:
    """The codes and scales of each 16-bit weight. 8-bit weights are read where they lie."""
    dense = (codes.quantized(x, target) for x in problem.weights if isinstance(x, Tensor))
    return tuple(tensor for weight in dense for tensor in weight.tensors())


class Trainable(Kernel[Linear8bit]):
    """A kernel that reads `pack`, and keeps it, so that the backward has the same weights."""

    def why_not_trained(self, problem: Linear8bit, target: Target) -> str | None:
        too_long = None if is_dense(problem) else frozen.why_too_long(problem.rows)
        return why_not_trained(problem) or too_long

    def pack(self, problem: Linear8bit, target: Target) -> Tensors:
        return pack(problem, target)

    def apply_keeping(
        self,
        problem: Linear8bit,
        wanted: tuple[bool, ...],
        packs: Tensors,
        target: Target,
        tile: Tile,
    ) -> tuple[Tensors, Tensors]:
        return self.apply(problem, packs, target, tile), packs


def why_not_trained(problem: Linear8bit) -> str | None:
    is_rounded = problem.quantizes_x or isinstance(problem.x, Weight8bit)
    return ROUNDS_ITS_INPUT if is_rounded else frozen.why_not_bare(problem)


def coded(problem: Linear8bit, packs: Tensors, target: Target) -> Linear8bit:
    """The same problem with codes for all that stands for its quantisation.

    Siblings share the input's, and the pass for quantisers fuses it with what made the input.
    """
    if not is_dense(problem):
        return problem
    weights = tuple(Weight8bit(*pair, (1, WHOLE)) for pair in zip(packs[::2], packs[1::2]))
    x, quantizer = problem.x, problem.quantizer
    if problem.quantizes_x and quantizer:
        format = codes.own_format(target)
        rule = our_rule(codes.LIMIT / (1 if format == torch.float8_e4m3fn else 2), stored(x).device)
        quantizer = replace(quantizer, format=format, rule=rule)
    elif problem.quantizes_x and isinstance(x, Tensor):
        x = codes.quantized(x, target)
    return replace(problem, x=x, weights=weights, quantizes_x=False, quantizer=quantizer)


def formats(problem: Linear8bit, target: Target) -> tuple[torch.dtype | None, torch.dtype]:
    """Those of the input, which is None in 16 bits, and of the weights, once they are `coded`."""
    ours = codes.own_format(target)
    x, weight = problem.x, problem.weights[0]
    of_x = x.codes.dtype if isinstance(x, Weight8bit) else ours if problem.quantizes_x else None
    if of_x is None and problem.quantizer:
        of_x = problem.quantizer.format
    return of_x, weight.codes.dtype if isinstance(weight, Weight8bit) else ours


def is_native(problem: Linear8bit, target: Target) -> bool:
    """Whether both operands can go to the matrix unit as 8-bit codes."""
    x, weight = formats(problem, target)
    if x is None or torch.int8 in (x, weight):
        return x == weight
    return all(codes.decoding(each, target).unit != "none" for each in (x, weight))


def block_depths(problem: Linear8bit) -> list[int]:
    """The lengths along K of the blocks that share a scale, for those that are not all of K."""
    weight = problem.weights[0]
    sizes = x_block(problem)[1], weight.block[1] if isinstance(weight, Weight8bit) else WHOLE
    return [size for size in sizes if size != WHOLE]


def x_block(problem: Linear8bit) -> tuple[int, int]:
    """The elements of the input that share a scale."""
    if problem.quantizer:
        return 1, problem.quantizer.block
    return problem.x.block if isinstance(problem.x, Weight8bit) else (WHOLE, WHOLE)


def longest_run(problem: Linear8bit) -> int:
    """The longest power of two along K that lies within one block of every scale."""
    return min((size & -size for size in block_depths(problem)), default=2**30)


def by_row(matrix: Weight8bit) -> Tensor:
    """Its scales as fp32 `[rows, 1]`, for a matrix whose scales do not change along K."""
    scales, count = matrix.scales.float(), matrix.codes.shape[0]
    if matrix.block[0] not in (1, WHOLE):
        scales = scales.repeat_interleave(matrix.block[0], 0)[:count]
    return scales.expand(count, 1).contiguous()
