"""Guards on the weights of `coded.py` that run no Python.

On every call, Dynamo runs each such weight's `__tensor_flatten__` twice and compares the results.
Here the attributes that it reads are compared instead, all in one step. If those are as they were,
so is its result. A weight for which that cannot be shown keeps Dynamo's guards, and every weight
keeps those on its type, its sizes and its inner tensors.
"""

import builtins
import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo import guards as dynamo_guards
from torch._dynamo import source as sources
from torch._guards import Guard, TracingContext
from torch.fx import GraphModule

from rocmfx._torch import coded, saving

_ABSENT = object()
_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device)
_NO_GLOBALS = {"__builtins__": vars(builtins) | {"__import__": None}}


@dataclasses.dataclass(frozen=True)
class _Attributes:
    """All that a weight's `__tensor_flatten__` depends on, apart from its inner tensors."""

    paths: list[str]
    """Dotted names, each of a value that is compared without running Python."""
    values: Any
    """A copy of what `attrgetter` gives for those."""
    absent: list[str]
    """The names that it looks for and does not find."""

    @functools.cached_property
    def getter(self) -> Callable[[Any], Any]:
        return operator.attrgetter(*self.paths)


def cheapen(graph: GraphModule, inputs: Sequence[Any]) -> None:
    """Replace the Python guards on the 8-bit weights among the inputs of Dynamo's graph."""
    installed = getattr(TracingContext.get().guards_context.dynamo_guards, "inner", None)
    positions = coded.parts_of(graph, inputs)
    if saving.is_wanted() or not (positions and installed):  # only Dynamo's guards can be saved
        return
    flattening, placeholders = _flattening(installed), graph.graph.find_nodes(op="placeholder")
    seen: list[_Attributes] = []  # equal weights share one, which then stays in the CPU's cache
    for position in positions:
        source: Any = getattr(placeholders[position], "_dynamo_source", None)
        if (old := flattening.pop(source, None)) and (found := _attributes(inputs[position])):
            if found not in seen:
                seen.append(found)
            found = seen[seen.index(found)]
            dynamo_guards.install_guard(source.make_guard(functools.partial(_match, found, old)))
            for guard in old:
                installed.remove(guard)


def _flattening(guards: Sequence[Guard]) -> dict[Any, list[Guard]]:
    """The guards that call `__tensor_flatten__`, by the source of their tensor."""
    on_context = getattr(dynamo_guards.GuardBuilder, "TENSOR_SUBCLASS_METADATA_MATCH", None)
    found = collections.defaultdict(list)
    for guard in guards:
        source: Any = guard.originating_source
        if guard.create_fn is on_context:
            found[source].append(guard)
        elif type(source) is getattr(sources, "SubclassAttrListSource", None):
            found[source.base].append(guard)
    return found


def _match(expected: _Attributes, old: list[Guard], builder: Any, guard: Guard) -> None:
    """Add our checks to Dynamo's tree of guards, or the `old` ones if this torch refuses them."""
    reason = [f"{expected.getter!r}({guard.name}) == {expected.values!r}"]
    for stack in ([guard.user_stack], []):  # older versions of torch take none
        with contextlib.suppress(TypeError, AttributeError):
            weight = builder.get_guard_manager(guard)
            weight.lambda_manager(
                python_lambda=expected.getter,
                source=f"attributes({guard.name})",
                example_value=expected.values,
                guard_manager_enum=dynamo_guards.GuardManagerType.GUARD_MANAGER,
            ).add_equals_match_guard(expected.values, reason, *stack)
            for name in expected.absent:
                weight.add_no_hasattr_guard(name, [f"not hasattr({guard.name}, {name!r})"], *stack)
            return
    for each in old:
        each.create(builder)


def _attributes(weight: Any) -> _Attributes | None:
    if hasattr(weight, "__metadata_guard__"):  # its class has its own idea of what is the same
        return None
    try:
        read = _read_by_flatten(weight)
        if type(weight).dtype is torch.Tensor.dtype:  # which Dynamo guards with the sizes
            read.pop("dtype", None)
        absent = [name for name, value in read.items() if value is _ABSENT]
        paths = [path for name in read if name not in absent for path in _paths(name, read[name])]
        paths = paths or ["__class__"]
        return _Attributes(paths, copy.deepcopy(operator.attrgetter(*paths)(weight)), absent)
    except Exception:  # the library's code is run on a stand-in, so anything may be raised
        return None


def _read_by_flatten(weight: Any) -> dict[str, Any]:
    """The attributes that `__tensor_flatten__` reads, but for the inner tensors.

    It is run with no globals, and on a stand-in whose inner tensors have no attributes. So it
    raises if it needs anything else.
    """
    parts, context = weight.__tensor_flatten__()
    read: dict[str, Any] = {}

    class StandIn:
        def __getattribute__(self, name: str) -> Any:
            if name in parts:
                return object()
            read[name] = _ABSENT
            read[name] = getattr(weight, name)
            return read[name]

    flatten = types.FunctionType(weight.__tensor_flatten__.__code__, _NO_GLOBALS)
    if flatten(StandIn()) != (parts, context):
        raise ValueError("the stand-in is flattened differently")
    return read


def _paths(path: str, value: Any) -> Iterator[str]:
    """`path`, or those to the type and fields of a dataclass, whose `__eq__` is Python."""
    if _is_plain(value):
        yield path
    elif dataclasses.is_dataclass(type(value)):
        yield f"{path}.__class__"
        fields = [field.name for field in dataclasses.fields(value)]
        for name in dict.fromkeys([*fields, *getattr(value, "__dict__", ())]):
            yield from _paths(f"{path}.{name}", getattr(value, name))
    else:
        raise TypeError(f"{path} cannot be compared without Python")


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return type(value) in _CONSTANTS or isinstance(value, enum.Enum)
