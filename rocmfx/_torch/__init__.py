"""Everything that leans on torch's private API, tested on each supported version.

This file reads nodes and tensors. Each module beside it has one other job.
"""

import contextlib
import contextvars
import hashlib
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard, TypeVar

from rocmfx import versions

if reason := versions.why_too_old():  # before the imports that it would break
    raise ImportError(f"rocmfx: {reason}.")

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = ["FakeTensorMode", "tree_leaves", "tree_map", "tree_map_only", "unset_fake_temporarily"]

aten = torch.ops.aten
T = TypeVar("T")

DataDependent = symbolic_shapes.GuardOnDataDependentSymNode
"""Raised by comparing a size that depends on a tensor's values."""

NEEDS_VALUES = (
    DataDependent,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)
"""Raised by running code that reads the values of fake tensors."""

surely = symbolic_shapes.statically_known_true
"""Whether a comparison of sizes holds for every input. It adds no guard."""

without_autocast = torch._C._DisableAutocast

spin = torch.cuda._sleep
"""Queue a kernel that only waits, for this many cycles of the GPU's clock."""

KEPT_WHOLE, MAY_WRITE = "rocmfx_kept_whole", "rocmfx_may_write"
"""Keys in `Node.meta` of a call on a subclass: its name, and whether an operand is written to."""

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_SIZE_OPS = (aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset)
_LIKE_SELF = (
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full),
    aten._assert_tensor_metadata,
)
_LIKE_OTHER = (aten.type_as, aten.view_as, aten.expand_as, aten.reshape_as)


