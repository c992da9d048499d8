"""The gradients of Linear on a frozen 4-bit weight, which is expanded anew and never saved."""

import random
from collections.abc import Iterator

import torch
from torch import Tensor

from rocmfx.kernels.base import Kernel, Operation, Tensors, Tile, why_not_gpu
from rocmfx.kernels.gate_rules import META, GateRules, any_size, meta_tensor
from rocmfx.kernels.gradients import by_autograd
from rocmfx.kernels.linear import frozen
from rocmfx.kernels.linear_4bit import expanding, operands
from rocmfx.kernels.linear_4bit.examples import code_book_weight, mxfp4_weight
from rocmfx.kernels.linear_4bit.reference import decoded, reference
from rocmfx.problems.linear_4bit import DenseWeight, Linear4bit, Mxfp4Weight
from rocmfx.problems.linear_gradients import Linear4bitGradients
from rocmfx.targets import Target

_MOST_MXFP4_ROWS = 256


class TritonLinear4bitBackward(Kernel[Linear4bitGradients]):
    """Triton expands the weight, and the vendor's GEMM multiplies by it."""

    name = "triton.linear_4bit_backward"

    def refusal(self, problem: Linear4bitGradients, target: Target) -> str | None:
        return _why_not(problem) or operands.why_not(problem.forward, target)

    def why_not_timed(self, problem: Linear4bitGradients, target: Target) -> str | None:
        """Inductor decodes MXFP4 once, and saves it. bitsandbytes decodes twice, as we do."""
        is_saved = isinstance(problem.forward.weights[0], Mxfp4Weight)
        return (
            frozen.why_not_twice(problem.forward.sizes[0], _MOST_MXFP4_ROWS) if is_saved else None
        )

    def apply(
        self, problem: Linear4bitGradients, packs: Tensors, target: Target, tile: Tile
    ) -> Tensors:
        (weight,) = operands.weights_of(problem.forward, problem.kept)
        weights = (expanding.expanded_after(x, weight, target) for x in problem.upstream)
        return frozen.gradients(problem, weights)


class AtenLinear4bitBackward(Kernel[Linear4bitGradients]):
    """For `quantize`, where Triton cannot run."""

    name = "aten.linear_4bit_backward"

    def is_relevant(self, problem: Linear4bitGradients, target: Target) -> bool:
        return why_not_gpu(target) is not None

    def refusal(self, problem: Linear4bitGradients, target: Target) -> str | None:
        return _why_not(problem) or (None if problem.kept else "the graph already does this")

    def apply(
        self, problem: Linear4bitGradients, packs: Tensors, target: Target, tile: Tile
    ) -> Tensors:
        def expanded(upstream: Tensor) -> Tensor:
            codes, scales = frozen.copied_after(problem.kept, upstream)
            return decoded(Mxfp4Weight(codes, scales), upstream.dtype)

        return frozen.gradients(problem, map(expanded, problem.upstream))


def _why_not(problem: Linear4bitGradients) -> str | None:
    return operands.why_not_trained(problem.forward) or frozen.why_not_frozen(problem)


def _examples(device: torch.device) -> Iterator[Linear4bitGradients]:
    def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

    book = code_book_weight(72, 320, device, nested=True)
    nested = Linear4bit(normal(7, 320), (book,), (normal(72),))
    yield frozen.example(Linear4bitGradients, nested, trains_biases=True)
    swizzled = mxfp4_weight(200, 160, device, swizzled=True)
    half = Linear4bit(normal(30, 160, dtype=torch.float16), (swizzled,), (None,))
    yield frozen.example(Linear4bitGradients, half)
    dense = Linear4bit(normal(150, 256), (DenseWeight(normal(128, 256)),), (None,))
    yield frozen.example(Linear4bitGradients, dense, operands.pack(dense))


def _random_problem(rng: random.Random) -> Linear4bitGradients:
    x = meta_tensor(any_size(rng, 512), any_size(rng, 2**14, 32))
    weight = mxfp4_weight(any_size(rng, 2**14), x.shape[1], META)
    return frozen.example(Linear4bitGradients, Linear4bit(x, (weight,), (None,)))


OPERATION = Operation(
    Linear4bitGradients,
    by_autograd(reference),
    [TritonLinear4bitBackward(), AtenLinear4bitBackward()],
    _examples,
    GateRules(random_problem=_random_problem),
)
