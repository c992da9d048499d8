"""Measured choice, as users get it on a GPU, with numbers of rows that change."""

import pytest
import torch
from torch import nn

import rocmfx
from rocmfx import accuracy
from tests.support import applied, compiled, normal, refused

CONFIGS = "fp8_weights", "fp8_by_tensor", "fp8_by_row", "int8_weights", "int8_by_row"


class Gated(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(size, size) for _ in range(3))
        self.norm = nn.RMSNorm(size)
        self.bfloat16()

    def forward(self, x):
        x = self.norm(x)
        return self.down(self.gate(x).relu() * self.up(x))


def quantised(model, config):
    from tests.linear_8bit import torchao_models

    return torchao_models.quantised(model, config)


@pytest.mark.parametrize("config", ["fp8_by_row", "int8_weights", "int8_by_row"])
def test_its_samples_are_valid_and_our_kernel_passes_the_check(config, stopwatch):
    stopwatch.times = lambda: 1e6 / 2**stopwatch.count + 2
    model, x = quantised(Gated(64), config), normal(3, 64)
    assert accuracy.error(compiled(model, select="measure", linear=False)(x), model(x)) < 0.03
    assert applied("linear_8bit").count("triton.linear_8bit") == 3, refused("linear_8bit")


@pytest.mark.gpu
@pytest.mark.parametrize("config", [*CONFIGS, "fp8_by_block", "fp8_w8a8", "fp8_w8a16"])
def test_default_options_on_a_gpu(config):
    model, is_ours = Gated(2048).cuda(), "w8a" in config
    model = model if is_ours else quantised(model, config)
    options = {"strict": True, "mode": "reduce-overhead", "quantize": config if is_ours else None}
    run = torch.compile(model, backend="rocmfx", options=options)
    for rows in (1, 32, 48, 320, 1):
        x = normal(rows, 2048, device="cuda")
        assert accuracy.error(run(x), model(x)) < (0.1 if is_ours else 0.03)
    ours = [x for x in rocmfx.report().decisions if x.kernel and x.kernel.endswith("linear_8bit")]
    assert ours, refused("linear_8bit")
