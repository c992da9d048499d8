"""Running Triton's front end once for each builtin, types and constants, and not for each value.

Checking and promoting types takes several times as long as the arithmetic. As in the compiler, it
cannot depend on what a tile holds. So the calls that it makes to the builder are noted, and later
repeated on any tiles of the same types.
"""

import enum
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import triton.language as tl
from triton.language.semantic import TritonSemantic

from rocmfx._torch import picker
from rocmfx._triton.interpreter.builder import CpuBuilder, holding


class _Unplannable(Exception):
    pass


class _Slot:
    """Stands for a handle while a plan is made: its place in the plan's list of values."""

    def __init__(self, plan: "_Plan", index: int) -> None:
        self.plan, self.index = plan, index

    def __iter__(self) -> Iterator["_Slot"]:  # a split gives a pair
        return (self.plan.step(operator.getitem, self, half) for half in range(2))


class _Noting:
    """A builder that answers questions about types, and leaves all else to a plan."""

    def __init__(self, plan: "_Plan") -> None:
        self._plan, self._builder = plan, CpuBuilder(())

    def __getattr__(self, name: str) -> Any:
        if not name.startswith(("create_", "get_")) or name.endswith("_ty"):
            return getattr(self._builder, name)
        method = getattr(CpuBuilder, name)
        return lambda *args: self._plan.step(method, _Slot(self._plan, 0), *args)


class _Plan:
    """Its values are the builder, the operands' handles, then constants and each step's result."""

    def __init__(self, builtin: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.values: list[Any] = [None]
        self.steps: list[tuple[Callable[..., Any], Callable[..., Any], int]] = []

        def blank(value: Any) -> Any:
            return holding(value, self._slot()) if type(value) is tl.tensor else value

        args, kwargs = tuple(map(blank, args)), {name: blank(x) for name, x in kwargs.items()}
        result = builtin(*args, **kwargs, _semantic=TritonSemantic(_Noting(self)))
        self.gives_several = isinstance(result, tuple | tl.tuple)
        self.results = tuple(result) if self.gives_several else (result,)
        if not all(type(x) is tl.tensor and type(x.handle) is _Slot for x in self.results):
            raise _Unplannable

    def _slot(self, constant: Any = None) -> _Slot:
        self.values.append(constant)
        return _Slot(self, len(self.values) - 1)

    def step(self, function: Callable[..., Any], *args: Any) -> _Slot:
        if any(isinstance(x, list | tuple) and _Slot in map(type, x) for x in args):
            raise _Unplannable
        places = [(x if type(x) is _Slot else self._slot(x)).index for x in args]
        self.steps.append((function, picker(places), (result := self._slot()).index))
        return result

    def follow(self, given: list[Any]) -> Any:
        values = given + self.values[len(given) :]
        for function, pick, place in self.steps:
            values[place] = function(*pick(values))
        if self.gives_several:
            return tuple(holding(x, values[x.handle.index]) for x in self.results)
        (result,) = self.results
        return holding(result, values[result.handle.index])


_PLANS: dict[Hashable, _Plan | None] = {}
_EQUAL_IF_ALIKE = {int, bool, str, type(None)}


def _constant(value: Any) -> tuple[Any, ...]:
    """Equal only for constants that are alike, which 1 and True are not, nor 0.0 and -0.0."""
    kind = type(value)
    if kind in _EQUAL_IF_ALIKE or isinstance(value, enum.Enum | tl.PropagateNan):
        return kind, value
    if kind is float or isinstance(value, tl.dtype):
        return kind, str(value)
    if kind is slice:
        return kind, *map(_constant, (value.start, value.stop, value.step))
    if kind is tuple:
        return kind, *map(_constant, value)
    raise _Unplannable


def call(
    semantic: TritonSemantic, builtin: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """`builtin(*args, **kwargs)`, for one that touches tiles through the builder alone."""
    parts, given = [builtin, *kwargs], [semantic.builder]
    try:
        for value in (*args, *kwargs.values()) if kwargs else args:
            if type(value) is tl.tensor:
                parts.append((value.type.name,))
                given.append(value.handle)
            else:
                parts.append(_constant(value))
        plan = _PLANS[key := tuple(parts)]
    except _Unplannable:
        plan = None
    except KeyError:
        plan = _PLANS[key] = _planned(builtin, args, kwargs)
    return plan.follow(given) if plan else builtin(*args, **kwargs, _semantic=semantic)


def _planned(builtin: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Plan | None:
    try:
        return _Plan(builtin, args, kwargs)
    except Exception:  # if the kernel is at fault, calling the builtin will say how
        return None
