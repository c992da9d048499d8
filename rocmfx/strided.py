"""Changes of memory format that cost nothing where Inductor has no use for them.

Inductor picks its own layouts, so the traced strides say little about the real ones: it runs an
NCHW network channels last, for one. A `clone` into the traced strides would be a real copy even
then. `relayout` copies in eager code, and under Inductor leaves the choice to whoever reads it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from rocmfx import _torch
from rocmfx._torch import inductor

CONTIGUOUS = (0, 1, 2, 3)
CHANNELS_LAST = (0, 2, 3, 1)


def _copy(tensor: Tensor, order: Sequence[int]) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, dense_strides(tensor.shape, order)).copy_(tensor)


_LIBRARY = torch.library.Library("rocmfx", "FRAGMENT")
_LIBRARY.define("relayout(Tensor tensor, int[] order) -> Tensor")
_LIBRARY.impl("relayout", _copy, "CompositeExplicitAutograd")
RELAYOUT = torch.ops.rocmfx.relayout.default
inductor.treat_as_identity(RELAYOUT)

_LIBRARY.define("stored(Tensor tensor) -> Tensor")
_LIBRARY.impl("stored", lambda x: _copy(x, range(x.dim())), "CompositeExplicitAutograd")
STORED = torch.ops.rocmfx.stored.default
"""A contiguous copy, which Inductor makes only of a tensor that it has not stored."""
inductor.treat_as_storing(STORED)

_LIBRARY.define("copied(Tensor tensor) -> Tensor", tags=[torch.Tag.needs_exact_strides])
_LIBRARY.impl("copied", lambda x: copy_of(x), "CompositeExplicitAutograd")
COPIED = torch.ops.rocmfx.copied.default
"""`copy_of`, which Inductor never leaves out."""
torch.library.register_fake(
    COPIED, lambda x: x.new_empty_strided(x.shape, x.stride()), lib=_LIBRARY
)

torch.library.register_autograd(COPIED, lambda _, gradient: gradient, lib=_LIBRARY)
torch.library.register_autograd(RELAYOUT, lambda _, gradient: (gradient, None), lib=_LIBRARY)
torch.library.register_autograd(STORED, lambda _, gradient: gradient, lib=_LIBRARY)


def relayout(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """The same values, dense, with the axes in `order` from the slowest to the fastest."""
    if is_dense(tensor, order):
        return tensor
    if any(map(_torch.is_symbolic, (*tensor.shape, *tensor.stride()))):
        # Inductor could keep it for a backward with other strides, and take those for constants.
        return laid_out(tensor, order)
    return RELAYOUT(tensor, list(order))


def laid_out(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """Like `relayout`, but a copy that Inductor keeps, and at the start of its storage."""
    if is_dense(tensor, order) and _torch.surely(tensor.storage_offset() == 0):
        return tensor
    dense = tensor.permute(list(order)).clone(memory_format=torch.contiguous_format)
    return dense.permute([order.index(axis) for axis in range(len(order))])


def axis_order(tensor: Tensor) -> list[int]:
    """From the slowest axis in memory to the fastest."""
    try:
        strides = [_torch.hint(stride) for stride in tensor.stride()]
    except _torch.DataDependent:
        return list(range(tensor.dim()))
    return sorted(range(tensor.dim()), key=lambda axis: -strides[axis])


def is_dense(tensor: Tensor, order: Sequence[int]) -> bool:
    return has_strides(tensor, dense_strides(tensor.shape, order))


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    strides, step = [1] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return strides


def has_strides(tensor: Tensor, strides: Sequence[int]) -> bool:
    """Whether these strides reach the same elements as its own, whatever the symbolic sizes."""
    axes = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return all(_torch.surely(size == 1) or _torch.surely(a == b) for size, a, b in axes)


def has_channels_last(tensor: Tensor) -> bool:
    """Whether neighbours in memory are channels, and not the pixels of a row."""
    return _torch.surely(tensor.stride(1) == 1) and not tensor.is_contiguous()


def copy_of(tensor: Tensor) -> Tensor:
    """A copy in new memory that keeps the strides, even those of a slice or a broadcast."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.numel() == 0:
        return tensor.detach().clone()
    flat = tensor.detach().as_strided((footprint(tensor) // tensor.element_size(),), (1,))
    copy = flat.new_empty_strided(tensor.shape, tensor.stride())
    copy.as_strided(flat.shape, (1,)).copy_(flat)
    return copy  # and not a view, to which torch 2.9's autograd would forbid writes


def footprint(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to its last."""
    reach = sum(max(size - 1, 0) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return (1 + reach) * tensor.element_size()


def on_meta(tensor: Tensor) -> Tensor:
    shape, strides = ([_torch.hint(n) for n in sizes] for sizes in (tensor.shape, tensor.stride()))
    offset = _torch.hint(tensor.storage_offset())
    span = offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides))
    with _torch.unset_fake_temporarily():
        return torch.empty(span, dtype=tensor.dtype, device="meta").as_strided(
            shape, strides, offset
        )
