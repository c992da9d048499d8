"""Folding any leading axes into a batch and heads, with views wherever the strides allow."""

import math
from collections.abc import Sequence

from torch import Tensor

from rocmfx import _torch
from rocmfx.passes.attention.operands import Operand
from rocmfx.passes.reading import is_one, same

Sizes = Sequence[int]


def in_order(tensor: Tensor, operand: Operand) -> Tensor:
    order = operand.order
    return tensor if order == sorted(order) else tensor.permute(order)


def reshaped(tensor: Tensor, shape: Sizes) -> Tensor:
    return tensor if same(tensor.shape, shape) else tensor.reshape(shape)


def batch_and_heads(spellings: Sequence[Sizes], is_grouped: bool) -> tuple[int, int]:
    """Cut the fullest spelling of the leading axes before its last, or before [Hk, group]."""
    axes = max(spellings, key=len)
    cut = -2 if is_grouped and len(axes) > 2 else -1
    return math.prod(axes[:cut]), math.prod(axes[cut:])


def queries(tensor: Tensor, operand: Operand, lead: Sizes, batch: int, heads: int) -> Tensor:
    sizes, tensor = operand.lead_sizes(tensor), in_order(tensor, operand)
    matrix = tensor.shape[-2:]
    if not same(sizes, lead):
        tensor = tensor.reshape(*sizes, *matrix).expand(*lead, *matrix)
    return reshaped(tensor, (batch, heads, *matrix))


def keys(tensor: Tensor, operand: Operand, lead: Sizes, batch: int, heads: int) -> Tensor:
    """K or V, with as few heads as it has."""
    sizes, tensor = operand.lead_sizes(tensor), in_order(tensor, operand)
    matrix = tensor.shape[-2:]
    if not same(sizes[:-1], lead[:-1]):
        tensor = tensor.reshape(*sizes, *matrix).expand(*lead[:-1], sizes[-1], *matrix)
    count = math.prod(tensor.shape[:-2])
    if count % batch:
        tensor = tensor.reshape(count, *matrix).repeat_interleave(batch * heads // count, 0)
        count = batch * heads
    return _unexpanded(reshaped(tensor, (batch, count // batch, *matrix)), [1])


def with_equal_heads(k: Tensor, v: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    if k.shape[1] == v.shape[1]:
        return k, v
    k, v = (x.unsqueeze(2).expand(-1, -1, heads // x.shape[1], -1, -1) for x in (k, v))
    return k.flatten(1, 2), v.flatten(1, 2)


def broadcast(tensor: Tensor, lead: Sizes, batch: int, heads: int) -> Tensor:
    """A tensor that broadcasts to scores with these leading axes, as one of four axes."""
    tensor = reshaped(tensor, [1] * (len(lead) + 2 - tensor.dim()) + [*tensor.shape])
    tensor = _unexpanded(tensor, range(tensor.dim()))
    own, matrix = tensor.shape[:-2], tensor.shape[-2:]
    cut = next((i for i in range(len(lead), -1, -1) if same([math.prod(lead[i:])], [heads])), None)
    if cut is None:
        varies = [not all(map(is_one, own))] * 2
        spread = [*lead] if varies[0] else [*own]
    else:
        parts = slice(cut), slice(cut, None)
        varies = [not all(map(is_one, own[part])) for part in parts]
        spread = [n for part, does in zip(parts, varies) for n in (lead if does else own)[part]]
    if not same(own, spread):
        tensor = tensor.expand(*spread, *matrix)
    return reshaped(tensor, (batch if varies[0] else 1, heads if varies[1] else 1, *matrix))


def _unexpanded(tensor: Tensor, axes: Sizes) -> Tensor:
    for axis in axes:
        if _torch.surely(tensor.stride(axis) == 0) and not is_one(tensor.shape[axis]):
            tensor = tensor.narrow(axis, 0, 1)
    return tensor
