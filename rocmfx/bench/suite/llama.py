"""Llama models of real shapes, with random weights."""

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaModel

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
