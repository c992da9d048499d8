"""An image classifier whose grouped convolutions, BatchNorms and ReLUs become one kernel each.

The weights are random; pass `pretrained=True` for real ones.
"""

import timm
import torch
from machine import DEVICE, OPTIONS

import rocmfx

torch.set_grad_enabled(False)
layout = {"device": DEVICE, "dtype": torch.bfloat16, "memory_format": torch.channels_last}
model = timm.create_model("regnetx_002", zero_init_last=False).to(**layout).eval()
images = torch.randn((64, 3, 224, 224) if DEVICE == "cuda" else (1, 3, 32, 32)).to(**layout)

ours, eager = torch.compile(model, backend="rocmfx", options=OPTIONS)(images), model(images)

error = (ours - eager).float().norm() / eager.float().norm()
print(rocmfx.report())
print(f"Relative error against eager: {error:.1e}")
assert error < 0.05
