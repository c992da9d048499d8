"""Starting a kernel while the one before it drains, on NVIDIA GPUs from sm_90 on.

That hides a microsecond or two of launch latency, which is much of a short kernel's time.
"""

from typing import Any

import numpy as np

from rocmfx._triton.interpreter import ASSEMBLY
from rocmfx._triton.triton_language import cuda, tl, triton
from rocmfx.targets import Target

_PREFETCH = tl.constexpr("prefetch.global.L2 [$1]; mov.b32 $0, 0;")
# Thread i asks for row i, less any ends that are not aligned to 16 bytes.
_PREFETCH_ROWS = tl.constexpr(
    "{ .reg .pred p; .reg .b32 i, size; .reg .b64 start, end; mov.b32 i, %tid.x;"
    " cvt.u64.u32 start, i; mad.lo.s64 start, start, $2, $1; add.s64 end, start, $4;"
    " add.s64 start, start, 15; and.b64 start, start, -16; and.b64 end, end, -16;"
    " sub.s64 end, end, start; cvt.u32.u64 size, end;"
    " setp.lt.s32 p, i, $3; setp.gt.and.s32 p, size, 0, p;"
    " @p cp.async.bulk.prefetch.L2.global [start], size; mov.b32 $0, 0; }"
)
ASSEMBLY[_PREFETCH.value] = np.zeros_like
ASSEMBLY[_PREFETCH_ROWS.value] = lambda start, stride, rows, size: np.zeros_like(rows)


def options(target: Target) -> dict[str, Any]:
    """For the launch of a kernel that calls `begin` or `wait` before its first load or store."""
    if target.overlaps_launches:
        return {"OVERLAP": True, "launch_pdl": True}
    return {"OVERLAP": False}


@triton.jit
def begin(OVERLAP: tl.constexpr) -> None:
    """Let the next kernel start, and wait for the one before."""
    if OVERLAP:
        cuda.gdc_launch_dependents()
        cuda.gdc_wait()


@triton.jit
def prefetch(pointers: tl.tensor, OVERLAP: tl.constexpr) -> None:
    """Bring the lines at `pointers` to the L2 cache while the kernel before still runs.

    Unlike a load, this is safe before the wait: that cache sees whatever is written meanwhile.
    """
    if OVERLAP:
        tl.inline_asm_elementwise(_PREFETCH, "=r,l", [pointers.to(tl.int64)], tl.int32, False, 1)


@triton.jit
def prefetch_rows(
    First: tl.tensor, stride: int, rows: int, length: int, OVERLAP: tl.constexpr
) -> None:
    """`prefetch` the first `length` elements of some rows: at most one for each thread."""
    if OVERLAP:
        SIZE: tl.constexpr = First.dtype.element_ty.primitive_bitwidth // 8
        size = tl.full((), SIZE, tl.int64)
        operands = [
            First.to(tl.int64),
            size * stride,
            tl.full((), 0, tl.int32) + rows,
            size * length,
        ]
        tl.inline_asm_elementwise(_PREFETCH_ROWS, "=r,l,l,r,l", operands, tl.int32, False, 1)


@triton.jit
def wait(OVERLAP: tl.constexpr) -> None:
    """Wait for the kernel before, without letting the next one start early.

    Its workgroups would crowd onto whichever multiprocessors had room first, which costs a kernel
    that is bound by decoding more than the launch does.
    """
    if OVERLAP:
        cuda.gdc_wait()


@triton.jit
def admit_next(OVERLAP: tl.constexpr) -> None:
    """After `wait`, let the next kernel start before this one ends."""
    if OVERLAP:
        cuda.gdc_launch_dependents()
