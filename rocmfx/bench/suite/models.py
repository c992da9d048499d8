"""Whole models with default options, beside eager and Inductor."""

from functools import partial

import torch

from rocmfx import bench
from rocmfx.bench import Comparison
from rocmfx.bench.suite import gpu, runner
from rocmfx.bench.suite.record import Goal, peak_memory

GRAPHS = "reduce-overhead"
GEMMA_9B = {
    "hidden_size": 3584,
    "intermediate_size": 14336,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "sliding_window": 4096,
}
CLASSIFIERS = {
    "ResNeXt-50": "resnext50_32x4d",
    "RegNetX-1.6GF": "regnetx_016",
    "RegNetX-4.0GF": "regnetx_040",
    "ConvNeXt-T": "convnext_tiny",
    "MobileNetV3": "mobilenetv3_large_100",
}


def classifier(name: str, batch: int, mode: str | None, label: str) -> Comparison:
    """In channels last."""
    import timm

    model = timm.create_model(name).eval()
    for module in model.modules():  # timm starts some at zero, which would hide any error
        if isinstance(module, torch.nn.BatchNorm2d):
            torch.nn.init.uniform_(module.weight, 0.5, 1.0)
    model = model.to(gpu.DEVICE, torch.bfloat16, memory_format=torch.channels_last)
    images = gpu.normal(batch, 3, 224, 224).to(memory_format=torch.channels_last)
    gpu.autotune(model, images)
    return bench.compare(label, model, (images,), mode=mode)


def llama_layers(mode: str | None, label: str) -> Comparison:
    from rocmfx.bench.suite import llama

    with gpu.DEVICE:
        model = llama.Layers(4, llama.LLAMA_8B).bfloat16()
        batch = llama.padded_batch(llama.LLAMA_8B["hidden_size"], llama.PADDED_LENGTHS)
    return bench.compare(label, model, batch, mode=mode)


def from_config(kind: str, settings: dict[str, object], length: int, label: str) -> Comparison:
    """A transformers model on one sequence, without CUDA graphs."""
    import transformers

    config = transformers.AutoConfig.for_model(kind, use_cache=False, **settings)
    with gpu.DEVICE:
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()
        tokens = torch.randint(config.vocab_size, (1, length))
    return bench.compare(label, model, (tokens, torch.ones_like(tokens)))


def _classifiers(names: list[str], mode: str | None) -> dict[str, runner.Row]:
    return {
        f"{name}, batch 64, {mode or 'default'} mode": runner.Costly(
            partial(classifier, CLASSIFIERS[name], 64, mode), gib=5, seconds=140 if mode else 70
        )
        for name in names
    }


LLAMA = {
    f"4 Llama-8B layers, 4 x 2048 padded, {mode or 'default'} mode": runner.Costly(
        partial(llama_layers, mode), gib=12, seconds=90
    )
    for mode in (None, GRAPHS)
}
_GEMMA = GEMMA_9B | {"vocab_size": 1024, "num_hidden_layers": 4, "attn_implementation": "eager"}
GEMMA = {
    "4 Gemma-2-9B layers, 1 x 8192, default mode": runner.Costly(
        partial(from_config, "gemma2", _GEMMA, 8192), gib=26, seconds=120
    )
}
ENCODER = {
    "DistilBERT, 1 x 128, default mode": runner.Costly(
        partial(from_config, "distilbert", {}, 128), gib=2, seconds=70
    )
}

GROUPS: runner.Groups = {
    "Decoder layers": LLAMA | GEMMA,
    "Image classifiers": _classifiers([*CLASSIFIERS], GRAPHS),
    "Bound by the host": _classifiers(["ResNeXt-50", "RegNetX-1.6GF"], None) | ENCODER,
}
GOALS = [
    *(Goal(f"{label}: gain", 1.1, [label]) for label in LLAMA),
    Goal("Gemma-2 layers: gain", 1.3, [*GEMMA]),
    Goal("Gemma-2 layers: peak memory over Inductor's", 1, [*GEMMA], peak_memory, at_most=True),
    *(
        Goal(f"{name}, {GRAPHS} mode: gain", goal, [*_classifiers([name], GRAPHS)])
        for name, goal in (("ResNeXt-50", 1.15), ("RegNetX-1.6GF", 1.3), ("RegNetX-4.0GF", 1.3))
    ),
]

if __name__ == "__main__":
    runner.main(__doc__, GROUPS, GOALS)
