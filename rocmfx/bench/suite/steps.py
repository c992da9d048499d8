"""A decoding step of a transformers model that can be timed over and over."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rocmfx import _torch, bench
from rocmfx.bench import Comparison, launches
from rocmfx.bench.comparison import on_gpu
from rocmfx.bench.suite import gpu
from rocmfx.bench.suite.record import Noted, gain_over

LIMIT, TUNED = "reading the bytes", "inductor, tuned"
_TUNING: dict[str, Any] = {"coordinate_descent_tuning": True, "triton.cudagraphs": True}
"""Inductor's options for its best at a step."""

VOCABULARY = 4096
"""Of a model that has only some of its layers, so that they take most of its time."""
QWEN3_SMALL = {
    **{"model_type": "qwen3", "num_hidden_layers": 12, "hidden_size": 1024, "head_dim": 128},
    **{"intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8},
}
LLAMA_8B = {
    **{"model_type": "llama", "num_hidden_layers": 8, "hidden_size": 4096},
    **{"intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8},
}

share_of_limit = gain_over(LIMIT, of=on_gpu("rocmfx"))


def causal_lm(shape: Mapping[str, Any], **settings: Any) -> Any:
    """In bf16 on the GPU, with random weights."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**{"vocab_size": VOCABULARY, "pad_token_id": None, **shape})
    with gpu.DEVICE:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, **settings).eval()


def random_text(model: Any, batch: int, held: int) -> tuple[Tensor, Tensor]:
    """A prompt of `held` tokens, and the token after it."""
    text = torch.randint(model.config.vocab_size, (batch, held + 1), device=gpu.DEVICE)
    return text[:, :-1], text[:, -1:].contiguous()


def cache_keyword(model: Any) -> str:
    """That by which its `forward` takes a cache, as transformers has renamed it. Empty if none."""
    takes = inspect.signature(model.forward).parameters
    return next((name for name in ("past_key_values", "cache") if name in takes), "")


class RepeatedStep(nn.Module):
    """One token, always after the same prompt in a static cache. No layer's cache slides.

    `given` are further keywords for the step, such as its mask and position.
    """

    def __init__(self, model: Any, prompt: Tensor, capacity: int, **given: Tensor) -> None:
        super().__init__()
        self.model, self.prompt, self.capacity, self.given = model, prompt, capacity, given
        self.keyword = cache_keyword(model)
        self.prefill()

    @torch.no_grad()
    def prefill(self) -> None:
        from transformers import StaticCache

        config = copy.deepcopy(self.model.config)
        config.layer_types = ["full_attention"] * config.num_hidden_layers
        config.sliding_window = None
        self.cache = StaticCache(config, self.capacity)
        self.model(self.prompt, logits_to_keep=1, **{self.keyword: self.cache})

    def float(self) -> "RepeatedStep":
        super().float().prefill()
        return self

    def forward(self, token: Tensor) -> Tensor:
        logits = self.model(token, **{self.keyword: self.cache}, **self.given).logits
        for layer in self.cache.layers:
            layer.cumulative_length.sub_(1)
        return logits

    def bytes_read(self, token: Tensor) -> int:
        """Of the cache's filled part, and of the weights as they are stored.

        The embedding counts only if it is the last layer's weight too.
        """
        stored = sum(part.nbytes for x in self.parameters() for part in _torch.inner_tensors(x))
        embedding = self.model.get_input_embeddings().weight
        unread = 0 if embedding is self.model.get_output_embeddings().weight else embedding.nbytes
        cache = sum(layer.keys.nbytes + layer.values.nbytes for layer in self.cache.layers)
        return stored - unread + cache * self.prompt.shape[1] // self.capacity


def compare(label: str, step: RepeatedStep, token: Tensor, **more: Any) -> Comparison:
    """`bench.compare` under CUDA graphs, beside Inductor at its best and the memory's limit."""
    limit = gpu.moving_us(step.bytes_read(token))
    peers = {TUNED: torch.compile(step, options=_TUNING)}
    found = bench.compare(
        label, step, (token,), mode="reduce-overhead", peers=peers, gpu_time=True, **more
    )
    found.beside_us[LIMIT] = limit
    found.figures["share of the limit"] = share_of_limit(found)
    for name, made in found.launches.items():
        layers = step.model.config.num_hidden_layers
        found.figures[launch_count(name).name] = launches.a_layer(made, layers)
    return found


def launch_count(contender: str) -> Noted:
    """Of one layer in a profiled step."""
    return Noted(f"{contender}, launches a layer")
