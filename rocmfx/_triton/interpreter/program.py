"""Running the source of a Triton or Gluon kernel on CPU tensors.

Programs run one after another, each as one thread that works on whole tiles. Triton's own
front end checks types and shapes, so integer widths and promotions are those of a GPU. Layouts
are ignored: this shows values, masks, bounds and wait counts, and not races between waves.
"""

import functools
import inspect
import itertools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import _implicit_cvt
from triton.runtime.jit import ConstexprFunction, JITFunction

from rocmfx._torch import tree_leaves
from rocmfx._triton.gluon_language import TensorDescriptor, gl
from rocmfx._triton.interpreter import gluon_builtins, hopper_builtins, plans, triton_builtins
from rocmfx._triton.interpreter.builder import CpuBuilder
from rocmfx._triton.interpreter.translate import translate

_MODELS = triton_builtins.MODELS | gluon_builtins.MODELS | hopper_builtins.MODELS

_BINARY = {
    **{"Add": "add", "Sub": "sub", "Mult": "mul", "Div": "truediv", "FloorDiv": "floordiv"},
    **{"Mod": "mod", "Pow": "pow", "LShift": "lshift", "RShift": "rshift"},
    **{"BitAnd": "and", "BitOr": "or", "BitXor": "xor"},
    **{"Eq": "eq", "NotEq": "ne", "Lt": "lt", "LtE": "le", "Gt": "gt", "GtE": "ge"},
}
_METHODS = {kind: (f"__{name}__", f"__r{name}__") for kind, name in _BINARY.items()}
_UNARY = {"USub": "neg", "UAdd": "pos", "Invert": "invert", "Not": "not"}


def interpret(
    kernel: JITFunction, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]
) -> None:
    bound = kernel.signature.bind(
        *args, **{k: v for k, v in options.items() if k in kernel.arg_names}
    )
    bound.apply_defaults()
    leaves = [x.base if isinstance(x, TensorDescriptor) else x for x in tree_leaves(bound.args)]
    builder = CpuBuilder(x for x in leaves if isinstance(x, torch.Tensor))
    semantic = TritonSemantic(builder)

    def passed(value: Any, specialised: bool) -> Any:
        if isinstance(value, tuple):
            items = [passed(item, specialised) for item in value]
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
        if isinstance(value, TensorDescriptor):
            geometry = value.shape, value.strides, value.block_shape, value.layout
            return gluon_builtins.Descriptor(_implicit_cvt(value.base), *geometry)
        if specialised and type(value) is int and value == 1:  # a launch makes 1 a constant
            return 1
        return semantic.to_tensor(value) if isinstance(value, float) else _implicit_cvt(value)

    values = [
        plain(value) if parameter.is_constexpr else passed(value, not parameter.do_not_specialize)
        for parameter, value in zip(kernel.params, bound.args)
    ]
    sizes = (*grid, 1, 1)[:3]
    builder.set_grid_dim(*sizes)
    with np.errstate(all="ignore"):
        for z, y, x in itertools.product(*map(range, reversed(sizes))):
            builder.set_grid_idx(x, y, z)
            translate(kernel.fn)(Program(semantic, options.get("num_warps", 4)), *values)


def plain(value: Any) -> Any:
    """A compile-time value without Triton's wrappers."""
    if (kind := type(value)) is tl.tensor or kind is int:
        return value
    if isinstance(value, tl.constexpr):
        return plain(value.value)
    if kind is tuple or isinstance(value, (tl.tuple, list)):
        return tuple(map(plain, value))
    return value


