"""Small models that train."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.support import normal

BACKWARD = "triton.attention_backward"


def leaf(*shape, **settings):
    return normal(*shape, **settings).requires_grad_()


def attend(q, k, v, mask=None):
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)


class Block(nn.Module):
    """Attention with one head of 32, and what `around` does with the function that computes it."""

    def __init__(self, around=lambda function, x: function(x), dtype=torch.bfloat16):
        super().__init__()
        self.around = around
        self.qkv, self.out = nn.Linear(32, 96, dtype=dtype), nn.Linear(32, 32, dtype=dtype)

    def body(self, x):
        return x + self.out(attend(*self.qkv(x)[:, None].chunk(3, -1))[:, 0])

    def forward(self, x):
        return self.around(self.body, x)
