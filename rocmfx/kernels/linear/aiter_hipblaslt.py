"""hipBLASLt's GEMM on a preshuffled weight, through aiter's `hipb_mm`."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rocmfx import _torch, messages, targets
from rocmfx.kernels import aiter_library
from rocmfx.kernels.aiter_base import Variant
from rocmfx.kernels.base import Tile, dtype_name
from rocmfx.kernels.linear.aiter_operands import dense, empty_product
from rocmfx.kernels.linear.examples import random_linear
from rocmfx.kernels.linear.triton_kernel import ShuffledLinear
from rocmfx.kernels.ops import opaque
from rocmfx.problems.linear import Linear

_MOST_SOLUTIONS = 128
_ROOM = 512 * 2**20  # a workspace of 256 MiB, and as much again for the handle and its kernels


class Solution(NamedTuple):
    """One of hipBLASLt's kernels."""

    solution_index: int


HEURISTIC = Solution(-1)
"""Leaves the choice to hipBLASLt."""


class _Shape(NamedTuple):
    """All that hipBLASLt's list of solutions depends on."""

    rows: int
    outputs: int
    depth: int
    dtype: torch.dtype
    has_bias: bool


class _Extension:
    """hipBLASLt's one handle and one workspace, which live on one device for the whole process.

    aiter allocates them outside torch, and ends the process if that fails.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._device: torch.device | None = None
        self._stream: torch.cuda.Stream | None = None
        self._has_emptied_cache = False
        self.solutions: dict[_Shape, list[int]] = {}

    def why_unavailable(self, device: torch.device) -> str | None:
        """Create them on this device, if they do not exist yet and that is safe."""
        with self._lock:
            if self._device is None:
                with _torch.on_device(device):
                    if device.type == "cuda" and (reason := self._why_not_now()):
                        return reason
                    aiter_library.function("hipb_create_extension")()
                self._device = device
        if device != self._device:
            return f"hipBLASLt's one workspace is on {self._device}, not {device}"
        return None

    def _why_not_now(self) -> str | None:
        if torch.cuda.is_current_stream_capturing():
            return "hipBLASLt cannot start while a CUDA graph is captured: warm the model up first"
        if torch.cuda.mem_get_info()[0] < _ROOM and not self._has_emptied_cache:
            self._has_emptied_cache = True  # doing so on every call would stall the model
            torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < _ROOM:
            return f"hipBLASLt needs {messages.size(_ROOM)} of free GPU memory to start: free some"
        return None

    @contextlib.contextmanager
    def turn(self, device: torch.device) -> Iterator[bool]:
        """Take a turn with the workspace. Yields False if there is none for this device."""
        with self._lock, _torch.on_device(device):
            is_available = self.why_unavailable(device) is None
            if is_available and device.type == "cuda":
                self._follow_last_stream()
            yield is_available

    def _follow_last_stream(self) -> None:
        stream = torch.cuda.current_stream()
        if stream != self._stream and not torch.cuda.is_current_stream_capturing():
            if self._stream is not None:
                stream.wait_stream(self._stream)
            self._stream = stream


extension = _Extension()


@opaque("hipb_mm", empty_product)
def gemm(x: Tensor, shuffled: Tensor, bias: Tensor | None, solution: int) -> Tensor:
    """Where hipBLASLt has no workspace, our Triton kernel reads the same shuffled weight."""
    if x.shape[0] == 0:
        return empty_product(x, shuffled)
    with extension.turn(x.device) as is_available:
        if is_available:
            return aiter_library.function("hipb_mm")(
                mat1=dense(x),
                mat2=shuffled.t(),
                solution_index=solution,
                bias=None if bias is None else dense(bias),
                out_dtype=x.dtype,
                bpreshuffle=True,
            )
    target = targets.of_device(x.device) if x.is_cuda else targets.named("gfx942")
    problem = Linear(x=x, weights=(shuffled,), biases=(bias,))
    return ShuffledLinear().apply(problem, packs=(shuffled,), target=target, tile=())[0]


def solutions(problem: Linear, device: torch.device) -> list[Solution]:
    """The heuristic, then those that hipBLASLt lists for this shape. It is asked only once."""
    shape = _Shape(
        rows=problem.x.shape[0],
        outputs=sum(problem.widths),
        depth=problem.x.shape[1],
        dtype=problem.x.dtype,
        has_bias=any(bias is not None for bias in problem.biases),
    )
    can_list = shape.rows and not aiter_library.why_missing("hipb_findallsols")
    if can_list and shape not in extension.solutions:
        with extension.turn(device) as is_available, contextlib.suppress(torch.OutOfMemoryError):
            if is_available:
                extension.solutions[shape] = _listed(shape, device)[:_MOST_SOLUTIONS]
    return [HEURISTIC, *map(Solution, extension.solutions.get(shape, ()))]


def _listed(shape: _Shape, device: torch.device) -> list[int]:
    def empty(*sizes: int) -> Tensor:
        return torch.empty(sizes, dtype=shape.dtype, device=device)

    try:
        return aiter_library.function("hipb_findallsols")(
            mat1=empty(shape.rows, shape.depth),
            mat2=empty(shape.outputs, shape.depth).t(),
            bias=empty(shape.outputs) if shape.has_bias else None,
            out_dtype=shape.dtype,
            bpreshuffle=True,
        )
    except torch.OutOfMemoryError:
        raise  # which says nothing of the shape, and so is not remembered
    except RuntimeError:  # it has none
        return []


@dataclass(frozen=True)
class HipblasltVariant(Variant[Linear]):
    dtype: torch.dtype
    has_bias: bool
    lists_solutions: bool

    def __str__(self) -> str:
        extras = ["a bias"] * self.has_bias + ["a listed solution"] * self.lists_solutions
        return ", ".join([dtype_name(self.dtype), *extras])

    def cases(self, device: torch.device) -> Iterator[tuple[Linear, Tile]]:
        for rows in (1, 300):
            problem = random_linear(
                device, rows, [512], depth=512, bias=self.has_bias, dtype=self.dtype
            )
            tiles = solutions(problem, device)[:2] if self.lists_solutions else [HEURISTIC]
            yield from ((problem, tile) for tile in tiles)
