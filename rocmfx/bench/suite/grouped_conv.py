"""Grouped and depthwise convolution beside Inductor, with cuDNN's or MIOpen's autotuning on."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rocmfx import bench
from rocmfx.bench import Comparison
from rocmfx.bench.suite import gpu, runner
from rocmfx.bench.suite.record import Goal, time_over


class Layer(NamedTuple):
    batch: int
    channels: int
    size: int
    groups: int
    taps: int
    stride: tuple[int, int] = (1, 1)

    def __str__(self) -> str:
        stride = "" if self.stride == (1, 1) else f" stride {self.stride[0]}x{self.stride[1]}"
        return ",".join(map(str, self[:4])) + f",{self.taps}x{self.taps}{stride}"

    @property
    def gib(self) -> float:
        """Room for the inputs, their copies in fp32, and the library's workspace."""
        return 3 + 28 * self.batch * self.channels * self.size**2 / 2**30


LAYERS = [
    Layer(64, 128, 56, 32, 3),
    Layer(64, 256, 28, 32, 3),
    Layer(64, 512, 14, 32, 3),
    Layer(64, 64, 112, 32, 3),
    Layer(64, 192, 56, 192, 3),
    Layer(64, 96, 56, 96, 7),
    # The three cases that Composable Kernel reports for its merged groups.
    Layer(32, 128, 200, 32, 3),
    Layer(32, 256, 200, 32, 3, (2, 2)),
    Layer(32, 256, 100, 32, 3, (1, 2)),
]
CAUSAL = [(4, 4096, 2048, 4), (32, 512, 1000, 31), (8, 768, 2048, 128)]
"""Batch, channels, length and taps."""
LAYOUTS = {"nhwc": torch.channels_last, "nchw": torch.contiguous_format}


def _beside_a_copy(label: str, conv: Callable[..., Tensor], *args: Tensor) -> Comparison:
    gpu.autotune(conv, *args)
    found = bench.compare(label, conv, args, kernel_only=True)
    found.beside_us["a copy"] = gpu.moving_us(args[0].nbytes + conv(*args).nbytes)
    return found


def conv2d(layer: Layer, layout: str, label: str) -> Comparison:
    def conv(x: Tensor, weight: Tensor) -> Tensor:
        return F.conv2d(x, weight, None, layer.stride, layer.taps // 2, 1, layer.groups)

    def operands(layout: str) -> list[Tensor]:
        x = layer.batch, layer.channels, layer.size, layer.size
        weight = layer.channels, layer.channels // layer.groups, layer.taps, layer.taps
        return [gpu.normal(*each).contiguous(memory_format=LAYOUTS[layout]) for each in (x, weight)]

    if layout == "nchw":  # Inductor may choose the other
        gpu.autotune(conv, *operands("nhwc"))
    return _beside_a_copy(label, conv, *operands(layout))


def causal(batch: int, channels: int, length: int, taps: int, label: str) -> Comparison:
    def conv(x: Tensor, weight: Tensor) -> Tensor:
        return F.silu(F.conv1d(x, weight, padding=taps - 1, groups=channels)[..., :length])

    x, weight = gpu.normal(batch, channels, length), gpu.normal(channels, 1, taps)
    return _beside_a_copy(label, conv, x, weight)


def rows(layers: list[Layer], layout: str) -> dict[str, runner.Row]:
    return {f"layer {layout} {x}": runner.Costly(partial(conv2d, x, layout), x.gib) for x in layers}


GROUPS = {layout: rows(LAYERS, layout) for layout in LAYOUTS}
GROUPS["causal"] = {f"causal {','.join(map(str, x))}": partial(causal, *x) for x in CAUSAL}
GOALS = [
    Goal("Convolutions, channels last: mean gain", 2, [*GROUPS["nhwc"]], mean=True),
    Goal("Convolutions, channels last: least gain", 1, [*GROUPS["nhwc"]]),
    Goal(
        "Convolutions, channels last, 3x3: most time over a copy",
        2,
        [*rows([layer for layer in LAYERS if layer.taps == 3], "nhwc")],
        time_over("a copy"),
        at_most=True,
    ),
]

if __name__ == "__main__":
    runner.main(__doc__, GROUPS, GOALS)
