"""DTensors as their local shards, which are what kernels see.

The traced graph takes and returns plain tensors and spells out its collectives. DTensors are
unwrapped before each call and wrapped again after it.
"""

import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.source import AttrSource
from torch._inductor import config
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from rocmfx._torch import is_symbolic, picker

aten = torch.ops.aten

_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.expand.default)
_RESHAPING_COLLECTIVES = (
    *("_micro_pipeline_tp", "reorder_for_compute_comm_overlap"),
    *("bucket_all_gathers_fx", "bucket_reduce_scatters_fx", "bucket_all_reduces_fx"),
    "aten_distributed_optimizations.enable_overlap_scheduling",
    "aten_distributed_optimizations.allow_comms_decompositions",
)


def _is_instance(value: object, module: str, name: str) -> bool:
    # These modules are slow to import, and some builds of torch lack them.
    kind = getattr(sys.modules.get(f"torch.distributed.{module}"), name, None)
    return kind is not None and isinstance(value, kind)


def is_sharded(value: object) -> bool:
    return _is_instance(value, "tensor", "DTensor")


def _is_in_flight(value: object) -> bool:
    """Whether this is the result of a collective that eager code has started."""
    return _is_instance(value, "_functional_collectives", "AsyncCollectiveTensor")


def is_distributed(value: object) -> bool:
    return is_sharded(value) or _is_in_flight(value)


def _names_ranks(value: object) -> bool:
    is_mesh = _is_instance(value, "device_mesh", "DeviceMesh")
    return is_mesh or _is_instance(value, "distributed_c10d", "ProcessGroup")


def involves_ranks(value: object) -> bool:
    return is_distributed(value) or _names_ranks(value)


def is_collective(node: Node) -> bool:
    namespace = getattr(node.target, "namespace", "")
    return "c10d" in namespace or namespace in ("_dtensor", "symm_mem")


def why_ranks_must_agree(settings: Mapping[str, Any]) -> str | None:
    """The setting, if any, under which a graph's collectives depend on the ops around them."""
    for name in _RESHAPING_COLLECTIVES:
        default: Any = config
        for part in name.split("."):
            default = getattr(default, part, None)
        if settings.get(name, default) not in (None, False, "none"):
            return f"Inductor's {name} needs the same graph on every rank: turn it off"
    if getattr(torch.compiler.config, "compile_on_one_rank", False):
        return "compile_on_one_rank needs the same graph on every rank: turn it off"
    return None


def local(value: Any) -> Any:
    """A DTensor's shard. Anything else is itself."""
    return value._local_tensor if is_sharded(value) else value


def arrived(value: Any) -> Any:
    """`local`, after waiting for any collective that eager code left filling it."""
    value = local(value)
    return value.trigger_wait() if _is_in_flight(value) else value


def wrapped_like(model: Any, shard: Tensor) -> Tensor:
    shape, strides = (tuple(map(_settled, x)) for x in (model.shape, model.stride()))
    return _Wrapping.of(model).around(shard, shape, strides)


def _settled(size: Any) -> Any:
    """The tracer can rebuild any symbolic size from the graph's inputs, except a constant one."""
    is_constant = isinstance(size, torch.SymInt) and size.node.expr.is_number
    return int(size.node.expr) if is_constant else size


def stand_in(real: Any, fake: Callable[[Tensor], Tensor]) -> Any:
    """The fake of a graph's input, in which collectives have finished."""
    if not isinstance(real, Tensor):
        return real
    if not is_sharded(real):
        return fake(real).elem if _is_in_flight(real) else fake(real)  # type: ignore[attr-defined]
    whole = fake(real)
    return wrapped_like(whole, local(whole).elem if _is_in_flight(local(real)) else local(whole))


def source_of(placeholder: Node, real: Any, part: str) -> Any:
    """Where Dynamo's guards find `arrived(real)`, or the attribute `part` of `real`."""
    source = getattr(placeholder, "_dynamo_source", None)
    if _is_in_flight(local(real)):
        return None
    name = "_local_tensor" if is_sharded(real) else part
    return AttrSource(source, name) if source and name else source


