"""Graphs and rocmfx's own records as plain data, which JSON can hold.

None, flags, numbers and text stand for themselves. All else is a list that starts with its kind.
Decoding calls none of a record's code, and imports nothing from outside rocmfx. Text becomes
code only as FX spells any graph: as a quoted string, or after a check that it is a bare name.
"""

import dataclasses
import enum
import importlib
import keyword
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from rocmfx import _torch, strided
from rocmfx._torch import callables
from rocmfx.kernels.base import Kernel

_ATOMS = frozenset({type(None), bool, int, float, str})
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_LARGEST_LITERAL = 2**20  # bytes


class NotPlain(Exception):
    """Something would not be the same after decoding. The message says what."""


def is_ours(kind: type) -> bool:
    return kind.__module__.startswith("rocmfx.") and kind.__qualname__.isidentifier()


def encode(value: Any) -> Any:
    return Encoder().value(value)


class Encoder:
    def __init__(self) -> None:
        self._numbers: dict[Node, int] = {}

    def value(self, value: Any) -> Any:
        kind = type(value)
        if kind in _ATOMS:
            return value
        if kind is Node:
            return ["node", self._numbers[value]]
        if kind is tuple or kind is torch.Size:
            return ["tuple", *map(self.value, value)]
        if isinstance(value, list):
            return ["list", *map(self.value, value)]
        if isinstance(value, dict):
            return ["dict", *([self.value(k), self.value(v)] for k, v in value.items())]
        if kind in _CONSTANTS:
            return ["torch", str(value).removeprefix("torch.")]
        if kind is torch.device:
            return ["device", str(value)]
        if kind is complex:
            return ["complex", value.real, value.imag]
        if kind is Tensor:
            return _literal(value)
        if isinstance(value, GraphModule):
            return self.graph(value)
        return self.other(value)

    def other(self, value: Any) -> Any:
        kind = type(value)
        if name := callables.name_of(value):
            return ["op", name]
        if is_ours(kind):
            start = ["record", kind.__module__, kind.__name__]
            if isinstance(value, enum.Enum):
                return [*start, {"name": value.name}]
            if isinstance(value, tuple):
                return [*start, {k: self.value(v) for k, v in value._asdict().items()}]  # type: ignore[attr-defined]
            if dataclasses.is_dataclass(kind):
                names = (field.name for field in dataclasses.fields(kind))
                return [*start, {name: self.value(getattr(value, name)) for name in names}]
            if isinstance(value, Kernel):
                return [*start, {k: self.value(v) for k, v in vars(value).items()}]
        raise NotPlain(f"it holds {getattr(value, '__name__', f'a {kind.__name__}')}")

    def graph(self, module: GraphModule) -> Any:
        if _torch.has_more_than_nodes(module):
            raise NotPlain("it holds a checkpoint's policy, or annotations")
        rows = []
        for number, node in enumerate(module.graph.nodes):
            self._numbers[node] = number
            rows.append(self.node(node, module))
        return ["graph", *rows]

    def node(self, node: Node, module: GraphModule) -> list[Any]:
        if node.op == "placeholder":
            return [node.op, node.name]
        if node.op == "get_attr":
            return [node.op, node.name, node.target, self.value(getattr(module, str(node.target)))]
        if node.op == "output":
            return [node.op, node.name, self.value(node.args[0])]
        kwargs = {name: self.value(each) for name, each in node.kwargs.items()}
        return [node.op, node.name, self.called(node), list(map(self.value, node.args)), kwargs]

    def called(self, node: Node) -> str:
        if name := callables.name_of(node.target):
            return name
        raise NotPlain(f"it calls {getattr(node.target, '__name__', node.target)}")


