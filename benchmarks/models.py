"""Whole models with default options, beside eager and Inductor."""

import functools

import timm
import torch

from rocmfx.bench import Comparison, compare

from . import llama, runner


def resnext(mode: str | None, label: str) -> Comparison:
    with torch.device("cuda"):
        model, images = timm.create_model("resnext50_32x4d").eval(), torch.randn(64, 3, 224, 224)
    for module in model.modules():  # timm starts some at zero, which would hide any error
        if isinstance(module, torch.nn.BatchNorm2d):
            torch.nn.init.uniform_(module.weight, 0.5, 1.0)
    model, images = (
        x.to(torch.bfloat16, memory_format=torch.channels_last) for x in (model, images)
    )
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        return compare(label, model, (images,), mode=mode)


def llama_layers(mode: str | None, label: str) -> Comparison:
    with torch.device("cuda"):
        model, batch = llama.Layers(4).bfloat16(), llama.padded_batch(4096)
    return compare(label, model, batch, mode=mode)


MODELS = {"ResNeXt-50, batch 64": resnext, "4 Llama-8B layers, 4 x 2048 padded": llama_layers}
ROWS = {
    f"{name}, {mode or 'default'} mode": functools.partial(row, mode)
    for name, row in MODELS.items()
    for mode in (None, "reduce-overhead")
}
GROUPS = {"Default options": ROWS}

if __name__ == "__main__":
    runner.main(__doc__, GROUPS)
