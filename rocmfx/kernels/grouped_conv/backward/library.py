"""The gradients by the vendor's library, so that a forward kernel can train where it alone wins."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rocmfx.kernels.base import Kernel, Tensors, Tile, why_not_gpu
from rocmfx.problems.grouped_conv import GroupedConv, GroupedConvGradients
from rocmfx.targets import Target


def completed(
    problem: GroupedConvGradients,
    of_x: Tensor | None = None,
    of_weight: Tensor | None = None,
    of_bias: Tensor | None = None,
) -> Tensors:
    """The wanted gradients: those that are given, and the rest as Inductor would compute them."""
    p, needs, (upstream,) = problem.forward, problem.needs, problem.upstream
    lacks_x, lacks_weight = needs.x and of_x is None, needs.weight and of_weight is None
    if lacks_x or lacks_weight:
        found = _by_library(p, upstream, lacks_x, lacks_weight)
        of_x, of_weight = found[0] if lacks_x else of_x, found[1] if lacks_weight else of_weight
    if p.bias is not None and needs.bias and of_bias is None:
        wide = torch.promote_types(p.bias.dtype, torch.float32)
        of_bias = upstream.sum((0, 2, 3), dtype=wide).to(p.bias.dtype)
    return tuple(x for x in (of_x, of_weight, of_bias) if x is not None)


def _by_library(p: GroupedConv, upstream: Tensor, inputs: bool, weights: bool) -> Tensors:
    (above, below), (left, right) = p.padding
    even = min(above, below), min(left, right)  # the library pads both ends alike
    rest = [left - even[1], right - even[1], above - even[0], below - even[0]]
    x = F.pad(p.x, rest) if any(rest) else p.x
    geometry = p.stride, even, p.dilation, False, (0, 0), p.groups
    of_x, of_weight, _ = torch.ops.aten.convolution_backward.default(
        upstream, x, p.weight, None, *geometry, (inputs, weights, False)
    )
    if inputs and any(rest):
        of_x = F.pad(of_x, [-amount for amount in rest])
    return of_x, of_weight


class LibraryConvBackward(Kernel[GroupedConvGradients]):
    name = "aten.conv_backward"

    def refusal(self, problem: GroupedConvGradients, target: Target) -> str | None:
        return why_not_gpu(target) or problem.forward.why_no_gradients()

    def why_by_default(self, problem: GroupedConvGradients, target: Target) -> str:
        return "it is what Inductor would run"

    def apply(
        self, problem: GroupedConvGradients, packs: Tensors, target: Target, tile: Tile
    ) -> Tensors:
        return completed(problem)
