"""Random problems, for checks, tests and benchmarks."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rocmfx.problems.grouped_conv import GroupedConv, Pair


def random_problem(
    device: torch.device | str,
    shape: tuple[int, int, int, int],
    groups: int,
    taps: Pair = (3, 3),
    *,
    group_out: int | None = None,
    bias: bool = False,
    norm: bool = False,
    dtype: torch.dtype = torch.bfloat16,
    channels_last: bool = True,
    **fields: Any,
) -> GroupedConv:
    """A problem on an input of `shape`, padded to keep its size unless `fields` say otherwise."""
    group_in = shape[1] // groups
    channels = groups * (group_out or group_in)
    layout = torch.channels_last if channels_last else torch.contiguous_format

    def normal(*sizes: int) -> Tensor:
        return torch.randn(sizes, dtype=dtype, device=device)

    weight = normal(channels, group_in, *taps) * (group_in * taps[0] * taps[1]) ** -0.5
    if norm:
        fields |= {name: normal(channels) for name in ("mean", "gamma", "beta")}
        fields |= {"variance": normal(channels).abs() + 0.5, "epsilon": 1e-5}
    fields.setdefault("padding", tuple(((n - 1) // 2, n // 2) for n in taps))
    return GroupedConv(
        normal(*shape).contiguous(memory_format=layout),
        weight.contiguous(memory_format=layout),
        normal(channels) if bias else None,
        **fields,
    )


def examples(device: torch.device) -> Iterator[GroupedConv]:
    block: dict[str, Any] = {"norm": True, "activation": "relu"}
    yield random_problem(device, (4, 128, 28, 28), 32, **block)
    yield random_problem(device, (4, 72, 28, 28), 3, stride=(2, 2), dtype=torch.float16, **block)
    yield random_problem(device, (4, 120, 14, 14), 3, **block)
    yield random_problem(device, (4, 64, 20, 20), 8, bias=True, channels_last=False)
    yield random_problem(device, (4, 96, 28, 28), 96, norm=True, activation="hardswish")
    yield random_problem(device, (4, 96, 14, 14), 96, (7, 7), bias=True)
    causal: dict[str, Any] = {"padding": ((0, 0), (3, 0)), "channels_last": False}
    yield random_problem(device, (2, 256, 1, 512), 256, (1, 4), activation="silu", **causal)
