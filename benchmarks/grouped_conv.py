"""Grouped and depthwise convolution beside Inductor, with cuDNN's or MIOpen's autotuning on.

python -m benchmarks.grouped_conv [TEXT ...]
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rocmfx import bench, timing

from . import runner


class Row(NamedTuple):
    batch: int
    channels: int
    size: int
    groups: int
    taps: int
    stride: tuple[int, int] = (1, 1)

    def __str__(self) -> str:
        stride = "" if self.stride == (1, 1) else f" stride {self.stride[0]}x{self.stride[1]}"
        return ",".join(map(str, self[:4])) + f",{self.taps}x{self.taps}{stride}"


ROWS = [
    Row(64, 128, 56, 32, 3),
    Row(64, 256, 28, 32, 3),
    Row(64, 512, 14, 32, 3),
    Row(64, 64, 112, 32, 3),
    Row(64, 192, 56, 192, 3),
    Row(64, 96, 56, 96, 7),
    # The three cases that Composable Kernel reports for its merged groups.
    Row(32, 128, 200, 32, 3),
    Row(32, 256, 200, 32, 3, (2, 2)),
    Row(32, 256, 100, 32, 3, (1, 2)),
]
CAUSAL = [
    (4, 4096, 2048, 4),
    (32, 512, 1000, 31),
    (8, 768, 2048, 128),
]  # batch, channels, length, taps
MODELS = ["resnext50_32x4d", "regnetx_016", "regnetx_040", "convnext_tiny", "mobilenetv3_large_100"]
LAYOUTS = {"nhwc": torch.channels_last, "nchw": torch.contiguous_format}


def _normal(*shape: int, layout: torch.memory_format = torch.contiguous_format) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda").contiguous(memory_format=layout)


def _moving_us(nbytes: int) -> float:
    """The time of a copy that reads and writes this many bytes in all."""
    count = timing.cold_copies(nbytes // 2, torch.device("cuda"))
    return timing.time_calls([_normal(nbytes // 4).clone for _ in range(count)]).device


def _layer(label: str, conv: Callable[..., Tensor], x: Tensor, weight: Tensor) -> bench.Comparison:
    torch.backends.cudnn.benchmark = True
    floor = _moving_us(x.nbytes + conv(x, weight).nbytes)
    return bench.compare(f"{label} (a copy: {floor:.1f} us)", conv, (x, weight), kernel_only=True)


def _conv2d(row: Row, layout: torch.memory_format, label: str) -> bench.Comparison:
    x = _normal(row.batch, row.channels, row.size, row.size, layout=layout)
    weight = _normal(row.channels, row.channels // row.groups, row.taps, row.taps, layout=layout)

    def conv(x: Tensor, weight: Tensor) -> Tensor:
        return F.conv2d(x, weight, None, row.stride, row.taps // 2, 1, row.groups)

    return _layer(label, conv, x, weight)


def _causal(batch: int, channels: int, length: int, taps: int, label: str) -> bench.Comparison:
    def conv(x: Tensor, weight: Tensor) -> Tensor:
        return F.silu(F.conv1d(x, weight, padding=taps - 1, groups=channels)[..., :length])

    return _layer(label, conv, _normal(batch, channels, length), _normal(channels, 1, taps))


def _model(name: str, layout: torch.memory_format, mode: str, label: str) -> bench.Comparison:
    import timm

    torch.backends.cudnn.benchmark = True
    model = timm.create_model(name).eval().to("cuda", torch.bfloat16, memory_format=layout)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):  # some start at zero, which would hide errors
            layer.weight.data.uniform_(0.5, 1)
    return bench.compare(label, model, (_normal(64, 3, 224, 224, layout=layout),), mode=mode)


def _groups() -> dict[str, dict[str, runner.Row]]:
    groups: dict[str, dict[str, runner.Row]] = {}
    for name, layout in LAYOUTS.items():
        groups[name] = {f"layer {name} {row}": partial(_conv2d, row, layout) for row in ROWS}
    groups["causal"] = {f"causal {','.join(map(str, x))}": partial(_causal, *x) for x in CAUSAL}
    for (name, layout), mode in itertools.product(LAYOUTS.items(), ("reduce-overhead", "default")):
        groups[f"models, {name}, {mode}"] = {
            f"{model} {name} {mode}": partial(_model, model, layout, mode) for model in MODELS
        }
    return groups


GROUPS = _groups()

if __name__ == "__main__":
    runner.main(__doc__, GROUPS)
