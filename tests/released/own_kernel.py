"""Add a pattern and a kernel of your own: `tanh(x)` with a Triton kernel.

Inside the project, each part is a file, and the last two lines are entries in the two registries.
These modules are rocmfx's internals, and may change between versions.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from machine import DEVICE, OPTIONS
from torch import Tensor

import rocmfx
from rocmfx._triton import launch
from rocmfx.kernels.base import Kernel, Operation, why_not_gpu, why_not_half
from rocmfx.kernels.ops import opaque
from rocmfx.kernels.registry import OPERATIONS
from rocmfx.passes.base import Match, Pass
from rocmfx.passes.registry import PASSES
from rocmfx.problems import Problem


@dataclass(frozen=True, eq=False)
class Tanh(Problem):  # the mathematics, which is all that the pass and the kernel share
    x: Tensor


def recognise(node, options):  # knows graphs
    yield Match(inputs=(node.args[0],), outputs=(node,), describe=Tanh)


@triton.jit
def tanh_kernel(X, Y, size, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + at, at < size).to(tl.float32)
    tl.store(Y + at, 2 * tl.sigmoid(2 * x) - 1, at < size)


@opaque("my_tanh", fake=lambda x: x.new_empty(x.shape))
def my_tanh(x: Tensor) -> Tensor:
    y = x.new_empty(x.shape)
    launch(tanh_kernel, (triton.cdiv(x.numel(), 1024),), x.contiguous(), y, x.numel(), BLOCK=1024)
    return y


class TritonTanh(Kernel[Tanh]):  # knows hardware
    name = "triton.my_tanh"

    def refusal(self, problem, target):
        return why_not_half(problem.x.dtype) or why_not_gpu(target)

    def apply(self, problem, packs, target, tile):
        return (my_tanh(problem.x),)


def examples(device):
    yield Tanh(torch.randn(5000, dtype=torch.bfloat16, device=device))


OPERATIONS.append(Operation(Tanh, lambda problem: (problem.x.tanh(),), [TritonTanh()], examples))
PASSES.append(Pass("tanh", [torch.ops.aten.tanh.default], recognise))

x = torch.randn(64, 100, dtype=torch.bfloat16, device=DEVICE).t()
ours = torch.compile(lambda x: x.tanh(), backend="rocmfx", options=OPTIONS)(x)
torch.testing.assert_close(ours, x.tanh())
print(rocmfx.report())