class Uncapturable(Exception):
    """The graph goes to Inductor as Dynamo made it. The message is the reason."""


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """`operator.itemgetter`, but always giving a sequence."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda items: [items[position] for position in positions]


def op_of(node: Node) -> OpOverload | None:
    return node.target if isinstance(node.target, OpOverload) else None


def bind_arguments(node: Node) -> dict[str, Any]:
    op = op_of(node)
    assert op is not None, f"{node} has no schema"
    parameters = op._schema.arguments
    defaults = {each.name: each.default_value for each in parameters}
    return defaults | dict(zip((each.name for each in parameters), node.args)) | dict(node.kwargs)


def reads_only_metadata(node: Node) -> bool:
    return (op := op_of(node)) is not None and op.overloadpacket in _SIZE_OPS + _LIKE_SELF


def operands_read(node: Node) -> list[Node]:
    """The tensors whose values this node reads, and not just their sizes or dtypes."""
    if reads_only_metadata(node):
        return []
    op = op_of(node)
    operands = node.all_input_nodes[:1] if op and op.overloadpacket in _LIKE_OTHER else None
    return [x for x in operands or node.all_input_nodes if not is_symbolic(x.meta.get("val"))]


def operands_written(node: Node) -> list[Node]:
    """The tensors that this node may change in place."""
    if isinstance(node.target, HigherOrderOperator):
        return _written_inside(node)
    if (op := op_of(node)) is None:
        return node.all_input_nodes if node.meta.get(MAY_WRITE) else []
    written = [x.name for x in op._schema.arguments if x.alias_info and x.alias_info.is_write]
    if "_norm" in op.name() and not written:  # most schemas do not admit to updating statistics
        given = bind_arguments(node)
        if given.get("training", given.get("use_input_stats", "_stats" in op.name())):
            written = [name for name in ("running_mean", "running_var") if name in given]
    if op.overloadpacket is aten.detach_ or not written:
        return []
    given = bind_arguments(node)
    return [x for x in tree_leaves([given[name] for name in written]) if isinstance(x, Node)]


def _written_inside(node: Node) -> list[Node]:
    """All the operands of a higher-order op, if it or a graph that it runs writes to an input."""

    def writes_input(module: GraphModule) -> bool:
        def memory(nodes: Iterable[Node]) -> set[StorageWeakRef]:
            return storages([each.meta.get("val") for each in nodes])

        written = memory(x for each in module.graph.nodes for x in operands_written(each))
        return bool(written & memory(module.graph.find_nodes(op="placeholder")))

    owner = node.graph.owning_module
    held = (getattr(owner, str(x.target)) for x in node.all_input_nodes if x.op == "get_attr")
    branches = (each for each in held if isinstance(each, GraphModule))
    does_write = "mutation" in node.target.name() or any(map(writes_input, branches))  # type: ignore[union-attr]
    return [x for x in node.all_input_nodes if x.op != "get_attr"] if does_write else []


def is_pure(node: Node) -> bool:
    """Whether the node only computes its value, and the same one each time."""
    if node.op != "call_function":
        return node.op == "get_attr"
    if KEPT_WHOLE in node.meta or isinstance(node.target, HigherOrderOperator):
        return False
    if (op := op_of(node)) is None:  # arithmetic on sizes, and getitem
        return node.target.__module__ in ("_operator", "operator", "math") or (
            is_symbolic(node.meta.get("val"))
        )
    if op.namespace not in ("aten", "rocmfx") or not op._schema.returns or operands_written(node):
        return False
    return not is_random(node)


def is_random(node: Node) -> bool:
    """Whether this call of an op draws random numbers."""
    op = op_of(node)
    if op is None or not (torch.Tag.nondeterministic_seeded in op.tags or "dropout" in op.name()):
        return False
    given = bind_arguments(node)
    return not (given.get("train") is False or given.get("dropout_p", given.get("p")) == 0)


def all_nodes(module: GraphModule) -> list[Node]:
    """Those of its own graph, and of every graph that it holds."""
    graphs = (each.graph for each in module.modules() if isinstance(each, GraphModule))
    return [node for graph in graphs for node in graph.nodes]


def is_aten(node: Node) -> bool:
    return getattr(node.target, "namespace", None) == "aten"


def is_ours(node: Node) -> bool:
    return getattr(node.target, "namespace", None) == "rocmfx"


def is_view(node: Node) -> bool:
    op = op_of(node)
    return op is not None and op.is_view


def is_elementwise(node: Node) -> bool:
    op = op_of(node)
    return op is not None and torch.Tag.pointwise in op.tags


def is_under_autocast(node: Node, device_type: str) -> bool:
    """Whether autocast is on at this node of the graph being compiled."""
    entries = node.graph.find_nodes(op="call_function", target=torch.amp._enter_autocast)
    for enter in reversed(entries):
        if enter.args[0] == device_type and enter < node and all(node < x for x in enter.users):
            return bool(enter.args[2])
    return torch.is_autocast_enabled(device_type)


def is_erased(node: Node) -> bool:
    return node._erased


def storages(value: Any) -> set[StorageWeakRef]:
    """What identifies the memory of each tensor in `value`. Views share it."""
    tensors = [x for x in tree_leaves(value) if isinstance(x, Tensor)]
    plain = [inner for x in tensors for inner in inner_tensors(x) if inner.layout == torch.strided]
    return {StorageWeakRef(x.untyped_storage()) for x in plain}


def storage_id(tensor: Tensor) -> int:
    """Equal for plain tensors that share memory, while they live."""
    return tensor.untyped_storage()._cdata


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    """The tensor itself, or the plain tensors that a wrapper subclass is made of."""
    if not is_traceable_wrapper_subclass(tensor):
        return [tensor]
    parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return [inner for part in parts if isinstance(part, Tensor) for inner in inner_tensors(part)]


def inner_tensor(tensor: Tensor, name: str) -> Tensor:
    """A part of a wrapper subclass, read so that a traced graph reads it too."""
    import torch.export.custom_ops  # defines the op

    return torch.ops.export.access_subclass_inner_tensor.default(tensor, name)


def is_plain(tensor: Tensor) -> bool:
    plain_types = (Tensor, torch.nn.Parameter, FakeTensor)
    return type(tensor) in plain_types and tensor.layout == torch.strided and not tensor.is_nested


def is_symbolic(value: Any) -> TypeGuard[torch.SymInt]:
    return isinstance(value, _SYMBOLIC) and not value.node.expr.is_number


def guarded(number: Any) -> Any:
    """A symbolic number's value, to which the compiled graph is then specialised."""
    return symbolic_shapes.guard_scalar(number) if isinstance(number, _SYMBOLIC) else number


@contextlib.contextmanager
def holding(variable: contextvars.ContextVar[T], value: T) -> Iterator[None]:
    """Set a context variable for the length of a block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


_assumed: contextvars.ContextVar[Mapping[Any, int] | None] = contextvars.ContextVar(
    "assumed", default=None
)


@contextlib.contextmanager
def assuming(values: Mapping[Any, int]) -> Iterator[None]:
    """Make `hint` answer for a call in which these symbols have these values."""
    with holding(_assumed, values):
        yield


def first_values(shapes: symbolic_shapes.ShapeEnv) -> dict[Any, Any]:
    """Each symbol's value in the call being compiled."""
    return shapes.backed_var_to_val if hasattr(shapes, "backed_var_to_val") else shapes.var_to_val


def hint(number: Any) -> Any:
    """A symbolic number's value in the call being compiled. It adds no guard."""
    if not isinstance(number, _SYMBOLIC):
        return number
    if number.node.hint is None:
        return guarded(number)
    if (assumed := _assumed.get()) and isinstance(number, torch.SymInt):
        assert number.node.shape_env is not None
        expression, values = number.node.expr, first_values(number.node.shape_env)
        return int(expression.subs({x: assumed.get(x, values[x]) for x in expression.free_symbols}))
    return number.node.hint


