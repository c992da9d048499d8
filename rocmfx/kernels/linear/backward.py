"""The gradients of Linear on frozen 16-bit weights, by the vendor's GEMM."""

import random
from collections.abc import Iterator

import torch

from rocmfx.kernels.base import Kernel, Operation, Tensors, Tile
from rocmfx.kernels.gate_rules import META, GateRules, any_size
from rocmfx.kernels.gradients import by_autograd
from rocmfx.kernels.linear import frozen
from rocmfx.kernels.linear.examples import random_linear
from rocmfx.kernels.linear.reference import reference
from rocmfx.problems.linear_gradients import LinearGradients
from rocmfx.targets import Target


class AtenLinearBackward(Kernel[LinearGradients]):
    name = "aten.linear_backward"

    def refusal(self, problem: LinearGradients, target: Target) -> str | None:
        return frozen.why_not_bare(problem.forward) or frozen.why_not_frozen(problem)

    def why_not_by_default(self, problem: LinearGradients, target: Target) -> str | None:
        if len(problem.forward.weights) == 1:
            return "only timing can tell if one layer gains, since its backward does not"
        return None

    def apply(
        self, problem: LinearGradients, packs: Tensors, target: Target, tile: Tile
    ) -> Tensors:
        return frozen.gradients(problem, problem.forward.weights, problem.forward.scale)


def _examples(device: torch.device) -> Iterator[LinearGradients]:
    biased = random_linear(device, 7, [256], 512, bias=True, dtype=torch.float16, scale=0.5)
    yield frozen.example(LinearGradients, biased, trains_biases=True)
    yield frozen.example(LinearGradients, random_linear(device, 16, [512, 128, 128], 256))
    yield frozen.example(LinearGradients, random_linear(device, 48, [256], 1056, bias=True))


def _random_problem(rng: random.Random) -> LinearGradients:
    forward = random_linear(META, any_size(rng, 256), [any_size(rng, 2**14)], any_size(rng, 2**14))
    return frozen.example(LinearGradients, forward)


OPERATION = Operation(
    LinearGradients,
    by_autograd(reference),
    [AtenLinearBackward()],
    _examples,
    GateRules(random_problem=_random_problem),
)
