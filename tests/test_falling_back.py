"""The graph that is fallen back to at run time takes whatever the first one took."""

import gc

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

from rocmfx.runtime import packs
from tests.support import compiled, normal, refused


def without_autocast(layer, x):
    y = layer(x)
    with torch.autocast("cpu", enabled=False):
        return y.float() @ y.float().mT


def attention_by_hand(layer, x):
    q = layer(x).view(1, 2, -1, 32)
    with torch.autocast("cpu", enabled=False):
        q = q.float()
        return (q @ q.mT / 8).softmax(-2) @ q  # which Inductor's own fusion gets wrong


def flex(layer, x):
    q = layer(x).view(1, 1, -1, 64)
    return flex_attention(q.tanh(), q.sin(), q.cos())


@pytest.mark.parametrize("function", [without_autocast, attention_by_hand, flex])
def test_what_dynamo_cannot_trace_twice(function):
    gc.collect()
    layers = [nn.Linear(64, 64, dtype=torch.bfloat16) for _ in range(2)]
    budget = packs.total_bytes() + layers[0].weight.nbytes
    run = compiled(function, with_inductor=True, max_packed_bytes=budget)
    x = normal(16, 64)
    with torch.autocast("cpu", torch.bfloat16, enabled=function is not flex):
        for layer in layers:
            torch.testing.assert_close(run(layer, x), function(layer, x), atol=0.05, rtol=0.02)
        assert torch.is_autocast_enabled("cpu") == (function is not flex)
    assert "raise max_packed_bytes" in refused("graph")[0]