def _literal(tensor: Tensor) -> Any:
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized:
        raise NotPlain("it holds a tensor that has no plain values")
    if tensor.nbytes > _LARGEST_LITERAL or tensor.requires_grad or 0 in tensor.stride():
        raise NotPlain("it holds a tensor that is large, broadcast or trained")
    with _torch.unset_fake_temporarily():
        flat = tensor.resolve_conj().resolve_neg().cpu().flatten().contiguous()
        content = bytes(flat.view(torch.uint8).tolist()) if flat.numel() else b""
    return ["tensor", encode(Layout.of(tensor)), content.hex()]


@dataclasses.dataclass(frozen=True)
class Layout:
    """All of a tensor but its values."""

    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: Tensor) -> "Layout":
        offset: Any = tensor.storage_offset()
        return Layout(tensor.dtype, tensor.device, tuple(tensor.shape), tensor.stride(), offset)

    def empty(self) -> Tensor:
        tensor = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
        if not self.offset:
            return tensor
        flat = tensor.new_empty(self.offset + strided.footprint(tensor) // tensor.element_size())
        return flat.as_strided(self.shape, self.strides, self.offset)


def decode(data: Any, nodes: list[Node] | None = None) -> Any:
    """Raises some exception or other on data that `encode` cannot have given."""
    if type(data) in _ATOMS:
        return data
    kind, *rest = data
    if kind == "node" and nodes is not None:
        return nodes[rest[0]]
    if kind in ("tuple", "list"):
        items = [decode(each, nodes) for each in rest]
        return items if kind == "list" else tuple(items)
    if kind == "dict":
        return {decode(key): decode(value, nodes) for key, value in rest}
    return _DECODERS[kind](*rest)


def _constant(name: str) -> Any:
    if type(value := vars(torch)[name]) not in _CONSTANTS:
        raise ValueError(f"torch.{name} is not a constant")
    return value


def _tensor(layout: Any, content: str) -> Tensor:
    with _torch.unset_fake_temporarily():
        tensor = decode(layout).empty()
        if content:
            flat = torch.frombuffer(bytearray.fromhex(content), dtype=torch.uint8)
            tensor.copy_(flat.view(tensor.dtype).view(tensor.shape))
    return tensor


def import_ours(module: str) -> Any:
    if not module.startswith("rocmfx.") or "__main__" in module:
        raise ValueError(f"{module} is not a part of rocmfx")
    return importlib.import_module(module)


def _record(module: str, name: str, fields: dict[str, Any]) -> Any:
    kind = vars(import_ours(module))[name]
    values = {field: decode(each) for field, each in fields.items()}
    if is_ours(kind) and issubclass(kind, enum.Enum):
        return kind[values["name"]]
    if is_ours(kind) and issubclass(kind, tuple):
        return kind(**values)
    if not (is_ours(kind) and (dataclasses.is_dataclass(kind) or issubclass(kind, Kernel))):
        raise ValueError(f"{name} is not a record")
    record = object.__new__(kind)
    vars(record).update(values)
    return record


def _bare(name: str) -> str:
    if not name.isidentifier() or keyword.iskeyword(name):
        raise ValueError(f"{name!r} is not a name")
    return name


def _graph(*rows: list[Any]) -> GraphModule:
    graph, nodes, held = Graph(), list[Node](), dict[str, Any]()
    for op, name, *rest in rows:
        if op == "placeholder":
            node = graph.placeholder(_bare(name))
        elif op == "get_attr":
            held[_bare(rest[0])] = decode(rest[1])
            node = graph.create_node(op, rest[0], name=_bare(name))
        elif op == "output":
            node = graph.output(decode(rest[0], nodes))
        else:
            target, args, kwargs = rest
            args = tuple(decode(each, nodes) for each in args)
            kwargs = {_bare(key): decode(each, nodes) for key, each in kwargs.items()}
            target = callables.named(target)
            node = graph.create_node("call_function", target, args, kwargs, _bare(name))
        nodes.append(node)
    return _torch.module_of(graph, held)


_DECODERS: dict[str, Callable[..., Any]] = {
    "torch": _constant,
    "device": torch.device,
    "complex": complex,
    "tensor": _tensor,
    "op": callables.named,
    "record": _record,
    "graph": _graph,
}
