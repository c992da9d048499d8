"""Print the table in docs/amd.md: the strongest evidence for each kernel on each target."""

import torch

from rocmfx import targets
from rocmfx.checks import verify

TARGETS = [target for target in targets.TARGETS.values() if target.vendor != "cpu"]
# The machine code that has been run in tinygrad's emulator, and agreed with the reference.
EMULATED = {
    "gluon.attention": ("gfx942", "gfx950"),
    "gluon.paged_attention": ("gfx942", "gfx950"),
    "triton.attention": ("gfx942", "gfx950"),
    "triton.depthwise_conv": ("gfx942", "gfx950"),
    "triton.planar_conv": ("gfx942", "gfx950"),
    "triton.grouped_conv": ("gfx942", "gfx950"),
    "triton.streamed_conv": ("gfx942", "gfx950"),
    "triton.linear": ("gfx942", "gfx950"),
    "triton.linear_in_place": ("gfx942", "gfx950"),
    "gluon.linear_4bit_direct": ("gfx942", "gfx950"),
    "triton.linear_w4a4": ("gfx950",),
    "triton.linear_4bit": ("gfx942", "gfx950"),
    "triton.mxfp4_quant": ("gfx942", "gfx950"),
}
NEVER_ON_A_GPU = {
    *("aten.latent_attention", "aten.linear_8bit"),
    *("aten.linear_4bit_backward", "aten.linear_8bit_backward"),
}


def evidence(kernel, target):
    if kernel.provider == "aiter":
        return "contract"
    if target.vendor == "nvidia" and kernel.name not in NEVER_ON_A_GPU:
        return "ran"
    if kernel.provider == "aten":
        return "PyTorch"
    return "emulated" if target.name in EMULATED.get(kernel.name, ()) else "compiled"


print("| Kernel |", *(f"{target.name} |" for target in TARGETS))
print("|---" * (1 + len(TARGETS)) + "|")
for operation, kernel in verify.all_kernels():
    takes = [
        any(verify.legal_examples(operation, kernel, x, torch.device("meta"))) for x in TARGETS
    ]
    cells = (evidence(kernel, target) if taken else "-" for target, taken in zip(TARGETS, takes))
    print(f"| `{kernel.name}` |", *(f"{cell} |" for cell in cells))
