"""Random problems of gradients, for checks, tests and benchmarks."""

from collections.abc import Iterator
from typing import Any

import torch

from rocmfx import strided
from rocmfx.kernels.grouped_conv.arranging import order_of
from rocmfx.kernels.grouped_conv.examples import random_problem
from rocmfx.problems.gradients import wanting
from rocmfx.problems.grouped_conv import GroupedConv, GroupedConvGradients


def gradients_of(p: GroupedConv, wanted: tuple[bool, ...] | None = None) -> GroupedConvGradients:
    """All of them by default, for a random `upstream` in the memory format of the input."""
    shape, order = p.output_shape, order_of(strided.has_channels_last(p.x))
    upstream = p.x.new_empty_strided(shape, strided.dense_strides(shape, order))
    upstream = upstream if upstream.is_meta else upstream.normal_()
    return GroupedConvGradients(p, wanted or wanting(p, lambda _: True), (upstream,))


def examples(device: torch.device) -> Iterator[GroupedConvGradients]:
    halved: dict[str, Any] = {"stride": (2, 2)}
    yield gradients_of(random_problem(device, (2, 48, 14, 14), 2, dtype=torch.float16, **halved))
    yield gradients_of(random_problem(device, (2, 32, 14, 14), 32, bias=True, **halved))
    causal: dict[str, Any] = {"padding": ((0, 0), (3, 0)), "channels_last": False}
    yield gradients_of(random_problem(device, (2, 8, 1, 64), 8, (1, 4), **causal))
