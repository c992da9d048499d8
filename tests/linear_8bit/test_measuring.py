"""Measured choice, as users get it on a GPU, with numbers of rows that change."""

import copy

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


@pytest.mark.parametrize("rows", [(3, 16, 40, 17), (40, 17, 3, 16)])
def test_int8_rows_too_few_for_pytorch_go_to_our_kernel_even_if_it_is_slower(rows, stopwatch):
    """They have a graph of their own, so that PyTorch keeps the rest."""
    stopwatch.times = lambda: 10.0 * stopwatch.count
    weight = nn.Parameter(torch.randint(-128, 128, (32, 64), dtype=torch.int8), requires_grad=False)

    def product(x):
        return torch._int_mm(x, weight.T).bfloat16()

    run = compiled(product, select="measure", dynamic=True)
    for x in (torch.randint(-128, 128, (n, 64), dtype=torch.int8) for n in rows):
        torch.testing.assert_close(run(x), product(x))
    few, many = sorted(rocmfx.report().decisions, key=lambda x: not x.applied)
    assert few.kernel == "triton.linear_8bit" and "no INT8 product of under 17 rows" in few.reason
    assert not many.applied and "against Inductor's" in many.reason


@pytest.mark.gpu
@pytest.mark.parametrize("config", [*CONFIGS, "fp8_by_block", "fp8_w8a8", "fp8_w8a16"])
def test_default_options_on_a_gpu(config):
    """One last bit can change an input's code, so both are compared with the unquantised model."""
    plain, is_ours = Gated(2048).cuda(), "w8a" in config
    model = plain if is_ours else quantised(copy.deepcopy(plain), config)
    options = {"strict": True, "mode": "reduce-overhead", "quantize": config if is_ours else None}
    run = torch.compile(model, backend="rocmfx", options=options)
    for rows in (1, 32, 4, 320, 1):
        x = normal(320, 2048, device="cuda")  # eager has no INT8 product of few rows
        allowed = 0.1 if is_ours else 1.2 * accuracy.error(model(x), plain(x))
        assert accuracy.error(run(x[:rows].clone()), plain(x[:rows])) < allowed
    ours = [x for x in rocmfx.report().decisions if x.kernel and x.kernel.endswith("linear_8bit")]
    assert ours, refused("linear_8bit")
