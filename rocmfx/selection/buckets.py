"""The sizes at which a site with dynamic shapes is measured, besides those of the first call."""

import math
from typing import Any

from torch import Tensor

from rocmfx import _torch, strided
from rocmfx._torch.symbols import Symbols, symbols_in
from rocmfx.graph.sites import Site
from rocmfx.selection import memory

Sizes = dict[Any, int]
"""Values for `_torch.assuming`. Empty for the call being compiled."""

_LENGTHS = (4, 64, 1024)  # a few tokens, the most that are bound by reading weights, and a prompt
_TRAINING_RANGE = 3  # batches for training differ in length by about this factor, either way
_MOST_BYTES = 2**29  # for all the tensors of a bucket that is larger than the first call


def buckets(site: Site) -> list[Sizes]:
    """The first call's sizes, then up to three others, each well apart from the rest."""
    symbols, likely = Symbols(site.problem.tensors()), symbols_in(site.problem.lengths())
    found: list[Sizes] = [{}]
    most = max(min(_MOST_BYTES, memory.free_bytes(site.device) / 4), _bytes(site, {}))
    first = max((symbols.values[x] for x in likely & symbols.values.keys()), default=0)
    first = first or max(symbols.values.values(), default=0)
    around = max(first // _TRAINING_RANGE, _LENGTHS[0]), first * _TRAINING_RANGE
    for length in (around if site.trains else _LENGTHS) if symbols.values else ():
        sizes = _with_longest(symbols, likely, length)
        while length > _LENGTHS[0] and (_bytes(site, sizes) > most or _overlaps(site, sizes)):
            length //= 2
            sizes = _with_longest(symbols, likely, length)
        is_apart = all(abs(math.log2(extent(site, sizes) / extent(site, x))) > 1 for x in found)
        if is_apart and not _overlaps(site, sizes):
            found.append(sizes)
    return found


def varying(site: Site) -> tuple[int, ...]:
    """The positions of the problem's tensors whose sizes vary."""
    shapes = (tensor.shape for tensor in site.problem.tensors())
    return tuple(i for i, shape in enumerate(shapes) if any(map(_torch.is_symbolic, shape)))


def extent(site: Site, sizes: Sizes) -> int:
    """The one number by which calls are sorted into buckets: the elements of those tensors."""
    tensors = site.problem.tensors()
    with _torch.assuming(sizes):
        return max(sum(_elements(tensors[i]) for i in varying(site)), 1)


def _with_longest(symbols: Symbols, likely: set[Any], length: int) -> Sizes:
    """Sizes in which the longest free axis, a `likely` one if there is any, has this length.

    At the shortest length the others shrink too, as far as the graph's guards let them.
    """
    sizes: Sizes = {}
    for symbol, value in sorted(symbols.values.items(), key=lambda x: (x[0] not in likely, -x[1])):
        if symbol in sizes or (sizes and (length > _LENGTHS[0] or value <= length)):
            continue
        # Two sizes may have to be equal though no guard says so, as no op in the graph checked it.
        equal = {other: length for other, same in symbols.values.items() if same == value}
        if symbols.allow(sizes | equal):
            sizes |= equal
    return sizes


def _overlaps(site: Site, sizes: Sizes) -> bool:
    """Whether an input has outgrown its strides, as a slice of a fixed buffer does."""

    def overlapping(sizes: Sizes) -> list[bool]:
        with _torch.assuming(sizes):
            metas = [strided.on_meta(x) for x in site.values if isinstance(x, Tensor)]
        return [x.nbytes > strided.footprint(x) for x in metas]

    return any(now and not before for now, before in zip(overlapping(sizes), overlapping({})))


def _bytes(site: Site, sizes: Sizes) -> int:
    with _torch.assuming(sizes):
        return sum(memory.sizes_of((*site.inputs, *site.region.nodes)))


def _elements(tensor: Tensor) -> int:
    return math.prod(map(_torch.hint, tensor.shape))
