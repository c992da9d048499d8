"""Whether memory stays flat: over many calls, and over many compiles.

Each figure comes from a process of its own. Without a GPU the kernels are emulated, which is slow:
try --calls 40 --rounds 4.
"""

import argparse
import ctypes
import gc
import multiprocessing
import os
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import rocmfx
from rocmfx import bench, messages

CONTENDERS: dict[str, dict[str, Any] | None] = {
    "Inductor": None,
    "rocmfx": {},
    "rocmfx, forced": {"select": "force"},
}
HAS_GPU = torch.cuda.is_available()
DEVICE, WIDTH, LONGEST = ("cuda", 1024, 512) if HAS_GPU else ("cpu", 64, 24)
MIB = 2**20

Reading = tuple[int, int]
"""Bytes of the host's memory that are resident, and of the GPU's that are allocated."""


class EveryPattern(nn.Module):
    """A grouped convolution, attention, merged and lone Linears, and an MXFP4 round trip."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = nn.Conv2d(width, width, 3, padding=1, groups=width // 8)
        self.norm = nn.RMSNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, 2 * width, bias=False) for _ in range(2))
        codes, scales = rocmfx.quantize_mxfp4(torch.randn(width, 2 * width) / width)
        self.codes, self.scales = nn.Buffer(codes), nn.Buffer(scales)

    def forward(self, pixels: Tensor, keep: Tensor) -> tuple[Tensor, ...]:
        x = F.relu(self.mix(pixels.permute(0, 3, 1, 2))).permute(0, 2, 3, 1).flatten(1, 2)
        q, k, v = (f(x).unflatten(-1, (-1, 64)).transpose(1, 2) for f in (self.q, self.k, self.v))
        attended = F.scaled_dot_product_attention(q, k, v, keep[:, None, None])
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        down = rocmfx.dequantize_mxfp4(self.codes, self.scales, x.dtype)
        y = F.linear(F.silu(self.gate(x)) * self.up(x), down)
        return y, *rocmfx.quantize_mxfp4(self.norm(x + y))


def load(options: dict[str, Any] | None, dynamic: bool) -> Callable[..., Any]:
    model = EveryPattern(WIDTH).to(DEVICE, torch.bfloat16)
    if options is None:
        return torch.compile(model, dynamic=dynamic)
    options = {"strict": True, **options, **({} if HAS_GPU else {"emulate": "gfx942"})}
    return torch.compile(model, backend="rocmfx", dynamic=dynamic, options=options)


def batch(size: int, rows: int) -> tuple[Tensor, Tensor]:
    pixels = torch.randn(size, rows, 4, WIDTH, device=DEVICE, dtype=torch.bfloat16)
    return pixels, torch.arange(4 * rows, device=DEVICE).repeat(size, 1) < 3 * rows


def resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def reading() -> Reading:
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # else freed memory would count
        trim(0)
    return resident(), torch.cuda.memory_allocated() if HAS_GPU else 0


def soak(step: Callable[[], object], warm_up: int, count: int) -> tuple[list[Reading], int]:
    """Readings before, half-way through and after `count` steps, and the places rewritten."""
    readings = []
    with torch.no_grad():
        for steps in (warm_up, count // 2, count - count // 2):
            for _ in range(steps):
                step()
            readings.append(reading())
    return readings, sum(decision.applied for decision in rocmfx.report().decisions)


def calls(options: dict[str, Any] | None, count: int) -> tuple[list[Reading], int]:
    run, sizes = load(options, dynamic=True), random.Random(0)

    def call() -> None:
        run(*batch(sizes.randint(2, 8), sizes.randint(2, LONGEST // 4)))

    # Triton compiles a kernel for each class of sizes on meeting it, which is no leak.
    return soak(call, count // 5, count)


def rounds(options: dict[str, Any] | None, count: int) -> tuple[list[Reading], int]:
    def load_compile_delete() -> None:
        rocmfx.reset()
        load(options, dynamic=False)(*batch(2, 4))
        torch.compiler.reset()

    return soak(load_compile_delete, 2, count)


def apart(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def growth(readings: list[Reading]) -> Iterator[str]:
    for first, second, third in zip(*readings):
        yield f"{first / MIB:.1f} {(second - first) / MIB:+.1f} {(third - second) / MIB:+.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=10_000, help="calls over changing shapes")
    parser.add_argument("--rounds", type=int, default=20, help="of load, compile and delete")
    parser.add_argument("--jobs", type=int, default=8 if HAS_GPU else 1, help="processes at once")
    given = parser.parse_args()

    with ThreadPoolExecutor(given.jobs) as pool:
        soaks = {
            (f"{count} {function.__name__}", name): pool.submit(apart, function, options, count)
            for function, count in ((calls, given.calls), (rounds, given.rounds))
            for name, options in CONTENDERS.items()
            if count
        }
        print(bench.machine() if HAS_GPU else "No GPU: emulating gfx942")
        print("MiB after warming up, then the growth in each half of the run", flush=True)
        table = [("Run", "Backend", "Places", "Host", "GPU")]
        for labels, job in soaks.items():
            readings, places = job.result()
            table.append((*labels, str(places), *growth(readings)))
        print(*messages.aligned(table), sep="\n", flush=True)


if __name__ == "__main__":
    main()
