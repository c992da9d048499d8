"""Keeping memory busy between two launches of the staged kernel, for MXFP4.

Decoding takes nearly as long as reading, so a kernel that starts to read when the one before has
ended never catches up. Here workgroups start beside those of that kernel, and bring the first of
their weights to the L2 cache while they wait for it. A code book's decoding takes so much longer
than its reading that this only gets in the way.
"""

import functools
from typing import Any, NamedTuple

from rocmfx._triton.gluon_language import gl, gluon
from rocmfx._triton.triton_language import tl
from rocmfx.kernels import overlap
from rocmfx.kernels.constants import Constants
from rocmfx.kernels.linear_4bit import formats, siblings
from rocmfx.kernels.linear_4bit.tiles import WarpTile
from rocmfx.targets import Target

# Timed on an H100. More bytes, or an earlier start, hold up the kernel before.
_EARLY_BYTES = 7 * 2**19
_ADMITS_AT = 0.75  # of the loop
_MOST_IN_STEP = 4  # workgroups on a multiprocessor. More end at odd times, and the next would crowd
_MOST_SPARE = 0.25
_LINE = tl.constexpr(128)  # bytes


class Pace(NamedTuple):
    counts: tuple[int, ...]
    """Of the workgroups that share each weight's outputs, or those of a gated pair."""
    ahead: int
    """How many steps are asked for before the wait."""
    admits: int
    """How many steps pass before the next kernel may start."""


@functools.lru_cache(4096)
def of(tile: WarpTile, widths: tuple[int, ...], k: int, is_mxfp4: bool, target: Target) -> Any:
    """The constants of a `Pace`. A gated pair in one tile has one of `widths`, their sum."""
    steps, counts = -(-k // (tile.turn * tile.splits)), [-(-n // tile.n) for n in widths]
    if not is_mxfp4:
        return Constants(Pace(tuple(counts), 0, steps))
    # The next kernel's workgroups would crowd onto any multiprocessor that had fewer of these.
    spare = -sum(counts) * tile.splits % target.compute_units // tile.splits
    for _ in range(spare if spare <= _MOST_SPARE * sum(counts) else 0):
        counts[max(range(len(widths)), key=lambda i: widths[i] / counts[i])] += 1
    ahead = min(-(-2 * _EARLY_BYTES // (sum(widths) * tile.turn * tile.splits)), steps)
    is_in_step = sum(counts) * tile.splits <= _MOST_IN_STEP * target.compute_units
    return Constants(Pace(tuple(counts), ahead, int(_ADMITS_AT * steps) if is_in_step else steps))


@gluon.jit
def prefetch(
    words: gl.tuple, scales: gl.tuple, spot: gl.tuple, start: gl.tensor, K: gl.constexpr,
    FORMAT: gl.constexpr, GATED: gl.constexpr, BN: gl.constexpr, DEPTH: gl.constexpr,
    EARLY: gl.constexpr,
) -> None:  # fmt: skip
    """Ask for the scales of DEPTH elements of K from `start`, and the codes of the first EARLY."""
    ACROSS: gl.constexpr = 32 * gl.num_warps() // BN
    LANES: gl.constexpr = min(ACROSS, 32)
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [1, 1], [32 // LANES, LANES], [gl.num_warps() * LANES // ACROSS, ACROSS // LANES], [1, 0]
    )
    line = gl.arange(0, BN, gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, ACROSS, gl.SliceLayout(0, LAYOUT))[None, :]
    n, which = siblings.outputs(line, spot, BN, GATED)
    PITCH: gl.constexpr = 4 if FORMAT.swizzled else _LINE
    last = gl.minimum(start + DEPTH, K) // 32 - 1
    for first in range(0, DEPTH // 32, PITCH * ACROSS):
        block = gl.minimum(start // 32 + first + column * PITCH, last)
        at = formats.scale_offsets(n, block, K // 32, FORMAT.swizzled)
        overlap.prefetch(siblings.chosen(scales, which) + at, True)
    last = gl.minimum(start + EARLY, K) // 8 - 1
    for first in range(0, EARLY // 8, _LINE // 4 * ACROSS):
        word = gl.minimum(start // 8 + first + column * (_LINE // 4), last)
        overlap.prefetch(siblings.chosen(words, which) + n * (K // 8) + word, True)
