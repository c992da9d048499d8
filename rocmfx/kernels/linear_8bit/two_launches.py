"""The quantiser's own kernel, then the product: what a quantiser in the prologue has to beat."""

from dataclasses import replace

from torch import Tensor

from rocmfx.kernels.base import Tensors, Tile
from rocmfx.kernels.linear_8bit import launching, operands, quantising
from rocmfx.kernels.linear_8bit.triton_kernel import TritonLinear8bit
from rocmfx.kernels.quant_8bit.triton_kernel import TritonQuantizer8bit
from rocmfx.problems.linear_8bit import Linear8bit, stored
from rocmfx.problems.parts import Joined
from rocmfx.problems.quant_8bit import Quant8bit
from rocmfx.targets import Target

_QUANTISER = TritonQuantizer8bit()


class QuantThenLinear8bit(TritonLinear8bit):
    """Only timing both launches together shows how much of the first the second one hides."""

    name = "triton.quant_then_linear_8bit"
    parts = frozenset(("quantiser", "branch", "norm", "residuals"))

    def is_relevant(self, problem: Linear8bit, target: Target) -> bool:
        return problem.quantizer is not None

    def refusal(self, problem: Linear8bit, target: Target) -> str | None:
        if problem.quantizer is None:
            return "there is no quantiser to launch"
        if problem.joined and problem.joined.branch and problem.joined.branch.norm:
            return "the quantiser's kernel cannot include the branch's norm"
        return super().refusal(problem, target) or _QUANTISER.refusal(_first(problem), target)

    def why_not_by_default(self, problem: Linear8bit, target: Target) -> str | None:
        return "it saves no launch, so it is only there to be timed"

    def tiles(self, problem: Linear8bit, target: Target) -> list[Tile]:
        x, quantizer = stored(problem.x), problem.quantizer
        assert quantizer is not None
        codes = x.new_empty(x.shape, dtype=operands.formats(problem, target)[0])
        scales = x.new_empty(x.numel() // (quantizer.block or problem.depth))
        return [*super().tiles(_second(problem, codes, scales), target)]

    def apply(self, problem: Linear8bit, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        problem = operands.coded(problem, packs, target)
        codes, scales, *totals = _QUANTISER.apply(_first(problem), (), target, ())
        return *launching.solve(_second(problem, codes, scales), target, tile), *totals


def _first(problem: Linear8bit) -> Quant8bit:
    x, joined, quantizer = stored(problem.x), problem.joined or Joined(), problem.quantizer
    assert quantizer is not None
    first = quantising.by_itself(quantizer, x, joined.norm)
    if joined.branch is None:
        return first
    return replace(first, residual=joined.branch.residual, keep_total=x.dtype)


def _second(problem: Linear8bit, codes: Tensor, scales: Tensor) -> Linear8bit:
    assert problem.quantizer is not None
    x = quantising.as_input(codes, scales, problem.quantizer.block)
    joined = problem.joined and Joined(residuals=problem.joined.residuals)
    return replace(problem, x=x, joined=joined, quantizer=None, quantizes_x=False)