@dataclass(frozen=True)
class _Wrapping:
    """All of a DTensor but its shard and its sizes."""

    kind: Any
    parts: dict[str, Any]
    context: Any

    @staticmethod
    def of(tensor: Any) -> "_Wrapping":
        names, context = tensor.__tensor_flatten__()
        parts = {name: getattr(tensor, name) for name in names if name != "_local_tensor"}
        real = {name: getattr(part, "real_obj", part) for name, part in parts.items()}
        return _Wrapping(type(tensor), real, context)

    def around(self, shard: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
        parts = {**self.parts, "_local_tensor": shard}
        return self.kind.__tensor_unflatten__(parts, self.context, torch.Size(shape), strides)


class Boundary:
    """Between the values of Dynamo's graph and those of the graph on plain tensors."""

    def __init__(self, inputs: Sequence[Any], parts: Mapping[int, Sequence[str]]) -> None:
        """`parts` names the attributes that take the place of the inputs at some positions."""
        # Meshes and groups are left out: the traced collectives name their groups.
        kept = [i for i, x in enumerate(inputs) if not _names_ranks(x)]
        self.keep([(i, name) for i in kept for name in parts.get(i, [""])])
        self._wrapped = [i for i, x in enumerate(inputs) if is_distributed(x)]
        self.is_distributed = bool(self._wrapped) or len(kept) < len(inputs)
        self.unwraps = self.is_distributed or bool(parts)
        """Whether the two graphs' inputs differ."""
        self._outputs: dict[int, _Wrapping] = {}
        self._sizes: list[list[int | Callable[[Sequence[Any]], int]]] = []
        self._count = 0

    def keep(self, kept: list[tuple[int, str]]) -> None:
        """Give each input of the new graph its position in Dynamo's and its attribute, if any."""
        self.kept, parts = kept, [(i, name) for i, name in kept if name]
        self._owners, self._names = picker([i for i, _ in parts]), [name for _, name in parts]
        from_the_end = {part: i - len(parts) for i, part in enumerate(parts)}
        self._in_order = picker([from_the_end.get(each, each[0]) for each in kept])

    @property
    def gives_dtensors(self) -> bool:
        return bool(self._outputs)

    def outline(self) -> tuple[list[tuple[int, str]], bool, int]:
        """All there is to a boundary that no DTensor crosses."""
        return self.kept, self.unwraps, self._count

    @staticmethod
    def from_outline(kept: list[tuple[int, str]], unwraps: bool, count: int) -> "Boundary":
        boundary = Boundary((), {})
        boundary.keep(kept)
        boundary.unwraps, boundary._count = unwraps, count
        return boundary

    def inputs(self, given: Sequence[Any]) -> Sequence[Any]:
        values = list(given)
        for position in self._wrapped:
            values[position] = arrived(values[position])
        # This runs for every weight on every call, so the loops stay out of Python.
        values.extend(map(getattr, self._owners(values), self._names))
        return self._in_order(values)

    def flatten(self, results: Sequence[Any]) -> Sequence[Any]:
        """What the local graph returns: shards, then any symbolic sizes of their wholes."""
        flat, self._count = list(map(local, results)), len(results)
        for position, result in enumerate(results):
            if is_sharded(result):
                self._outputs[position] = _Wrapping.of(result)
                self._sizes.append(sizes := list[Any]())
                for size in (*result.shape, *result.stride()):
                    if is_symbolic(size):
                        sizes.append(operator.itemgetter(len(flat)))
                        flat.append(size)
                    else:
                        sizes.append(int(size))
        return flat if self._outputs else results

    def around(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """A compiled local graph, as a function like Dynamo's graph."""
        if not (self.unwraps or self._outputs):
            return compiled

        def run(*args: Any) -> Any:
            flat = compiled(*self.inputs(args))
            results = list(flat[: self._count])
            for (position, wrapping), sizes in zip(self._outputs.items(), self._sizes):
                known = tuple(x if isinstance(x, int) else x(flat) for x in sizes)
                rank = len(known) // 2
                results[position] = wrapping.around(flat[position], known[:rank], known[rank:])
            return results

        return run


def on_shards(function: Callable[..., Any], args: Any, kwargs: Any) -> Tensor | None:
    """`function` of DTensors, as one call on their shards. None unless DTensor does just that.

    Both ways are run without tracing, and must come down to the very same ops. So no rule about
    placements is repeated here, and none can go out of date.
    """
    shards = tree_map(local, (args, kwargs))
    with disable_proxy_modes_tracing():
        with _Derivations() as theirs:
            whole = function(*args, **kwargs)
        if not is_sharded(whole) or theirs.communicates:
            return None
        try:
            with _Derivations() as ours:
                result = function(*shards[0], **shards[1])
        except RuntimeError:  # the shards' sizes do not fit together
            return None
    if ours.of(result) != theirs.of(local(whole)):
        return None
    return wrapped_like(whole, function(*shards[0], **shards[1]))


class _Derivations(TorchDispatchMode):
    """For each plain tensor that is made, the ops that made it."""

    def __init__(self) -> None:
        super().__init__()
        self._made: dict[int, tuple[Tensor, object]] = {}
        self.communicates = False

    def of(self, value: object) -> object:
        if isinstance(value, Tensor):
            return self._made.get(id(value), (value, id(value)))[1]
        return [self.of(x) for x in value] if isinstance(value, list | tuple) else str(value)

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None):  # type: ignore[no-untyped-def, override]
        kwargs = kwargs or {}
        if any(map(is_sharded, tree_leaves((args, kwargs)))):
            return NotImplemented  # DTensor runs the op, and comes back here with its shards
        if op.namespace == "aten":
            with self:  # composite ops get this far in inference mode
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        self.communicates |= op.namespace not in ("aten", "prim")
        result = op(*args, **kwargs)
        if op in _RESHAPES:  # one shape has many spellings
            call = op is aten.expand.default, self.of(args[0]), self.of(result.shape)
        else:
            call = op, self.of(args), {name: self.of(x) for name, x in kwargs.items()}  # type: ignore[assignment]
        for index, tensor in enumerate(tree_leaves(result)):
            if isinstance(tensor, Tensor):
                self._made[id(tensor)] = tensor, (call, index)
        return result
