"""MXFP4 quantisers and 4-bit Linear through torch.compile, with nothing in the cache."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import rocmfx
from rocmfx import bench
from rocmfx.bench import Comparison
from rocmfx.bench.suite import gpu, runner
from rocmfx.bench.suite.record import Goal, gain_over

BF16 = torch.bfloat16
SHAPE = 16384, 4096
LAYERS = ((14336, 4096), (4096, 14336))
_MOVING, _UNQUANTISED = "moving the bytes", ("eager in bf16", "Inductor in bf16")

gain_over_bf16 = gain_over(*_UNQUANTISED)


def _quantiser(
    label: str, function: Callable[..., tuple[Tensor, ...]], *args: Tensor
) -> Comparison:
    truth = function(*args)
    found = bench.compare(label, function, args, kernel_only=True, truth=truth)
    copied, moved = 2 * args[0].nbytes, sum(tensor.nbytes for tensor in (*args, *truth))
    found.beside_us[_MOVING] = gpu.moving_us(copied) * moved / copied
    return found


def torchao_to_mx(shape: tuple[int, int], label: str) -> Comparison:
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    return _quantiser(label, lambda x: to_mx(x, torch.float4_e2m1fn_x2, 32), gpu.normal(*shape))


def quantise(shape: tuple[int, int], label: str) -> Comparison:
    return _quantiser(label, lambda x: rocmfx.quantize_mxfp4(x), gpu.normal(*shape))


def add_norm_quantise(shape: tuple[int, int], label: str) -> Comparison:
    def block(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        total = x + residual
        return *rocmfx.quantize_mxfp4(F.rms_norm(total, weight.shape, weight, 1e-5)), total

    return _quantiser(label, block, gpu.normal(*shape), gpu.normal(*shape), gpu.normal(shape[1]))


def _call(layer: nn.Module, x: Tensor) -> Tensor:
    return layer(x)


def _decode_and_multiply(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    return F.linear(x, rocmfx.dequantize_mxfp4(codes, scales, BF16))


def w4a16(m: int, n: int, k: int, label: str) -> Comparison:
    """A row of decoding.py."""
    x, weights = gpu.normal(m, k), [gpu.normal(n, k) / k**0.5 for _ in range(3)]
    args = x, *rocmfx.quantize_mxfp4(weights[0])
    truth = F.linear(x.float(), rocmfx.dequantize_mxfp4(*args[1:], torch.float32))
    found = bench.compare(label, _decode_and_multiply, args, kernel_only=True, truth=truth)
    compiled = torch.compile(lambda x, w: F.linear(x, w), dynamic=False)
    linears: list[Callable[..., Tensor]] = [F.linear, compiled]
    for name, linear in zip(_UNQUANTISED, linears):
        found.beside_us[name] = gpu.least_us([partial(linear, x, weight) for weight in weights])
    return found


def nf4(m: int, n: int, k: int, label: str) -> Comparison:
    """Eager and Inductor run bitsandbytes' own kernels. Scales are double-quantised."""
    import bitsandbytes as bnb

    layer = bnb.nn.Linear4bit(k, n, False, BF16, quant_type="nf4").to(BF16).to(gpu.DEVICE)
    x = gpu.normal(m, k)
    layer(x)  # its first call sets attributes
    weight = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    truth = F.linear(x.float(), weight.float())
    return bench.compare(label, _call, (layer, x), kernel_only=True, truth=truth)


def layers(name: str, row: Callable[..., Comparison], *batches: int) -> dict[str, runner.Row]:
    return {f"{name} M={m} N={n} K={k}": partial(row, m, n, k) for m in batches for n, k in LAYERS}


QUANTISERS = {
    "to_mx": runner.Costly(partial(torchao_to_mx, SHAPE), gib=7),
    "quantise alone": runner.Costly(partial(quantise, SHAPE), gib=7),
    "add, RMSNorm, quantise": runner.Costly(partial(add_norm_quantise, SHAPE), gib=7),
}

GROUPS: runner.Groups = {
    "Quantisers": QUANTISERS,
    "NF4": layers("NF4", nf4, 1, 16, 64),
}
GOALS = [
    *(
        Goal(f"MXFP4, {x}: share of copy bandwidth", 0.8, [x], gain_over(_MOVING))
        for x in QUANTISERS
    ),
    Goal("MXFP4, to_mx: gain", 4, ["to_mx"]),
    Goal("MXFP4, add, RMSNorm, quantise: gain", 2, ["add, RMSNorm, quantise"]),
    *(
        Goal(
            f"NF4 M={m}: least gain over bitsandbytes",
            1,
            [*layers("NF4", nf4, m)],
            gain_over("eager", "inductor"),
        )
        for m in (1, 16, 64)
    ),
]

if __name__ == "__main__":
    runner.main(__doc__, GROUPS, GOALS)
