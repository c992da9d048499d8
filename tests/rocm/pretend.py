"""A torch that says it is a ROCm build with one GPU, while its tensors stay in CPU memory.

It keeps torch's rule about forks, and its CUDA graphs record ops and run them again. It serves
eager code only: Dynamo and Inductor would not be taken in.
"""

import contextlib
import dataclasses
import functools
import os
import types

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cuda", 0)

_METHODS = ("to", "new_empty", "new_empty_strided", "new_zeros", "contiguous", "flip")
_FACTORIES = (
    *("arange", "empty", "empty_like", "empty_strided", "full", "ones", "rand", "randint"),
    *("bmm", "randn", "randperm", "tensor", "zeros"),
)


@dataclasses.dataclass
class Gpu:
    name: str = "AMD Instinct MI300X"
    architecture: str = "gfx942:sramecc+:xnack-"
    compute_units: int = 304
    free_bytes: int = 2**37
    cached_bytes: int = 0
    """What `empty_cache` would free."""
    times_emptied: int = 0
    stream: int = 0
    is_capturing: bool = False
    replay: int = 0
    """1 during a graph's first replay, 2 during its second, and 0 outside any."""
    allocations: list | None = None
    """If this is a list, each new tensor is added to it."""
    first_user: int | None = None

    def is_available(self):
        """Even this question starts the driver, which no fork can then use."""
        self.first_user = self.first_user or os.getpid()
        return True

    def open(self):
        self.is_available()
        if self.first_user != os.getpid():
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        return 0

    def properties(self, device=None):
        self.open()
        return types.SimpleNamespace(
            name=self.name,
            gcnArchName=self.architecture,
            multi_processor_count=self.compute_units,
            warp_size=64 if self.architecture.startswith("gfx9") else 32,
            total_memory=192 * 2**30,
            major=int(self.architecture.partition(":")[0][3:-2]),
            minor=int(self.architecture.partition(":")[0][-2]),
        )

    def empty_cache(self):
        self.free_bytes, self.cached_bytes = self.free_bytes + self.cached_bytes, 0
        self.times_emptied += 1


gpu = Gpu()


@dataclasses.dataclass(frozen=True)
class _Stream:
    """Work on a CPU is done when its call returns, so there is never any to wait for."""

    cuda_stream: int

    def synchronize(self):
        pass

    def wait_stream(self, other):
        pass


class _Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps, self.replays = [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        call = functools.partial(op, *args, **kwargs or {})
        results = call()
        if not op.is_view:
            self.steps.append((call, results))
        return results

    def replay(self):
        gpu.replay = self.replays = self.replays + 1
        try:
            for call, results in self.steps:
                for old, new in zip(tree_leaves(results), tree_leaves(call())):
                    old.copy_(new)
        finally:
            gpu.replay = 0


@contextlib.contextmanager
def _capture(graph):
    gpu.is_capturing = True
    try:
        with graph:
            yield
    finally:
        gpu.is_capturing = False


def _on_the_cpu(function):
    def moved(value):
        if value != "cuda" if isinstance(value, str) else getattr(value, "type", "") != "cuda":
            return value
        gpu.open()
        return "cpu"

    @functools.wraps(function)
    def call(*args, **kwargs):
        result = function(*map(moved, args), **{k: moved(v) for k, v in kwargs.items()})
        if gpu.allocations is not None and not any(result is x for x in args):
            gpu.allocations.append(result)
        return result

    return call


def install(patch):
    """Change torch through `patch`, which works as `monkeypatch.setattr` does. Returns the GPU."""
    global gpu
    gpu = Gpu()
    meta = torch.device("meta")
    changes = {
        torch.version: {"hip": "7.2.0", "cuda": None},
        torch: {name: _on_the_cpu(getattr(torch, name)) for name in _FACTORIES},
        torch.Tensor: {
            "device": property(lambda x: meta if x.is_meta else DEVICE),
            "is_cuda": property(lambda x: not x.is_meta),
            "get_device": lambda x: 0,
            **{x: _on_the_cpu(getattr(torch.Tensor, x)) for x in _METHODS},
        },
        torch.cuda: {
            "is_available": gpu.is_available,
            "device_count": lambda: 1,
            "current_device": lambda: gpu.open(),
            "set_device": lambda device: gpu.open(),
            "_exchange_device": lambda index: -1,
            "_maybe_exchange_device": lambda index: -1,
            "get_device_properties": gpu.properties,
            "mem_get_info": lambda device=None: (gpu.free_bytes, gpu.properties().total_memory),
            "synchronize": lambda device=None: None,
            "empty_cache": gpu.empty_cache,
            "current_stream": lambda device=None: _Stream(gpu.stream),
            "is_current_stream_capturing": lambda: gpu.is_capturing,
            "CUDAGraph": _Graph,
            "graph": _capture,
        },
        torch._C: {
            "_cuda_getDevice": lambda: gpu.open(),
            "_cuda_getCurrentRawStream": lambda device: gpu.stream,
        },
        torch._C._dynamo.guards: {
            "_empty_strided_cuda": lambda *layout: torch.empty_strided(*layout[:2], dtype=layout[2])
        },
    }
    for owner, values in changes.items():
        for name, value in values.items():
            patch(owner, name, value, raising=False)  # a CPU build lacks some
    return gpu