def nbytes(tensor: Tensor) -> int:
    """`Tensor.nbytes`, which takes no symbols, at the sizes that `hint` gives."""
    return math.prod(map(hint, tensor.shape)) * tensor.element_size()


def is_steady(size: Any) -> bool:
    """Whether a size stays put when the graph's sizes double, as `k // (k // 128)` does."""
    if not is_symbolic(size):
        return True
    assert size.node.shape_env is not None
    first, values = hint(size), first_values(size.node.shape_env)
    with assuming({symbol: 2 * values[symbol] for symbol in size.node.expr.free_symbols}):
        return hint(size) == first


@contextlib.contextmanager
def faking(mode: FakeTensorMode) -> Iterator[None]:
    """Compute on fake tensors as inference does, whatever the caller has switched on."""
    with mode, enable_python_dispatcher(), torch.no_grad(), without_autocast():
        yield


def fake_on_cpu(mode: FakeTensorMode, tensor: Tensor) -> Tensor:
    """A fake CPU tensor like this one, wherever that is."""
    if is_plain(tensor):
        fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    elif not is_traceable_wrapper_subclass(tensor):
        raise TypeError(f"a {type(tensor).__name__} has no fake")
    elif tensor.is_meta:
        names, context = tensor.__tensor_flatten__()
        parts = {name: getattr(tensor, name) for name in names}
        parts |= {name: fake_on_cpu(mode, x) for name, x in parts.items() if isinstance(x, Tensor)}
        fake = type(tensor).__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())
    else:
        return mode.from_tensor(tensor)
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    if is_parameter:
        return torch.nn.Parameter(fake, tensor.requires_grad)
    return fake.requires_grad_() if tensor.requires_grad else fake


def scaled_mm_takes_mxfp4(device: torch.device) -> bool:
    """Whether torchao can count on `torch._scaled_mm` for MXFP4 here, as from Blackwell on."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return is_nvidia and torch.cuda.get_device_capability(device) >= (10, 0)


def attribute_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    return [vars(module), module._parameters, module._buffers]


def trace(function: Callable[..., Any], mode: FakeTensorMode, args: Sequence[Any]) -> GraphModule:
    """The pre-dispatch ATen graph of a function of fake tensors."""
    with faking(mode):
        module = make_fx(lambda *xs: function(*xs), pre_dispatch=True)(*args)
    name_literals(module)
    return module


def name_literals(module: GraphModule) -> None:
    """Put each literal tensor's value in its name, which AOTAutograd's cache key does read."""
    nodes = module.graph.find_nodes(op="get_attr")
    attributes = {node: getattr(module, node.target) for node in nodes}
    module._buffers.clear()  # as buffers they would need sources in the user's code
    for node, literal in attributes.items():
        if isinstance(literal, GraphModule):  # a branch of `cond`
            name_literals(literal)
            literal.recompile()
            continue
        if type(literal) is not Tensor:
            raise Uncapturable(f"a {type(literal).__name__} made inside it cannot be traced")
        with unset_fake_temporarily():
            values = None if literal.is_meta else literal.tolist()
        facts = literal.dtype, literal.device, literal.shape, literal.stride(), values
        node.target = "literal_" + hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
        set_literal(module, node.target, literal)


def set_literal(module: GraphModule, name: str, literal: object) -> None:
    object.__setattr__(module, name, literal)


def module_of(graph: Graph, held: Mapping[str, Any]) -> GraphModule:
    """A module with these literals and subgraphs. Its code is generated when it is first needed."""
    module = _LazyGraphModule(dict(held), graph)
    module._buffers.clear()
    for name, literal in held.items():
        if isinstance(literal, Tensor):
            set_literal(module, name, literal)
    return module


def has_more_than_nodes(module: GraphModule) -> bool:
    """Whether Inductor would learn something from this graph that its calls do not show."""
    has_policy = "_checkpoint_context_fn" in module.meta
    return has_policy or any(node.meta.get("custom") for node in module.graph.nodes)


def global_state() -> list[Any]:
    """Those of torch's switches that can change what tracing records."""
    kinds = "cpu", "cuda"
    return [
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        [(torch.is_autocast_enabled(x), str(torch.get_autocast_dtype(x))) for x in kinds],
        torch.is_autocast_cache_enabled(),
        str(torch.get_default_dtype()),
        str(torch.get_default_device()),
        is_transformed(),
    ]


def is_transformed() -> bool:
    """Whether vmap or forward-mode differentiation is looking on."""
    return (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def on_device(device: torch.device) -> torch.cuda.device:
    """Make a GPU current. For any other device it does nothing."""
    return torch.cuda.device(device if device.type == "cuda" else -1)
