"""Grouped convolution in plain PyTorch."""

import torch.nn.functional as F

from rocmfx.kernels import activations
from rocmfx.kernels.base import Tensors
from rocmfx.problems.grouped_conv import GroupedConv


def reference(problem: GroupedConv) -> Tensors:
    p = problem
    (top, bottom), (left, right) = p.padding
    if (top, left) == (bottom, right):
        x, padding = p.x, (top, left)
    else:
        x, padding = F.pad(p.x, (left, right, top, bottom)), (0, 0)
    y = F.conv2d(x, p.weight, p.bias, p.stride, padding, p.dilation, p.groups)
    if p.mean is not None:
        y = F.batch_norm(y, p.mean, p.variance, p.gamma, p.beta, eps=p.epsilon)
    return (activations.REFERENCES[p.activation](y),)
