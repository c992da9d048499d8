"""Triton's NumPy back end, mended where it differs from a GPU, and with bounds checks.

The stock one does arithmetic on the raw bits of bf16, truncates when it rounds to bf16, and
lets `maxnum` return NaN.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import (
    InterpreterBuilder,
    InterpreterOptions,
    TensorHandle,
    _get_np_dtype,
)

_STORED_AS_BITS = {
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5": torch.float8_e5m2,
    "fp8e5b16": torch.float8_e5m2fnuz,
}
_STORAGES: dict[str, np.dtype] = {}
_TILES: dict[tuple[str, tuple[int, ...]], tl.tensor] = {}


class KernelFault(Exception):
    """The kernel did something whose result on a GPU is undefined."""


def storage_of(dtype: tl.dtype) -> np.dtype:
    """Triton builds its whole table of types for each answer."""
    if (storage := _STORAGES.get(dtype.name)) is None:
        storage = _STORAGES[dtype.name] = _get_np_dtype(dtype)
    return storage


def numbers(handle: TensorHandle) -> np.ndarray:
    """The values of a tile, in fp32 if NumPy lacks their type."""
    name = handle.dtype.scalar.name
    if name == "bf16":
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    if name in _STORED_AS_BITS:
        values = torch.tensor(handle.data).view(_STORED_AS_BITS[name]).float().numpy()
        return np.where(np.isnan(values), np.float32("nan"), values)  # a GPU's NaN is a quiet one
    return handle.data


def rounded(values: np.ndarray, dtype: tl.dtype) -> TensorHandle:
    """A tile of `dtype`, rounded to nearest with ties to even."""
    storage = storage_of(dtype)
    if narrow := _STORED_AS_BITS.get(dtype.name):
        bits = torch.from_numpy(values.astype(np.float32)).to(narrow)
        return TensorHandle(bits.view(getattr(torch, storage.name)).numpy(), dtype)
    return TensorHandle(values.astype(storage, copy=False), dtype)


def _fitted(values: np.ndarray, dtype: tl.dtype) -> TensorHandle:
    """In the width of its type. NumPy widens mixed signs, which Triton 3.5 does not undo."""
    storage = storage_of(dtype)
    is_wider = values.itemsize > storage.itemsize
    return TensorHandle(values.astype(storage) if is_wider else values, dtype)


def holding(model: tl.tensor, handle: Any) -> tl.tensor:
    """`tl.tensor(handle, model.type)`, without working out its shape again."""
    result = object.__new__(tl.tensor)
    result.__dict__ = {**model.__dict__, "handle": handle}
    return result


def tile(handle: TensorHandle, shape: Iterable[int] | None = None) -> tl.tensor:
    """A value that kernel code can use. An empty `shape` makes a scalar."""
    shape, dtype = tuple(handle.data.shape if shape is None else shape), handle.dtype
    if (model := _TILES.get(key := (dtype.name, shape))) is None:
        model = _TILES[key] = tl.tensor(None, tl.block_type(dtype, [*shape]) if shape else dtype)
    return holding(model, handle if shape else TensorHandle(handle.data.reshape(1), dtype))


class CpuBuilder(InterpreterBuilder):
    """Runs one launch, which may touch the memory of `tensors` and no other."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        super().__init__()
        # Triton would redo each 32-bit sum in 64 bits, for an assertion that is turned off.
        self.options = InterpreterOptions(sanitize_overflow=False)
        storages = [tensor.untyped_storage() for tensor in tensors]
        self._extents = [(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages]

    def _check(self, pointers: TensorHandle, mask: TensorHandle) -> None:
        live = pointers.data[np.broadcast_to(mask.data.astype(bool), pointers.data.shape)]
        if live.size:
            first = int(live.min())
            end = int(live.max()) + max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
            if any(low <= first and end <= high for low, high in self._extents):
                return
            inside = [(low <= live) & (live < high) for low, high in self._extents]
            if not np.any(inside, axis=0).all():
                raise KernelFault("global memory access outside the arguments' storage")

    def create_masked_load(
        self, pointers: TensorHandle, mask: TensorHandle, *rest: Any
    ) -> TensorHandle:
        self._check(pointers, mask)
        return super().create_masked_load(pointers, mask, *rest)

    def create_masked_store(
        self, pointers: TensorHandle, value: TensorHandle, mask: TensorHandle, *rest: Any
    ) -> None:
        self._check(pointers, mask)
        super().create_masked_store(pointers, value, mask, *rest)

    def _compute(self, op: Callable[..., np.ndarray], *operands: TensorHandle) -> TensorHandle:
        result = op(*map(numbers, operands))
        return rounded(result, tl.int1 if result.dtype == bool else operands[0].dtype.scalar)

    def unary_op(self, x: TensorHandle, op: Callable[..., np.ndarray]) -> TensorHandle:
        return self._compute(op, x)

    def binary_op(
        self, x: TensorHandle, y: TensorHandle, op: Callable[..., np.ndarray]
    ) -> TensorHandle:
        if (dtype := x.dtype.scalar).is_floating():
            return self._compute(op, x, y)
        result = op(x.data, y.data)
        return TensorHandle(result, tl.int1) if result.dtype.kind == "b" else _fitted(result, dtype)

    def create_splat(self, block: tl.block_type, x: TensorHandle) -> TensorHandle:
        data = np.empty([*block.shape], storage_of(x.dtype))
        data[...] = x.data
        return TensorHandle(data, x.dtype.scalar)

    def create_lshr(self, x: TensorHandle, y: TensorHandle) -> TensorHandle:
        bits = x.data.view(f"u{x.data.itemsize}")  # an unsigned tile may be held as a signed one
        return TensorHandle((bits >> y.data.astype(bits.dtype)).view(x.data.dtype), x.dtype)

    def ternary_op(self, *operands: Any) -> TensorHandle:
        result = super().ternary_op(*operands)
        return _fitted(result.data, result.dtype)

    def create_fma(self, x: TensorHandle, y: TensorHandle, z: TensorHandle) -> TensorHandle:
        return self._compute(lambda x, y, z: x.astype(np.float64) * y + z, x, y, z)

    def create_clampf(
        self, x: TensorHandle, low: TensorHandle, high: TensorHandle, nans: Any
    ) -> TensorHandle:
        if nans == tl.PropagateNan.ALL:
            return self._compute(np.clip, x, low, high)
        return self.create_minnumf(self.create_maxnumf(x, low), high)

    def create_maxnumf(self, x: TensorHandle, y: TensorHandle) -> TensorHandle:
        return self._compute(np.fmax, x, y)

    def create_minnumf(self, x: TensorHandle, y: TensorHandle) -> TensorHandle:
        return self._compute(np.fmin, x, y)

    def create_erf(self, x: TensorHandle) -> TensorHandle:
        return self._compute(lambda x: torch.tensor(x).erf().numpy(), x)

    def cast_impl(self, x: TensorHandle, to: tl.dtype) -> TensorHandle:
        return rounded(numbers(x), to.scalar)

    def create_int_cast(self, x: TensorHandle, to: tl.dtype, is_signed: bool) -> TensorHandle:
        if not is_signed and x.data.dtype.kind == "i":  # which must not widen with its sign
            x = TensorHandle(x.data.view(f"u{x.data.itemsize}"), x.dtype)
        return self.cast_impl(x, to)

    def create_fp_to_fp(self, x: TensorHandle, to: tl.dtype, rounding: Any) -> TensorHandle:
        if rounding is not None and rounding.name == "RTZ":
            raise NotImplementedError("rounding towards zero has no CPU model")
        return self.cast_impl(x, to)

    def create_dot(
        self, a: TensorHandle, b: TensorHandle, total: TensorHandle, *precision: Any
    ) -> TensorHandle:
        wide = np.promote_types(total.data.dtype, np.int16)
        product = numbers(a).astype(wide, copy=False) @ numbers(b).astype(wide, copy=False)
        return rounded(product + total.data, total.dtype.scalar)

    def get_bf16(self, number: float) -> TensorHandle:
        return rounded(np.array([number]), tl.bfloat16)

    def get_int1_ty(self) -> tl.dtype:
        return tl.int1
