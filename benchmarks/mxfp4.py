"""MXFP4 quantisers and 4-bit Linear through torch.compile, with nothing in the cache.

python -m benchmarks.mxfp4 [WORD ...]    runs the rows whose labels hold any of the words
"""

import functools
import sys
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import rocmfx
from rocmfx import bench, timing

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
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    quantiser(label, lambda x: to_mx(x, torch.float4_e2m1fn_x2, 32), (ROWS, WIDTH))


def call(layer: nn.Module, x: Tensor) -> Tensor:
    return layer(x)


def decode_and_multiply(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    return F.linear(x, rocmfx.dequantize_mxfp4(codes, scales, BF16))


def w4a16(label: str, m: int, n: int, k: int) -> None:
    x, weights = random(m, k), [random(n, k) / k**0.5 for _ in range(3)]
    inputs = x, *rocmfx.quantize_mxfp4(weights[0])
    truth = F.linear(x.float(), rocmfx.dequantize_mxfp4(*inputs[1:], torch.float32))
    result = bench.compare(label, decode_and_multiply, inputs, kernel_only=True, truth=truth)
    dense = torch.compile(lambda x, weight: F.linear(x, weight), dynamic=False)
    bf16 = timing.time_calls([functools.partial(dense, x, weight) for weight in weights]).device
    speedup = bf16 / result.results["rocmfx"].time_us
    print(f"{result}\n  Inductor on a bf16 weight takes {bf16:.1f} us: {speedup:.2f}x bf16")


def nf4(label: str, m: int, n: int, k: int) -> None:
    """Eager and Inductor run bitsandbytes' own kernels. Scales are double-quantised."""
    import bitsandbytes as bnb

    layer = bnb.nn.Linear4bit(k, n, False, BF16, quant_type="nf4").to(BF16).cuda()
    x = random(m, k)
    layer(x)  # its first call sets attributes
    weight = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    truth = F.linear(x.float(), weight.float())
    print(bench.compare(label, call, (layer, x), kernel_only=True, truth=truth))


def rows() -> Iterator[tuple[str, Callable[[str], None]]]:
    shape = ROWS, WIDTH
    yield "to_mx", torchao_to_mx
    yield (
        "quantise alone",
        lambda label: quantiser(label, lambda x: rocmfx.quantize_mxfp4(x), shape),
    )
    yield (
        "add, RMSNorm, quantise",
        lambda label: quantiser(label, add_norm_quantise, shape, shape, (WIDTH,)),
    )
    for name, run, batches in (("W4A16", w4a16, (1, 16)), ("NF4", nf4, (1, 16, 64))):
        for m in batches:
            for n, k in LAYERS:
                yield f"{name} M={m} N={n} K={k}", functools.partial(run, m=m, n=n, k=k)


@torch.no_grad()
def main(words: list[str]) -> None:
    print(torch.cuda.get_device_name())
    for label, run in rows():
        if not words or any(word in label for word in words):
            try:
                run(label)
            except ImportError as error:
                print(f"{label}: skipped, because {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
