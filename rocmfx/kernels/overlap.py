"""Starting a kernel while the one before it drains, on NVIDIA GPUs from sm_90 on.

That hides a microsecond or two of launch latency, which is much of a short kernel's time.
"""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from rocmfx.targets import Target


def options(target: Target) -> dict[str, Any]:
    """For the launch of a kernel that calls `begin(OVERLAP)`."""
    if target.capability >= 90:
        return {"OVERLAP": True, "launch_pdl": True}
    return {"OVERLAP": False}


@triton.jit
def begin(OVERLAP: tl.constexpr) -> None:
    """Must come before the kernel's first load or store."""
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()
