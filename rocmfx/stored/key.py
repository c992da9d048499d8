"""The key of a stored graph: all that rewriting reads, apart from `selection/readings.py`."""

import dataclasses
import enum
import functools
import hashlib
import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from rocmfx import _torch, targets
from rocmfx._torch import callables, dynamo, inductor, retrace, shape_guards, shards
from rocmfx.kernels import aiter_library
from rocmfx.kernels.base import Operation
from rocmfx.options import Options
from rocmfx.selection.cache import fingerprint
from rocmfx.stored import plain

_OTHER_OPTIONS = ("cache_dir", "dump_dir", "inductor")  # the last is a part of the settings
_TORCHAO_KERNELS = ("mslk", "fbgemm_gpu")  # it calls other ops where these are installed


def key_of(
    graph: GraphModule,
    inputs: Sequence[Any],
    names: dynamo.ModuleNames,
    options: Options,
    settings: inductor.Settings,
) -> str:
    """For Dynamo's graph, as it is being compiled. Raises `NotPlain` if there can be none."""
    if _is_extended():
        raise plain.NotPlain("rocmfx has been given other passes, operations or kernels")
    if retrace.is_a_piece() or any(map(shards.involves_ranks, inputs)):
        raise plain.NotPlain("it is a part of a distributed model")
    if shape_guards.depend_on_values():
        raise plain.NotPlain("a number in it depends on a tensor's values")
    if callables.batches_foreign_op(graph):
        raise plain.NotPlain("it has both vmap and a custom op, whose rule may have changed")
    describer = _Describer(names)
    pairs = zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True)
    chosen = {k: v for k, v in vars(options).items() if k not in _OTHER_OPTIONS}
    facts = [
        describer.graph(graph),
        [describer.given(*pair) for pair in pairs],
        shape_guards.described(),
        list(names) if options.exclude else None,
        dynamo.is_evaluating(),
        plain.encode(chosen),
        inductor.described(settings),
        inductor.cache_identity(),  # so that what rids Inductor of a stale graph rids us of ours
        _torch.global_state(),
        _machine(sorted(describer.devices, key=str)),
        sorted((name, sys.modules[name].__version__) for name in describer.libraries),
    ]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:40]


def _machine(devices: Sequence[torch.device]) -> list[Any]:
    """These devices, and the software that chooses and runs kernels for them."""
    gpus = [device for device in devices if device.type == "cuda"]
    variables = sorted(pair for pair in os.environ.items() if pair[0].startswith("AITER_"))
    aiter = aiter_library.why_absent(), aiter_library.switches(), variables
    return [
        fingerprint(torch.device("cpu"), [aiter, aiter_library.hipblaslt()]),
        [fingerprint(device, [targets.of_device(device)]) for device in gpus],
        bool(gpus) and torch.cuda.is_current_stream_capturing(),  # then nothing is measured
    ]


def _is_extended() -> bool:
    """Nothing can have been added to a table that has not been imported."""
    tables = (sys.modules.get(f"rocmfx.{kind}.registry") for kind in ("passes", "kernels"))
    folders = (
        x for name, x in [*sys.modules.items()] if name.rpartition(".")[0] == "rocmfx.kernels"
    )
    operations = (x for folder in folders for x in vars(folder).values() if type(x) is Operation)
    return any(x and x.is_extended() for x in tables) or any(x.is_extended for x in operations)


class _Describer(plain.Encoder):
    """Encodes what is only compared, and never decoded."""

    def __init__(self, names: dynamo.ModuleNames) -> None:
        super().__init__()
        self.devices: set[torch.device] = set()
        self.libraries: set[str] = set()
        self._names, self._storages = names, dict[object, int]()
        self._identity_of = functools.cache(callables.identity_of)
        self._text_of = functools.cache(str)  # sympy is slow to print

    def node(self, node: Node, module: GraphModule) -> list[Any]:
        if node.op == "get_attr" and isinstance(getattr(module, str(node.target)), Tensor):
            raise plain.NotPlain("Dynamo has made a constant of a tensor")
        # The results' strides answer for the switches that choose torch's kernels, and for fakes.
        result = self.fake(node.meta.get("example_value"))
        place = self._names.of(node), node.meta.get("stack_trace")
        return [*super().node(node, module), result, *place]

    def called(self, node: Node) -> str:
        if node.op == "call_method":
            if callables.is_patched(str(node.target)):
                raise plain.NotPlain(f"it calls {node.target}, a method that is not torch's")
            return str(node.target)
        if node.op != "call_function" or not (identity := self._identity_of(node.target)):
            raise plain.NotPlain(f"it calls {getattr(node.target, '__name__', node.target)}")
        if (library := identity.partition(".")[0]) in callables.LIBRARIES:
            self.libraries.add(library)
        return identity

    def value(self, value: Any) -> Any:
        if type(value) is torch.device:
            self.devices.add(value)
        return super().value(value)

    def other(self, value: Any) -> Any:
        kind = type(value)
        if kind is slice:
            return ["slice", self.value((value.start, value.stop, value.step))]
        if value is ... or isinstance(value, enum.Enum):
            return [kind.__qualname__, repr(value)]
        if isinstance(value, tuple):
            return [kind.__qualname__, self.value(tuple(value))]
        if dataclasses.is_dataclass(kind):
            return [kind.__qualname__, self.value(vars(value))]
        return super().other(value)

    def fake(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.layout != torch.strided or value.is_nested:
                raise plain.NotPlain("it holds a sparse or nested tensor")
            self.devices.add(getattr(value, "fake_device", None) or value.device)
            sizes = *value.shape, *value.stride(), value.storage_offset()
            return [str(value.dtype), value.requires_grad, *map(self.fake, sizes)]
        if isinstance(value, tuple | list):
            return list(map(self.fake, value))
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return self._text_of(value.node.expr)
        return value if type(value) is int else None

    def given(self, placeholder: Node, real: Any) -> Any:
        if isinstance(real, torch.SymInt):
            return self.fake(real)
        if not isinstance(real, Tensor) or retrace.is_gathered(placeholder):
            raise plain.NotPlain(f"it takes a {type(real).__name__}, or a weight of FSDP's")
        fake = placeholder.meta["example_value"]
        return [retrace.is_static(placeholder), real.is_leaf, self._tensor(real, fake)]

    def _tensor(self, real: Tensor, fake: Tensor) -> Any:
        kind, is_parameter = type(real), isinstance(real, torch.nn.Parameter)
        facts = [kind.__module__, kind.__qualname__, is_parameter, str(real.device)]
        facts += [self.fake(fake), real.is_inference(), real.is_conj(), real.is_neg()]
        facts += [self.fake(real)]  # as it was before the graph changed any strides in place
        if _torch.is_plain(fake):  # inputs that share memory are rewritten with more care
            storage = _torch.storage_id(real)
            return [*facts, self._storages.setdefault(storage, len(self._storages))]
        if not kind.__module__.startswith("torchao."):  # the retrace runs a subclass's code
            raise plain.NotPlain(f"it takes a {kind.__name__}")
        self.libraries.add("torchao")
        parts, context = real.__tensor_flatten__()  # type: ignore[attr-defined]
        inner = {name: self._tensor(getattr(real, name), getattr(fake, name)) for name in parts}
        return [*facts, inner, self.value(context), _torchao_build(kind.__module__)]


@functools.cache
def _torchao_build(module: str) -> list[Any]:
    source = os.stat(str(sys.modules[module].__file__))
    has_kernels = [importlib.util.find_spec(name) is not None for name in _TORCHAO_KERNELS]
    return [source.st_size, source.st_mtime_ns, has_kernels]
