"""CPU models of the Triton builtins that its NumPy back end lacks or runs element by element.

Each takes the running `Program`, then the builtin's own arguments.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import triton.language as tl
from triton.language.extra import cuda, libdevice
from triton.runtime.interpreter import TensorHandle

from rocmfx._triton.interpreter import ASSEMBLY
from rocmfx._triton.interpreter.builder import numbers, rounded, tile

if TYPE_CHECKING:
    from rocmfx._triton.interpreter.program import Program

_FOLDS = {"_sum_combine": np.add, "_elementwise_max": np.fmax, "_elementwise_min": np.fmin}
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_SCALED_FORMATS = {
    "e4m3": tl.float8e4nv,
    "e5m2": tl.float8e5,
    "bf16": tl.bfloat16,
    "fp16": tl.float16,
}


def integer(value: Any) -> int:
    return int(value.handle.data.item() if isinstance(value, tl.tensor) else value)


def _combine(
    program: Program, function: Any, left: list[TensorHandle], right: list[TensorHandle]
) -> list[TensorHandle]:
    result = program.call(function, *map(tile, left), *map(tile, right))
    return [x.handle for x in (result if isinstance(result, tuple) else (result,))]


def _take(handles: list[TensorHandle], indices: np.ndarray, axis: int) -> list[TensorHandle]:
    return [TensorHandle(x.data.take(indices, axis), x.dtype) for x in handles]


def _reduce(
    program: Program, input: Any, axis: Any, combine_fn: Any, keep_dims: bool = False
) -> Any:
    handles = [x.handle for x in (input if isinstance(input, tuple) else (input,))]
    shape = np.shape(np.zeros(handles[0].data.shape, bool).any(axis, keepdims=keep_dims))
    if axis is None:
        handles, axis = [TensorHandle(x.data.ravel(), x.dtype) for x in handles], 0
    if combine_fn.fn.__module__ == tl.standard.__name__ and combine_fn.__name__ in _FOLDS:
        folded = _FOLDS[combine_fn.__name__].reduce(numbers(handles[0]), axis, keepdims=True)
        handles = [rounded(folded, handles[0].dtype)]
    while (length := handles[0].data.shape[axis]) > 1:
        even = np.arange(0, length, 2)
        handles = _combine(
            program, combine_fn, _take(handles, even, axis), _take(handles, even + 1, axis)
        )
    results = tuple(tile(TensorHandle(x.data.reshape(shape or 1), x.dtype), shape) for x in handles)
    return results if isinstance(input, tuple) else results[0]


def _reduce_with_indices(
    program: Program, input: tl.tensor, axis: int, combine_fn: Any, keep_dims: bool = False
) -> Any:
    indices = np.indices(input.handle.data.shape, np.int32)[axis]
    pair = input, tile(TensorHandle(indices, tl.int32))
    return _reduce(program, pair, axis, combine_fn, keep_dims)


def _scan(program: Program, input: Any, axis: int, combine_fn: Any, reverse: bool = False) -> Any:
    handles = [x.handle for x in (input if isinstance(input, tuple) else (input,))]
    length = handles[0].data.shape[axis]
    order = np.arange(length)[::-1] if reverse else np.arange(length)
    handles, reach = _take(handles, order, axis), 1
    while reach < length:
        earlier = _take(handles, np.arange(length) - reach, axis)
        combined = _combine(program, combine_fn, earlier, handles)
        first = np.indices(handles[0].data.shape)[axis] < reach
        handles = [
            TensorHandle(np.where(first, old.data, new.data), old.dtype)
            for old, new in zip(handles, combined)
        ]
        reach *= 2
    results = tuple(map(tile, _take(handles, order, axis)))
    return results if isinstance(input, tuple) else results[0]


def _scaled_rows(bits: np.ndarray, scale: Any, kind: str) -> np.ndarray:
    """A microscaled operand in fp32, with K last."""
    if kind == "e2m1":
        codes = np.stack([bits & 15, bits.view(np.uint8) >> 4], -1).reshape(*bits.shape[:-1], -1)
        values = np.where(codes & 8, -_E2M1[codes & 7], _E2M1[codes & 7])
    else:
        values = numbers(TensorHandle(bits, _SCALED_FORMATS[kind])).astype(np.float32)
    if scale is None:
        return values
    exponents = scale.handle.data.view(np.uint8).astype(np.int32)
    exponents = exponents.repeat(values.shape[-1] // exponents.shape[-1], -1)
    return np.where(exponents == 255, np.nan, np.ldexp(values, exponents - 127))


def dot_scaled(
    program: Program,
    lhs: tl.tensor,
    lhs_scale: Any,
    lhs_format: str,
    rhs: tl.tensor,
    rhs_scale: Any,
    rhs_format: str,
    acc: Any = None,
    fast_math: bool = False,
) -> tl.tensor:
    left = _scaled_rows(lhs.handle.data, lhs_scale, lhs_format)
    right = _scaled_rows(rhs.handle.data.swapaxes(-1, -2), rhs_scale, rhs_format)
    total = left @ right.swapaxes(-1, -2) + (0 if acc is None else acc.handle.data)
    return tile(rounded(total, tl.float32))


def _inline_assembly(
    program: Program, asm: str, constraints: str, args: Any, dtype: Any, is_pure: bool, pack: int
) -> Any:
    if asm not in ASSEMBLY:
        raise NotImplementedError(f"the inline assembly {asm!r} has no CPU model")
    operands = np.broadcast_arrays(*(numbers(program.variable(arg).handle) for arg in args))
    results = ASSEMBLY[asm](*operands)
    if isinstance(dtype, tl.dtype):
        return tile(rounded(results, dtype))
    return tuple(tile(rounded(result, each)) for result, each in zip(results, dtype))


def _static_assert(program: Program, cond: Any, msg: str = "") -> None:
    assert cond, msg


def unchanged(program: Program, value: Any, *hints: Any, **named_hints: Any) -> Any:
    return value


def static_range(program: Program, *bounds: int) -> range:
    return range(*bounds)


MODELS: dict[Any, Callable[..., Any]] = {
    tl.reduce: _reduce,
    tl.core._reduce_with_indices: _reduce_with_indices,
    tl.associative_scan: _scan,
    tl.dot_scaled: dot_scaled,
    tl.inline_asm_elementwise: _inline_assembly,
    **dict.fromkeys((cuda.gdc_wait, cuda.gdc_launch_dependents), lambda program: None),
    libdevice.exp: lambda program, x: program.call(tl.exp, x),
    tl.static_assert: _static_assert,
    tl.static_range: static_range,
    tl.multiple_of: unchanged,
    tl.max_contiguous: unchanged,
    tl.max_constancy: unchanged,
}