class Program:
    """One workgroup. Translated kernels call these methods where their source has syntax."""

    def __init__(self, semantic: TritonSemantic, num_warps: int) -> None:
        self.semantic, self.num_warps = semantic, num_warps
        self.copies, self.transfers = gluon_builtins.Queue(), gluon_builtins.Queue()
        self.team = hopper_builtins.Team()

    def call(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        callee, args = plain(callee), plain(args)
        kwargs = kwargs and {name: plain(value) for name, value in kwargs.items()}
        if isinstance(callee, JITFunction):
            return translate(callee.fn)(self, *args, **kwargs)
        if isinstance(callee, ConstexprFunction):
            return callee.fn(*args, **kwargs)
        if callee in (range, tl.range):
            return self._loop(*args, **kwargs)
        if callee in (min, max) and any(isinstance(arg, tl.tensor) for arg in args):
            pair = functools.partial(self.call, tl.minimum if callee is min else tl.maximum)
            return functools.reduce(pair, args)
        if isinstance(callee, (types.FunctionType, type)) and (model := _model(callee)):
            return model(self, *args, **kwargs)
        if not tl.core.is_builtin(callee):
            return callee(*args, **kwargs)
        if not callee.__module__.startswith("triton."):  # one of ours may read its operands
            return callee(*args, **kwargs, _semantic=self.semantic)
        if inspect.ismethod(callee):
            callee, args = callee.__func__, (callee.__self__, *args)
        return plans.call(self.semantic, callee, args, kwargs)

    def _loop(self, *bounds: Any, step: Any = None, **hints: Any) -> Iterator[tl.tensor]:
        bounds = bounds if step is None else (*bounds, step)
        widths = [self.variable(bound).dtype.primitive_bitwidth for bound in bounds]
        dtype = tl.int64 if max(widths) == 64 else tl.int32
        for index in range(*map(triton_builtins.integer, bounds)):
            yield self.semantic.scalar_constant(index, dtype)

    def binary(self, kind: str, left: Any, right: Any) -> Any:
        left, right = plain(left), plain(right)
        if kind in ("Is", "IsNot"):
            return (left is right) == (kind == "Is")
        method, reflected = _METHODS[kind]
        if isinstance(left, tl.tensor):
            return plans.call(self.semantic, getattr(tl.tensor, method), (left, right), {})
        if isinstance(right, tl.tensor):
            return plans.call(self.semantic, getattr(tl.tensor, reflected), (right, left), {})
        return getattr(operator, method)(left, right)

    def unary(self, kind: str, operand: Any) -> Any:
        method = f"__{_UNARY[kind]}__"
        if isinstance(operand, tl.tensor):
            return plans.call(self.semantic, getattr(tl.tensor, method), (operand,), {})
        return getattr(operator, method)(plain(operand))

    def logical(self, kind: str, *operands: Callable[[], Any]) -> Any:
        """`and` and `or` stop early at constants, and are elementwise on tensors."""
        tensors = []
        for operand in operands:
            value = plain(operand())
            if isinstance(value, tl.tensor):
                tensors.append(value)
            elif bool(value) == (kind == "Or"):
                return value
        combine = self.semantic.logical_or if kind == "Or" else self.semantic.logical_and
        return functools.reduce(combine, tensors) if tensors else value

    def attribute(self, owner: Any, name: str) -> Any:
        owner = plain(owner)
        if isinstance(owner, tl.tensor):
            if name == "T":
                return self.semantic.permute(owner, (1, 0))
            if isinstance(method := getattr(tl.tensor, name, None), JITFunction):
                return functools.partial(self.call, method, owner)
        if name == "layout" and isinstance(owner, tl.block_type):
            return gl.AutoLayout()
        if name == "value" and not hasattr(owner, name):  # of a constant, which is already plain
            return owner
        return plain(getattr(owner, name))

    def subscript(self, owner: Any, index: Any) -> Any:
        if isinstance(owner, tl.tensor):
            return plans.call(self.semantic, tl.tensor.__getitem__, (owner, index), {})
        return plain(owner)[plain(index)]

    def truth(self, condition: Any) -> bool:
        if isinstance(condition, tl.tensor):
            return bool(condition.handle.data.item())
        return bool(plain(condition))

    def variable(self, value: Any) -> Any:
        """As in the compiler, a number assigned without `: constexpr` lives in a register."""
        value = plain(value)
        return self.semantic.to_tensor(value) if isinstance(value, (int, float)) else value

    def variables(self, values: Any) -> tuple[Any, ...]:
        return tuple(map(self.variable, values))


@functools.cache
def _model(callee: Any) -> Callable[..., Any] | None:
    """What stands in for a builtin that Triton's NumPy back end cannot run."""
    # Gluon wraps many of Triton's builtins, and those share a model.
    model = _MODELS.get(callee) or _MODELS.get(getattr(callee, "__wrapped__", None))
    if model or not tl.core.is_builtin(callee):
        return model
    if "gluon" in inspect.unwrap(callee).__code__.co_filename:
        raise NotImplementedError(f"{callee.__module__}.{callee.__name__} has no CPU model")
    return None
