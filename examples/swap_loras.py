"""Merge one LoRA after another into a compiled diffusion transformer, with no recompile.

The model is a small one with random weights. Packed copies follow each merge by themselves.
"""

import torch
from diffusers import DiTTransformer2DModel
from machine import DEVICE, OPTIONS
from peft import LoraConfig, get_peft_model

import rocmfx

torch.set_grad_enabled(False)
model = DiTTransformer2DModel(
    num_attention_heads=2, attention_head_dim=32, num_layers=1, sample_size=8
)
model = model.to(DEVICE, torch.bfloat16).eval()
latent = torch.randn(2, 4, 8, 8).to(DEVICE, torch.bfloat16)
inputs = latent, torch.tensor([10, 500], device=DEVICE), torch.tensor([1, 2], device=DEVICE)
compiled = torch.compile(model, backend="rocmfx", options=OPTIONS)

for style in ("watercolour", "pixel art"):
    config = LoraConfig(r=8, target_modules=["to_q", "to_v", "to_out.0"], init_lora_weights=False)
    get_peft_model(model, config).merge_and_unload()
    ours, eager = compiled(*inputs).sample, model(*inputs).sample
    error = (ours - eager).float().norm() / eager.float().norm()
    print(f"{style}: relative error against eager {error:.1e}")
    assert error < 0.02

print(rocmfx.report())
