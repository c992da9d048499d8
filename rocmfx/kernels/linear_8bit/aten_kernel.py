"""Plain PyTorch on 8-bit packs, for the `quantize` option."""

from rocmfx.kernels.base import Tensors, Tile
from rocmfx.kernels.linear.reference import activated
from rocmfx.kernels.linear_8bit import operands, vendor
from rocmfx.kernels.linear_8bit.reference import reference
from rocmfx.problems.linear_8bit import Linear8bit, Weight8bit
from rocmfx.targets import Target


class AtenLinear8bit(operands.Trainable):
    """`_scaled_mm` where it can run. Elsewhere it decodes the whole weight on each call, which lets
    `quantize` mean the same on a CPU."""

    name = "aten.linear_8bit"

    def is_relevant(self, problem: Linear8bit, target: Target) -> bool:
        return operands.is_dense(problem)

    def refusal(self, problem: Linear8bit, target: Target) -> str | None:
        return None if operands.is_dense(problem) else "the graph already does this"

    def apply(self, problem: Linear8bit, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        coded = operands.coded(problem, packs, target)
        x, weights = coded.x, [each for each in coded.weights if isinstance(each, Weight8bit)]
        if not isinstance(x, Weight8bit) or vendor.why_no_scaled_mm(coded, target):
            return reference(coded)
        products = [vendor.scaled_mm(x, *pair) for pair in zip(weights, coded.biases)]
        return activated(coded, products)
