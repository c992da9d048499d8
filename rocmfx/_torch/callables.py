"""Names for what a graph's nodes call, which mean the same in another process."""

import math
import operator
import sys
import types
from pathlib import Path
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.fx import GraphModule
from torch.fx.experimental.sym_node import METHOD_TO_OPERATOR

from rocmfx._torch import all_nodes

_FUNCTIONS: dict[str, Any] = {
    f"{each.__module__}.{each.__name__}": each
    for each in (
        *METHOD_TO_OPERATOR.values(),
        *(operator.getitem, operator.not_, math.sqrt, torch.sym_int, torch.sym_sum),
        *(torch.amp._enter_autocast, torch.amp._exit_autocast, torch._C._set_grad_enabled),
        torch.autograd.grad_mode._enter_inference_mode,
        torch.autograd.grad_mode._exit_inference_mode,
    )
}
_NAMES = {function: name for name, function in _FUNCTIONS.items()}
# The others refer to tables of this process, or read the fake values in their graphs.
_HIGHER_ORDER = ("tag_activation_checkpoint", "out_dtype")
_KNOWN = ("aten", "prims", "rocmfx")
_USES_FILES = ("aten::from_file", "aten::save", "debugprims::")
_BUILT_IN = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
LIBRARIES = ("torch", "einops")
"""Those whose Python functions are known by their name and the library's version."""


def name_of(target: Any) -> str | None:
    """The name by which `named` finds an op, or a function that a retrace leaves in a graph."""
    if isinstance(target, OpOverload):
        name = f"{target._schema.name}.{target._overloadname}"
        return None if name.startswith(_USES_FILES) else name
    if isinstance(target, HigherOrderOperator):
        return target.name() if target.name() in _HIGHER_ORDER else None
    return _NAMES.get(target) if isinstance(target, (*_BUILT_IN, types.FunctionType)) else None


def named(name: str) -> Any:
    """Raises if there is none. It reaches nothing that `name_of` has no name for."""
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    if name in _HIGHER_ORDER:
        return getattr(torch.ops.higher_order, name)
    namespace, _, rest = name.partition("::")
    if namespace == "export":
        import torch.export.custom_ops as _  # noqa: F401 (defines its ops)
    packet, overload = rest.split(".")
    op = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    if not (isinstance(op, OpOverload) and name_of(op)):
        raise ValueError(f"{name} is not an op that a stored graph may call")
    return op


def identity_of(target: Any) -> str | None:
    """Text that settles what a retrace makes of a call in Dynamo's graph, if there can be any.

    There is none for code that the retrace runs and that may have been edited since.
    """
    if isinstance(target, OpOverloadPacket):
        overloads = [identity_of(getattr(target, name)) for name in target.overloads()]
        return None if None in overloads else str(overloads)
    if isinstance(target, OpOverload):
        is_known = target.namespace in _KNOWN
        is_opened = not is_known and target._can_decompose()
        return None if is_opened else f"{target._schema} {target.tags}"
    if isinstance(target, HigherOrderOperator):
        return target.name() if target.name() == "invoke_subgraph" else name_of(target)
    if isinstance(target, _BUILT_IN):
        home = str(getattr(target, "__objclass__", target).__module__)
        is_known = home.partition(".")[0] in ("torch", "_operator", "math", "builtins")
        return f"{home}.{target.__qualname__}" if is_known else None
    if target is torch.Size:
        return "torch.Size"
    if isinstance(target, types.FunctionType) and _is_as_released(target):
        return f"{target.__module__}.{target.__name__}"
    return None


def is_patched(method: str) -> bool:
    """Whether tensors have a method of this name that is somebody else's."""
    return hasattr(torch.Tensor, method) and not identity_of(getattr(torch.Tensor, method))


def batches_foreign_op(module: GraphModule) -> bool:
    targets = [node.target for node in all_nodes(module)]
    ops = (x for x in targets if isinstance(x, OpOverload | OpOverloadPacket))
    has_vmap = any(getattr(x, "__name__", "") == "_vmap_increment_nesting" for x in targets)
    return has_vmap and any(str(op).partition(".")[0] not in _KNOWN for op in ops)


def _is_as_released(function: types.FunctionType) -> bool:
    home = str(function.__module__)
    library = home.partition(".")[0]
    if library not in LIBRARIES or home.startswith("torch._dynamo"):  # which wraps a user's code
        return False
    owners = sys.modules.get(home), torch.Tensor
    if not any(getattr(owner, function.__name__, None) is function for owner in owners):
        return False
    folder = Path(str(sys.modules[library].__file__)).parent
    return Path(function.__code__.co_filename).is_relative_to(folder)
