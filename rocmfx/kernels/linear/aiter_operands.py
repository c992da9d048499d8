"""What aiter's two GEMMs on a preshuffled weight do alike to their operands."""

from torch import Tensor


def empty_product(x: Tensor, shuffled: Tensor, *unused: object) -> Tensor:
    return x.new_empty(x.shape[0], shuffled.shape[0])


def dense(tensor: Tensor) -> Tensor:
    """`contiguous()` keeps any stride on an axis of size 1, but aiter reads it."""
    return tensor.contiguous().view(-1).view(tensor.shape)
