"""The gradients of Linear on frozen 8-bit weights, which are expanded anew and never saved."""

import random
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rocmfx import targets
from rocmfx.kernels import codes
from rocmfx.kernels.base import Kernel, Operation, Tensors, Tile, why_not_gpu, why_not_half
from rocmfx.kernels.gate_rules import META, GateRules, any_size
from rocmfx.kernels.gradients import by_autograd
from rocmfx.kernels.linear import frozen
from rocmfx.kernels.linear.examples import random_linear
from rocmfx.kernels.linear.tiles import FEW_ROWS
from rocmfx.kernels.linear_8bit import operands, vendor
from rocmfx.kernels.linear_8bit.examples import BLOCKS, INT8, random_linear_8bit
from rocmfx.kernels.linear_8bit.reference import reference
from rocmfx.kernels.ops import launcher
from rocmfx.problems.linear_8bit import Linear8bit, Weight8bit, stored
from rocmfx.problems.linear_gradients import Linear8bitGradients
from rocmfx.targets import Target


class _Backward(Kernel[Linear8bitGradients]):
    @abstractmethod
    def expanded(
        self, weight: Weight8bit, dtype: torch.dtype, upstream: Tensor, target: Target
    ) -> Tensor:
        """The weight in `dtype`. Waiting for `upstream` keeps it in the backward."""

    def refusal(self, problem: Linear8bitGradients, target: Target) -> str | None:
        return operands.why_not_trained(problem.forward) or frozen.why_not_frozen(problem)

    def why_not_timed(self, problem: Linear8bitGradients, target: Target) -> str | None:
        return frozen.why_not_twice(problem.forward.rows, FEW_ROWS)

    def apply(
        self, problem: Linear8bitGradients, packs: Tensors, target: Target, tile: Tile
    ) -> Tensors:
        coded = operands.coded(problem.forward, problem.kept, target)
        weights = (
            self.expanded(weight, stored(coded.x).dtype, upstream, target)
            for weight, upstream in zip(coded.weights, problem.upstream)
            if isinstance(weight, Weight8bit)
        )
        return frozen.gradients(problem, weights)


class TritonLinear8bitBackward(_Backward):
    """Triton expands each weight, and the vendor's GEMM multiplies by it."""

    name = "triton.linear_8bit_backward"

    def refusal(self, problem: Linear8bitGradients, target: Target) -> str | None:
        reason = super().refusal(problem, target) or why_not_gpu(target)
        return reason or why_not_half(stored(problem.forward.x).dtype)

    def expanded(
        self, weight: Weight8bit, dtype: torch.dtype, upstream: Tensor, target: Target
    ) -> Tensor:
        return _expand_after(upstream, weight.codes, dtype, weight.scales, weight.block, target.key)


@launcher("expand_8bit", lambda after, codes, dtype, *_: codes.new_empty(codes.shape, dtype=dtype))
def _expand_after(
    after: Tensor,
    codes: Tensor,
    dtype: torch.dtype,
    scales: Tensor,
    block: Sequence[int],
    target: str,
) -> Tensor:
    weight = Weight8bit(codes, scales.contiguous(), (block[0], block[1]))
    return vendor.expanded(weight, dtype, targets.of_key(target))


class AtenLinear8bitBackward(_Backward):
    """For `quantize`, where Triton cannot run."""

    name = "aten.linear_8bit_backward"

    def is_relevant(self, problem: Linear8bitGradients, target: Target) -> bool:
        return why_not_gpu(target) is not None

    def refusal(self, problem: Linear8bitGradients, target: Target) -> str | None:
        reason = super().refusal(problem, target)
        return reason or (None if problem.kept else "the graph already does this")

    def expanded(
        self, weight: Weight8bit, dtype: torch.dtype, upstream: Tensor, target: Target
    ) -> Tensor:
        raw, scales = frozen.copied_after(weight.tensors(), upstream)
        return codes.dequantize(replace(weight, codes=raw, scales=scales), dtype)


def _examples(device: torch.device) -> Iterator[Linear8bitGradients]:
    biased = random_linear_8bit(device, 7, [72], 320, INT8, bias=True, dtype=torch.float16)
    yield frozen.example(Linear8bitGradients, biased, trains_biases=True)
    merged = random_linear_8bit(device, 16, [256, 192], 256, block=BLOCKS)
    yield frozen.example(Linear8bitGradients, merged)
    plain = random_linear(device, 48, [128], 256)
    dense = Linear8bit(plain.x, plain.weights, plain.biases, plain.x.dtype)
    kept = codes.quantized(plain.weights[0]).tensors()
    yield frozen.example(Linear8bitGradients, dense, tuple(kept))


def _random_problem(rng: random.Random) -> Linear8bitGradients:
    rows, width, depth = any_size(rng, 256), any_size(rng, 2**14), any_size(rng, 2**14)
    return frozen.example(Linear8bitGradients, random_linear_8bit(META, rows, [width], depth))


OPERATION = Operation(
    Linear8bitGradients,
    by_autograd(reference),
    [TritonLinear8bitBackward(), AtenLinear8bitBackward()],
    _examples,
    GateRules(random_problem=_random_problem),
)
