"""Starting a kernel while the one before it drains, on NVIDIA GPUs from sm_90 on.

That hides a microsecond or two of launch latency, which is much of a short kernel's time.
"""

from typing import Any

import numpy as np

from rocmfx._triton.interpreter import ASSEMBLY
from rocmfx._triton.triton_language import cuda, tl, triton
from rocmfx.targets import Target

_PREFETCH = tl.constexpr("prefetch.global.L2 [$1]; mov.b32 $0, 0;")
ASSEMBLY[_PREFETCH.value] = np.zeros_like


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
