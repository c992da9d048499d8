"""Problems that reach every tile of the AMD tables. They have no data, and are only compiled.

Sizes are unbounded, but tiles are few. Each grid crosses the sizes at which its table changes, and
pairs a problem with its form: what besides the tile decides how many registers it takes. Of the
problems with one form and tile, the first stands for all, so the more demanding come first.
"""

import functools
from collections.abc import Callable, Hashable, Iterator
from itertools import product
from typing import Any

import torch

from rocmfx.kernels.attention.examples import hiding, paged, random_problem
from rocmfx.kernels.base import Tile
from rocmfx.kernels.grouped_conv.examples import random_problem as random_conv
from rocmfx.kernels.grouped_conv.tiles import DepthwiseTile, MergedTile, padded
from rocmfx.kernels.linear.examples import random_linear
from rocmfx.kernels.linear_4bit.examples import code_book_weight, mxfp4_weight
from rocmfx.problems import Problem
from rocmfx.problems.attention import Attention, Edit, Term
from rocmfx.problems.grouped_conv import GroupedConv
from rocmfx.problems.linear import Linear
from rocmfx.problems.linear_4bit import Linear4bit
from rocmfx.problems.mxfp4_quant import Mxfp4Quant
from rocmfx.strided import has_channels_last

Grid = Iterator[tuple[Hashable, Problem]]

_META = torch.device("meta")
_empty = functools.partial(torch.empty, dtype=torch.bfloat16, device=_META)


def essence(tile: Tile) -> Tile:
    """The tile without the counts that follow from the sizes, and only say how long a loop runs."""
    named: Any = tile
    if isinstance(tile, MergedTile | DepthwiseTile):
        return tile._replace(rows=0)
    return named._replace(splits=1) if hasattr(tile, "splits") else tile


def _attention() -> Grid:
    for size, queries in product((64, 128, 256), (4096, 8, 1)):
        make = functools.partial(random_problem, _META, 2, (32, 8), size=size)
        bias, odd = (Term(Edit.ADD, _empty(2, 1, queries, n), 1.0) for n in (4000, 4001))
        yield (size, "plain"), make((queries, 4096), causal=queries > 8)
        yield (size, "edited"), make((queries, 4000), softcap=30.0, terms=(bias,))
        yield (size, "odd"), make((queries, 4001), terms=(odd,))
        if queries > 8:
            terms = Term(Edit.ADD, bias.tensor.float(), 1.0), hiding(bias.tensor.bool())
            padding = hiding(bias.tensor[:, :, :1].bool())
            yield (size, "crowded"), make((queries, 4000), causal=True, terms=terms)
            yield (size, "padded"), make((queries, 4000), causal=True, terms=(padding,))
            yield (size, "ragged"), make((4001, 4001), causal=True)
        yield (size, "paged"), paged(make((queries, 4096)), 16)


def _linear() -> Grid:
    depths = 8192, 1024, 512, 256, 128, 64, 32
    for gated, depth, rows, width in product((1, 0), depths, (1, 16, 32, 64, 300), (1, 12, 32)):
        widths = [width * 1024 >> gated] * (1 + gated)
        gate: dict[str, Any] = {"activation": "silu", "gated": True} if gated else {}
        yield (), random_linear(_META, rows, widths, depth, True, **gate)


def _linear_4bit() -> Grid:
    weights = code_book_weight(4096, 8192, _META, nested=True), mxfp4_weight(4096, 8192, _META)
    for rows in (1, 16, 32, 64, 512):
        x, bias = _empty(rows, 8192), _empty(4096)
        yield from enumerate(Linear4bit(x, weight, bias) for weight in weights)
        yield 1, Linear4bit(x, weights[1], bias, "even")


def _mxfp4_quant() -> Grid:
    bf16 = torch.bfloat16
    for k in (32 << n for n in range(10)):
        x = _empty(512, k)
        norm = {"residual": x, "total_dtype": bf16, "eps": 1e-5, "factor": x[0], "keep_total": bf16}
        yield (), Mxfp4Quant(x, k, bf16, **norm)  # type: ignore[arg-type]
        yield (), Mxfp4Quant(x, k, bf16)


def _grouped_conv() -> Grid:
    filters = (7, 7), (5, 5), (3, 3), (1, 1), (1, 49), (1, 31), (1, 9), (1, 4)
    kinds = (64, 8), (32, 8), (16, 16), (16, 2), (16, 1), (1, 128), (1, 63)  # width, groups
    for taps, (width, groups), stride, last, side in product(
        filters, kinds, (2, 1), (True, False), (56, 32, 1)
    ):
        shape = 8, width * groups, side if taps[0] == taps[1] else 1, side
        steps = stride if shape[2] > 1 else 1, stride
        fields: dict[str, Any] = {"channels_last": last, "stride": steps, "activation": "silu"}
        problem = random_conv(_META, shape, groups, taps, bias=True, **fields)
        yield (padded(width), stride if side > 1 else 1, has_channels_last(problem.x)), problem


GRIDS: dict[type, Callable[[], Grid]] = {
    Attention: _attention,
    Linear: _linear,
    Linear4bit: _linear_4bit,
    Mxfp4Quant: _mxfp4_quant,
    GroupedConv: _grouped_conv,
}
