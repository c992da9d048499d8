"""Kinds of graph that are stored, and come back with the same results."""

import pytest
import torch
from torch import nn
from torch._dynamo import guards
from torch.utils.checkpoint import checkpoint

from rocmfx.backend import Backend
from rocmfx.kernels.entries import ENTRIES
from tests.support import applied, check, check_gradients, compiled, normal, trained
from tests.training.blocks import Block, leaf


def test_regions_and_writes_survive(starts, layer):
    class Step(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = layer

        def forward(self, x, cache):
            with torch.autocast("cpu", enabled=False), torch.no_grad():
                cache[..., 1:4, :] = self.layer(x)
            return cache.masked_fill(cache > 9, -torch.inf)

    assert starts.repeats(lambda: check(Step(), normal(3, 64), normal(5, 32))) and applied("linear")


def test_a_checkpointed_block_trains(starts):
    def run():
        ENTRIES.clear()
        block = Block(lambda body, x: checkpoint(body, x, use_reentrant=False))
        split = torch._dynamo.lookup_backend("aot_eager")
        backend = Backend(lambda graph, inputs, settings: split(graph, inputs))
        options = {"emulate": "gfx942", "select": "force", "strict": True, "providers": "triton"}
        fast = torch.compile(block, backend=backend, options=options)
        check_gradients(block, leaf(1, 5, 32), run=fast)

    assert starts.repeats(run) and trained("attention")


def test_eight_bit_weights_keep_their_quick_guards(starts, monkeypatch):
    from tests.linear_8bit.torchao_models import quantised

    def slow(*args):
        pytest.fail("Dynamo's guard on the weight was kept")

    def run(config):
        model, x = quantised(nn.Sequential(nn.Linear(32, 32)).bfloat16(), config), normal(2, 32)
        torch.testing.assert_close(compiled(model)(x), model(x), atol=0.05, rtol=0.05)

    monkeypatch.setattr(guards.GuardBuilder, "TENSOR_SUBCLASS_METADATA_MATCH", slow, raising=False)
    assert starts.repeats(run, "int8_weights") and applied("linear_8bit")
    assert not starts.is_warm(run, "fp8_by_tensor")
