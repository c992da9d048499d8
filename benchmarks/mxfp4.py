"""MXFP4 quantisers and 4-bit Linear through torch.compile, with nothing in the cache."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import rocmfx
from rocmfx import bench, timing

from . import runner

BF16 = torch.bfloat16
ROWS, WIDTH = 16384, 4096
LAYERS = ((14336, 4096), (4096, 14336))


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=BF16, device="cuda")


@functools.cache
def copy_bandwidth() -> float:
    """Bytes read and written in a microsecond."""
    sources = [random(ROWS, WIDTH) for _ in range(2)]
    return 2 * sources[0].nbytes / timing.time_calls([x.clone for x in sources]).device


@torch.no_grad()
def quantiser(
    label: str, function: Callable[..., tuple[Tensor, ...]], *shapes: tuple[int, ...]
) -> None:
    inputs = [random(*shape) for shape in shapes]
    truth = function(*inputs)
    result = bench.compare(label, function, inputs, kernel_only=True, truth=truth)
    floor = sum(tensor.nbytes for tensor in (*inputs, *truth)) / copy_bandwidth()
    share = floor / result.results["rocmfx"].time_us
    print(f"{result}\n  moving the bytes takes {floor:.1f} us: {share:.0%} of copy bandwidth")


def add_norm_quantise(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    total = x + residual
    return *rocmfx.quantize_mxfp4(F.rms_norm(total, weight.shape, weight, 1e-5)), total


def torchao_to_mx(label: str) -> None:
    try:
        from torchao.prototype.mx_formats.mx_tensor import to_mx
    except ImportError:
        return print(f"{label}: skipped, as torchao is not installed")

    quantiser(label, lambda x: to_mx(x, torch.float4_e2m1fn_x2, 32), (ROWS, WIDTH))


def call(layer: nn.Module, x: Tensor) -> Tensor:
    return layer(x)


def decode_and_multiply(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    return F.linear(x, rocmfx.dequantize_mxfp4(codes, scales, BF16))


@torch.no_grad()
def w4a16(label: str, m: int, n: int, k: int) -> None:
    x, weights = random(m, k), [random(n, k) / k**0.5 for _ in range(3)]
    inputs = x, *rocmfx.quantize_mxfp4(weights[0])
    truth = F.linear(x.float(), rocmfx.dequantize_mxfp4(*inputs[1:], torch.float32))
    result = bench.compare(label, decode_and_multiply, inputs, kernel_only=True, truth=truth)
    eager, inductor = (
        timing.time_calls([functools.partial(linear, x, weight) for weight in weights]).device
        for linear in (F.linear, torch.compile(lambda x, w: F.linear(x, w), dynamic=False))
    )
    speedup = min(eager, inductor) / result.results["rocmfx"].time_us
    print(f"{result}\n  on a bf16 weight, eager {eager:.1f} us and Inductor {inductor:.1f} us")
    print(f"  {speedup:.2f}x the faster of those")


@torch.no_grad()
def nf4(label: str, m: int, n: int, k: int) -> bench.Comparison | None:
    """Eager and Inductor run bitsandbytes' own kernels. Scales are double-quantised."""
    try:
        import bitsandbytes as bnb
    except ImportError:
        return print(f"{label}: skipped, as bitsandbytes is not installed")

    layer = bnb.nn.Linear4bit(k, n, False, BF16, quant_type="nf4").to(BF16).cuda()
    x = random(m, k)
    layer(x)  # its first call sets attributes
    weight = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    truth = F.linear(x.float(), weight.float())
    return bench.compare(label, call, (layer, x), kernel_only=True, truth=truth)


def _by_shape(
    name: str, run: Callable[..., object], batches: tuple[int, ...]
) -> dict[str, runner.Row]:
    return {
        f"{name} M={m} N={n} K={k}": functools.partial(run, m=m, n=n, k=k)
        for m in batches
        for n, k in LAYERS
    }


SHAPE = ROWS, WIDTH
GROUPS = {
    "Quantisers": {
        "to_mx": torchao_to_mx,
        "quantise alone": lambda label: quantiser(label, lambda x: rocmfx.quantize_mxfp4(x), SHAPE),
        "add, RMSNorm, quantise": lambda x: quantiser(x, add_norm_quantise, SHAPE, SHAPE, (WIDTH,)),
    },
    "W4A16": _by_shape("W4A16", w4a16, (1, 16)),
    "NF4": _by_shape("NF4", nf4, (1, 16, 64)),
}

if __name__ == "__main__":
    runner.main(__doc__, GROUPS)
