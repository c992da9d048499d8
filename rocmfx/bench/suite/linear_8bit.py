"""FP8 and INT8 Linear: torchao's decoding steps, block-scaled layers, and `quantize` on Flux."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rocmfx import bench, targets
from rocmfx.bench import Comparison
from rocmfx.bench.suite import gpu, runner, steps
from rocmfx.bench.suite.record import Goal, gain_on_gpu, gain_over
from rocmfx.bench.suite.steps import RepeatedStep
from rocmfx.checks import timing
from rocmfx.kernels import codes
from rocmfx.kernels.linear_8bit.examples import BLOCKS, random_codes
from rocmfx.problems.linear_8bit import Weight8bit

BF16 = torch.bfloat16
QUANTISED = "rocmfx, fp8_w8a8"
_UNQUANTISED = "eager in bf16", "Inductor in bf16"

FLUX: dict[str, Any] = {"num_layers": 1, "num_single_layers": 2}
LAYERS = (7168, 2048), (4096, 7168)


def _quantise(model: nn.Module, format: str) -> None:
    """FP8 weights and inputs with a scale for each row, or INT8 weights alone."""
    from torchao import quantization as ao

    by_row = partial(ao.Float8DynamicActivationFloat8WeightConfig, granularity=ao.PerRow())
    config = {"FP8": by_row, "INT8": ao.Int8WeightOnlyConfig}[format]
    ao.quantize_(model, config(set_inductor_config=False))  # which would last into other rows


def _in_fp32(step: RepeatedStep) -> RepeatedStep:
    """A copy with the numbers that the codes stand for, and with no input rounded."""
    plain = copy.deepcopy(step)
    for layer in plain.modules():
        if isinstance(layer, nn.Linear):
            layer.weight = nn.Parameter(layer.weight.dequantize(), requires_grad=False)
    return plain.float()


def step(shape: dict[str, Any], format: str, batch: int, label: str, held: int = 512) -> Comparison:
    """A row of decoding.py."""
    model = steps.causal_lm(shape)
    prompt, token = steps.random_text(model, batch, held)
    _quantise(model, format)
    repeated = RepeatedStep(model, prompt, 2 * held)
    return steps.compare(label, repeated, token, truth=_in_fp32(repeated)(token), profiles=True)


class _BlockScaled(nn.Module):
    """A weight as FP8 checkpoints hold it, times an input with a scale for each 128 of a row."""

    weight: Tensor
    scales: Tensor

    def __init__(self, weight: Weight8bit) -> None:
        super().__init__()
        self.register_buffer("weight", weight.codes)
        self.register_buffer("scales", weight.scales)

    def forward(self, x: Tensor, x_scales: Tensor, dtype: torch.dtype = BF16) -> Tensor:
        operands = Weight8bit(x, x_scales, (1, 128)), Weight8bit(self.weight, self.scales, BLOCKS)
        return F.linear(*(codes.dequantize(each, dtype) for each in operands))


def _call(layer: nn.Module, *args: Tensor) -> Tensor:
    return layer(*args)


def block_scaled(m: int, n: int, k: int, label: str) -> Comparison:
    """The GEMM alone: its input comes as codes."""
    layer = _BlockScaled(random_codes(gpu.DEVICE, (n, k), torch.float8_e4m3fn, BLOCKS))
    own = codes.own_format(targets.of_device(gpu.DEVICE))
    args = random_codes(gpu.DEVICE, (m, k), own, (1, 128)).tensors()
    truth = layer(*args, torch.float32)
    found = bench.compare(label, _call, (layer, *args), kernel_only=True, truth=truth)
    copies = timing.cold_copies(BF16.itemsize * (m + n) * k, gpu.DEVICE)
    operands = [(gpu.normal(m, k), gpu.normal(n, k)) for _ in range(copies)]
    compiled = torch.compile(lambda x, w: F.linear(x, w), dynamic=False)
    linears: list[Callable[..., Tensor]] = [F.linear, compiled]
    for name, linear in zip(_UNQUANTISED, linears):
        found.beside_us[name] = gpu.least_us([partial(linear, *pair) for pair in operands])
    return found


def flux(settings: dict[str, Any], side: int, words: int, mode: str, label: str) -> Comparison:
    """On `side` x `side` patches. The quantised run is a further one, as its error is by design."""
    from diffusers import FluxTransformer2DModel

    with gpu.DEVICE:
        model: Any = FluxTransformer2DModel(**settings)
        places = torch.cartesian_prod(torch.arange(1), torch.arange(side), torch.arange(side))
        kwargs = {
            "encoder_hidden_states": gpu.normal(1, words, model.config.joint_attention_dim),
            "pooled_projections": gpu.normal(1, model.config.pooled_projection_dim),
            "timestep": torch.full([1], 0.5, dtype=BF16),
            "img_ids": places.float(),
            "txt_ids": torch.zeros(words, 3),
            "return_dict": False,
        }
    patches, variants = gpu.normal(1, side**2, model.config.in_channels), {"quantize": "fp8_w8a8"}
    model = model.bfloat16().eval()
    return bench.compare(
        label,
        model,
        (patches,),
        kwargs=kwargs,
        mode=mode,
        variants={QUANTISED: variants},
        gpu_time=True,
    )


def _layers(m: int) -> dict[str, runner.Row]:
    return {f"FP8 blocks M={m} N={n} K={k}": partial(block_scaled, m, n, k) for n, k in LAYERS}


_FLUX = {
    f"3 Flux blocks, 4096 + 512 tokens, {mode}": runner.Costly(
        partial(flux, FLUX, 64, 512, mode), gib=14, seconds=180
    )
    for mode in ("default", "reduce-overhead")
}

GROUPS: runner.Groups = {
    "Block scales": _layers(16) | _layers(4096),
    "Quantising": _FLUX,
}
GOALS = [
    *(
        Goal(f"FP8 blocks M={m}: least gain over bf16", x, [*_layers(m)], gain_over(*_UNQUANTISED))
        for m, x in ((16, 1.6), (4096, 1.25))
    ),
    *(Goal(f"{x}: fp8_w8a8's gain over bf16", 1.25, [x], gain_on_gpu(QUANTISED)) for x in _FLUX),
]

if __name__ == "__main__":
    runner.main(__doc__, GROUPS, GOALS)
