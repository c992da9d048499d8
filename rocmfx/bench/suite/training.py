"""Training steps, forward and backward: attention, decoder layers, experts and classifiers."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from rocmfx import bench
from rocmfx.bench import Comparison
from rocmfx.bench.comparison import on_gpu
from rocmfx.bench.suite import gpu, runner, steps
from rocmfx.bench.suite.experts import GPT_OSS_20B
from rocmfx.bench.suite.record import LEAST_GAIN, Goal, gain_on_gpu, gain_over, peak_memory
from rocmfx.bench.suite.runner import costly
from rocmfx.bench.suite.steps import QWEN3_SMALL
from rocmfx.bench.training import Step

PACKED = (2048, 300, 1200, 700, 1900, 444, 1000, 600)
"""The lengths of the documents that share one row."""
LLAMA_8B = steps.LLAMA_8B | {"num_hidden_layers": 4}

_compare = partial(bench.compare, trains=True, gpu_time=True)


def _operands(batch: int, length: int) -> list[Tensor]:
    return [gpu.normal(batch, 32, length, 128).requires_grad_() for _ in "qkv"]


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, **given: Any) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, mask, **given)


def packed_attention(label: str) -> Comparison:
    """FlexAttention is given the mask as a function, and building its block mask is not timed."""
    document = torch.repeat_interleave(torch.tensor(PACKED)).to(gpu.DEVICE)
    mask, length = (document[:, None] == document).tril()[None, None], len(document)

    def is_seen(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (document[query] == document[key]) & (key <= query)

    blocks = create_block_mask(is_seen, None, None, length, length, device=gpu.DEVICE)
    flex = torch.compile(flex_attention, dynamic=False)
    peers = {"flex": lambda q, k, v, mask: flex(q, k, v, block_mask=blocks)}
    return _compare(label, _sdpa, (*_operands(1, length), mask), peers=peers)


def plain_attention(is_causal: bool, label: str) -> Comparison:
    return _compare(label, _sdpa, _operands(4, 2048), kwargs={"is_causal": is_causal})


class _Loss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor, positions: Tensor | None) -> Tensor:
        return self.model(tokens, position_ids=positions, labels=tokens, use_cache=False).loss


def decoder(shape: dict[str, Any], lengths: tuple[int, ...], rank: int, label: str) -> Comparison:
    """With a `rank`, only LoRAs on every layer are trained."""
    model = steps.causal_lm(shape)
    with gpu.DEVICE:
        tokens = torch.randint(model.config.vocab_size, (1, sum(lengths)))
        positions = torch.cat([torch.arange(n) for n in lengths])[None]
    if rank:
        from peft import LoraConfig, get_peft_model

        lora = LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False)
        model = get_peft_model(model, lora, autocast_adapter_dtype=False)
    return _compare(label, _Loss(model).train(), (tokens, positions if lengths[1:] else None))


class _UnderAutocast(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.is_mixed = model, True

    def float(self) -> "_UnderAutocast":
        self.is_mixed = False
        return self

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=self.is_mixed):
            return F.cross_entropy(self.model(images), labels)


def classifier(name: str, label: str, batch: int = 128) -> Comparison:
    """With fp32 weights under autocast, in channels last."""
    import timm

    network = timm.create_model(name).to(gpu.DEVICE, memory_format=torch.channels_last)
    for module in network.modules():  # timm starts some at zero, which would hide any error
        if isinstance(module, nn.BatchNorm2d):
            nn.init.uniform_(module.weight, 0.5, 1.0)
    images = gpu.normal(batch, 3, 224, 224, dtype=torch.float32)
    images = images.to(memory_format=torch.channels_last)
    labels, model = torch.randint(1000, (batch,), device=gpu.DEVICE), _UnderAutocast(network)
    step = Step(model.train(), model)
    gpu.autotune(lambda images: step(images, labels[: len(images)]), images)
    return _compare(label, model, (images, labels))


_PACKED = {"Packed attention, 32 heads of 128": costly(packed_attention, gib=8, seconds=60)}
_PLAIN = {
    f"{name} attention, 4 x 2048": costly(plain_attention, name == "Causal", gib=8, seconds=40)
    for name in ("Dense", "Causal")
}
_MODELS = {
    "12 Qwen3-0.6B layers, packed": (
        2.8,
        costly(decoder, QWEN3_SMALL, PACKED, 0, gib=20, seconds=200),
    ),
    "4 Llama-8B layers, LoRA, packed": (
        1.75,
        costly(decoder, LLAMA_8B, PACKED, 16, gib=20, seconds=150),
    ),
    "2 gpt-oss-20b layers, 4096 tokens": (
        2.3,
        costly(decoder, GPT_OSS_20B, (4096,), 0, gib=55, seconds=150),
    ),
    "RegNetX-1.6GF, batch 128": (1.6, costly(classifier, "regnetx_016", gib=15, seconds=300)),
    "ConvNeXt-T, batch 128": (1.2, costly(classifier, "convnext_tiny", gib=20, seconds=300)),
}

GROUPS: runner.Groups = {
    "Attention": _PACKED | _PLAIN,
    "Models": {label: row for label, (_, row) in _MODELS.items()},
}
GOALS = [
    Goal(
        "Packed attention, both ways: time over FlexAttention's",
        1.1,
        [*_PACKED],
        lambda row: 1 / gain_over(on_gpu("flex"), of=on_gpu("rocmfx"))(row),
        at_most=True,
    ),
    Goal("Dense and causal attention, both ways: gain", LEAST_GAIN, [*_PLAIN], gain_on_gpu()),
    *(Goal(f"Training {x}: gain", goal, [x], gain_on_gpu()) for x, (goal, _) in _MODELS.items()),
    Goal(
        "Training: peak memory over Inductor's",
        1,
        [*_PACKED, *_PLAIN, *_MODELS],
        peak_memory,
        at_most=True,
    ),
]

if __name__ == "__main__":
    runner.main(__doc__, GROUPS, GOALS)
