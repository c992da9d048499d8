"""aiter's GEMMs on a preshuffled weight: hipBLASLt on gfx942, and assembly on gfx950.

Both accumulate in fp32 and add the bias before rounding. Neither checks much, and a HIP error
in either ends the process, so each is given only what its contract allows: contiguous rows, at
least one of them, and a contiguous bias of the output's dtype.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rocmfx import _torch
from rocmfx.kernels import aiter_library
from rocmfx.kernels.base import Kernel, Tensors, Tile, dtype_name
from rocmfx.kernels.linear import launching, layout, stacking
from rocmfx.kernels.ops import opaque
from rocmfx.problems.linear import Linear
from rocmfx.targets import Target

_MOST_SOLUTIONS = 128
_LARGE_TILE = 256  # of the one gfx950 kernel for many rows, which takes no bias


class Solution(NamedTuple):
    """One of hipBLASLt's kernels. -1 leaves the choice to its heuristic."""

    solution_index: int


class _Extension:
    """hipBLASLt's one handle and one workspace, which live on one device for the whole process."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._made_by: object = None
        self._device: torch.device | None = None
        self._stream: torch.cuda.Stream | None = None

    @contextlib.contextmanager
    def turn(self, device: torch.device) -> Iterator[bool]:
        """Take a turn with the workspace. Yields False if it lives on another device."""
        create = aiter_library.function("hipb_create_extension")
        with self._lock, _torch.on_device(device):
            if self._made_by is not create:
                create()
                self._made_by, self._device, self._stream = create, device, None
            if device == self._device and device.type == "cuda":
                self._follow_last_stream()
            yield device == self._device

    def _follow_last_stream(self) -> None:
        stream = torch.cuda.current_stream()
        if stream != self._stream and not torch.cuda.is_current_stream_capturing():
            if self._stream is not None:
                stream.wait_stream(self._stream)
            self._stream = stream


_extension = _Extension()


def _empty_product(x: Tensor, shuffled: Tensor, *unused: object) -> Tensor:
    return x.new_empty(x.shape[0], shuffled.shape[0])


def _dense(tensor: Tensor) -> Tensor:
    """`contiguous()` keeps any stride on an axis of size 1, but aiter reads it."""
    return tensor.contiguous().view(-1).view(tensor.shape)


@opaque("hipb_mm", _empty_product)
def hipb_mm(x: Tensor, shuffled: Tensor, bias: Tensor | None, solution: int) -> Tensor:
    if x.shape[0] == 0:
        return _empty_product(x, shuffled)
    with _extension.turn(x.device) as is_ours:
        if is_ours:
            return aiter_library.function("hipb_mm")(
                mat1=_dense(x),
                mat2=shuffled.t(),
                solution_index=solution,
                bias=None if bias is None else _dense(bias),
                out_dtype=x.dtype,
                bpreshuffle=True,
            )
    return launching.linear(x, [shuffled], [bias], True, "none", False, 1.0, "gfx942", [])[0]


@opaque("gemm_a16w16_asm", _empty_product)
def gemm_a16w16_asm(x: Tensor, shuffled: Tensor, bias: Tensor | None) -> Tensor:
    out = _empty_product(x, shuffled)
    if x.shape[0]:
        with _torch.on_device(x.device):
            aiter_library.function("gemm_a16w16_asm")(
                A=_dense(x),
                B=shuffled,
                out=out,
                bias=None if bias is None else _dense(bias),
                bpreshuffle=True,
            )
    return out


class _AiterGemm(Kernel[Linear]):
    architecture: str

    def is_relevant(self, problem: Linear, target: Target) -> bool:
        return target.name == self.architecture

    def refusal(self, problem: Linear, target: Target) -> str | None:
        if target.name != self.architecture:
            return f"it runs on {self.architecture}, not {target.name}"
        return layout.why_ineligible(problem) or stacking.why_not_stacked(problem)

    def why_not_timed(self, problem: Linear, target: Target) -> str | None:
        return layout.why_too_small(sum(problem.widths), problem.x.shape[1])

    def pack(self, problem: Linear, target: Target) -> Tensors:
        weight, *bias = stacking.stacked(problem)
        return layout.shuffle_weight(weight), *bias


class AiterHipbMm(_AiterGemm):
    name = "aiter.hipb_mm"
    aiter_functions = ("hipb_mm", "hipb_create_extension")
    architecture = "gfx942"

    def tiles(self, problem: Linear, target: Target) -> Sequence[Tile]:
        return [Solution(-1)]

    def tiles_to_time(
        self, problem: Linear, target: Target, device: torch.device
    ) -> Sequence[Tile]:
        solutions: list[int] = []
        if not aiter_library.why_missing("hipb_findallsols") and problem.x.shape[0]:
            like = problem.map(lambda x: torch.zeros(x.shape, dtype=x.dtype, device=device))
            packs = stacking.stacked(like)
            with _extension.turn(device) as is_ours, contextlib.suppress(RuntimeError):
                find = aiter_library.function("hipb_findallsols")
                bias = stacking.stacked_bias(like, packs)
                if is_ours:
                    solutions = find(
                        mat1=like.x,
                        mat2=packs[0].t(),
                        bias=bias,
                        out_dtype=like.x.dtype,
                        bpreshuffle=True,
                    )
        return [Solution(index) for index in (-1, *solutions[:_MOST_SOLUTIONS])]

    def apply(self, problem: Linear, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        bias = stacking.stacked_bias(problem, packs)
        product = hipb_mm(problem.x, packs[0], bias, tile[0] if tile else -1)
        return stacking.unstacked(problem, product)


class AiterAssemblyGemm(_AiterGemm):
    name = "aiter.gemm_a16w16_asm"
    aiter_functions = ("gemm_a16w16_asm",)
    architecture = "gfx950"

    def refusal(self, problem: Linear, target: Target) -> str | None:
        if reason := super().refusal(problem, target):
            return reason
        if problem.x.dtype != torch.bfloat16:  # it would take fp16, and read it as bf16
            return f"its kernels are bf16, and the dtype is {dtype_name(problem.x.dtype)}"
        return layout.why_not_shuffled(sum(problem.widths), problem.x.shape[1], (64, 32))

    def apply(self, problem: Linear, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        x, shuffled, bias = problem.x, packs[0], stacking.stacked_bias(problem, packs)
        is_large = _torch.surely(x.shape[0] >= _LARGE_TILE) and len(shuffled) % _LARGE_TILE == 0
        if bias is not None and is_large:
            return stacking.unstacked(problem, gemm_a16w16_asm(x, shuffled, None) + bias)
        return stacking.unstacked(problem, gemm_a16w16_asm(x, shuffled, bias))
