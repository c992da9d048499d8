"""How kernels find a weight's scales, in each of the formats that they read."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rocmfx._triton.triton_language import tl, triton
from rocmfx.problems.linear_4bit import ABSMAX_GROUP, CodeBookWeight, Mxfp4Weight
from rocmfx.problems.mxfp4_quant import BLOCK

_GROUP = tl.constexpr(ABSMAX_GROUP)


@dataclass(frozen=True)
class Format:
    """The constants of a weight, as kernels read them."""

    block: int
    swizzled: bool
    tables: tuple[int, ...] | None
    """A code book in 16 bits, as four words of low bytes and four of high bytes."""


class Flattened(NamedTuple):
    """A weight in the types that an op's arguments may have."""

    tensors: list[Tensor]  # the codes first
    block: int
    swizzled: bool
    book: list[float]  # empty for MXFP4


def flattened(weight: Mxfp4Weight | CodeBookWeight) -> Flattened:
    if isinstance(weight, Mxfp4Weight):
        return Flattened(weight.tensors(), BLOCK, weight.swizzled, [])
    return Flattened(weight.tensors(), weight.block, False, list(weight.code_book))


def aligned(tensor: Tensor) -> Tensor:
    """`tensor`, copied if it is off a 16-byte boundary. A graph does not know where it starts."""
    is_aligned = tensor.storage_offset() * tensor.element_size() % 16 == 0
    return tensor if is_aligned else tensor.clone()


@functools.cache
def format_of(block: int, swizzled: bool, book: tuple[float, ...], dtype: torch.dtype) -> Format:
    if not book:
        return Format(block, swizzled, None)
    entries = np.array(book, np.float32)
    if dtype == torch.float16:
        bits = entries.astype(np.float16).view(np.uint16)
    else:
        wide = entries.view(np.uint32)
        bits = ((wide + 0x7FFF + (wide >> 16 & 1)) >> 16).astype(np.uint16)
    tables = bits.view(np.uint8).reshape(16, 2).T.ravel().view(np.int32)
    return Format(block, swizzled, tuple(tables.tolist()))


@triton.jit
def load(pointers: tl.tensor, inside: tl.tensor, RAGGED: tl.constexpr) -> tl.tensor:
    """Load, with zeros past the end of K. RAGGED says that tiles do not divide K."""
    return tl.load(pointers, inside, 0) if RAGGED else tl.load(pointers)


@triton.jit
def scale_offsets(
    n: tl.tensor, block: tl.tensor, BLOCKS: tl.constexpr, SWIZZLED: tl.constexpr
) -> tl.tensor:
    """Where the scale of this block of row `n` is, given how many blocks make a row."""
    if SWIZZLED:
        tile = n // 128 * ((BLOCKS + 3) // 4) + block // 4
        return tile * 512 + n % 32 * 16 + n % 128 // 32 * 4 + block % 4
    else:
        return n * BLOCKS + block


@triton.jit
def absmax(stored: tl.tensor, blocks: tl.tensor, nested: tl.tuple) -> tl.tensor:
    """The maxima of these blocks, from what was loaded for them."""
    if len(nested):
        book, scales, offset = nested
        scaled = tl.load(book + stored.to(tl.int32)) * tl.load(scales + blocks // _GROUP)
        return scaled + tl.load(offset)
    else:
        return stored
