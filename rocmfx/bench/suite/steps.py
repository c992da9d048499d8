"""A decoding step of a transformers model that can be timed over and over."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from rocmfx.bench.comparison import on_gpu
from rocmfx.bench.suite.record import gain_over

LIMIT = "reading the bytes"
TUNED: dict[str, Any] = {"coordinate_descent_tuning": True, "triton.cudagraphs": True}
"""Inductor's options for its best at a step."""

share_of_limit = gain_over(LIMIT, of=on_gpu("rocmfx"))


class RepeatedStep(nn.Module):
    """One token, always after the same prompt in a static cache. No layer's cache slides."""

    def __init__(self, model: Any, prompt: Tensor, capacity: int) -> None:
        super().__init__()
        self.model, self.prompt, self.capacity = model, prompt, capacity
        self.prefill()

    @torch.no_grad()
    def prefill(self) -> None:
        from transformers import StaticCache

        config = copy.deepcopy(self.model.config)
        config.layer_types = ["full_attention"] * config.num_hidden_layers
        config.sliding_window = None
        self.cache = StaticCache(config, self.capacity)
        self.model(self.prompt, past_key_values=self.cache, logits_to_keep=1)

    def float(self) -> "RepeatedStep":
        super().float().prefill()
        return self

    def forward(self, token: Tensor) -> Tensor:
        logits = self.model(token, past_key_values=self.cache).logits
        for layer in self.cache.layers:
            layer.cumulative_length.sub_(1)
        return logits
