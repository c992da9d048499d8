"""Llama models of real shapes, with random weights."""

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM, LlamaModel, StaticCache

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32}
PADDED_LENGTHS = (2048, 1348, 848, 2048)


class Layers(nn.Module):
    """Decoder layers on a padded batch of embeddings."""

    def __init__(self, layers: int, shape: dict[str, int] = LLAMA_8B) -> None:
        super().__init__()
        config = LlamaConfig(**shape, num_key_value_heads=8, num_hidden_layers=layers, vocab_size=8)
        self.model = LlamaModel(config).eval()

    def forward(self, embeddings: Tensor, mask: Tensor) -> Tensor:
        return self.model(inputs_embeds=embeddings, attention_mask=mask, use_cache=False)[0]


def padded_batch(width: int, lengths: tuple[int, ...] = PADDED_LENGTHS) -> tuple[Tensor, Tensor]:
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return torch.randn(*mask.shape, width).bfloat16(), mask.long()


class DecodingStep(nn.Module):
    """One token of Llama-3.2-1B's shape, always after the same prompt in a static cache."""

    def __init__(
        self, batch: int, prompt: int = 512, capacity: int = 1024, layers: int = 16
    ) -> None:
        super().__init__()
        config = LlamaConfig(
            **LLAMA_1B,
            num_key_value_heads=8,
            num_hidden_layers=layers,
            vocab_size=128256,
            tie_word_embeddings=True,
        )
        self.model = LlamaForCausalLM(config).bfloat16().eval()
        self.prompt, self.capacity = torch.randint(config.vocab_size, (batch, prompt)), capacity
        self.prefill()

    @torch.no_grad()
    def prefill(self) -> None:
        self.cache = StaticCache(self.model.config, self.capacity)
        self.model(self.prompt, past_key_values=self.cache, logits_to_keep=1)

    def float(self) -> "DecodingStep":
        super().float().prefill()
        return self

    def forward(self, token: Tensor) -> Tensor:
        logits = self.model(token, past_key_values=self.cache).logits
        for layer in self.cache.layers:
            layer.cumulative_length.sub_(1)
        return logits
