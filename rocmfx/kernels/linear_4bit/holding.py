"""The branch and the norm of both Gluon kernels: each workgroup holds x, normalised, in LDS.

Their loops are bound by decoding, and a tile's spare rows give many lanes the same elements of x.
A norm in the loop would thus cost about as much as the product. Here the lanes share it out, once,
while the first weights are on their way, and round it to the dtype of x as the graph does.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor

from rocmfx._triton.gluon_language import gl, gluon
from rocmfx._triton.triton_language import tl
from rocmfx.kernels.base import Kernel
from rocmfx.kernels.linear_4bit.tiles import DirectTile, WarpTile
from rocmfx.kernels.parts import prologue
from rocmfx.problems.linear_4bit import Linear4bit
from rocmfx.problems.parts import Joined
from rocmfx.targets import Target

T = TypeVar("T", DirectTile, WarpTile)

_MOST_HELD = 2**14  # elements: 32 KiB leave room for a second workgroup on every target
# Of a compute unit's workgroups together. At some eight instructions each, more would take a unit
# of 64 or 128 lanes over 3000 cycles, which is longer than a launch.
_MOST_REPEATED = 3 * 2**14
_MOST_RDNA_ROWS = 8  # a step of more spills
_ELEMENTS_A_LANE = tl.constexpr(32)
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # its name in Triton 3.6


def is_needed(joined: Joined | None) -> bool:
    return joined is not None and bool(joined.branch or joined.norm)


def held_rows(rows: int) -> int:
    return 1 << max(rows - 1, 0).bit_length()


def arguments(joined: Joined, rows: int, total: Tensor | None) -> dict[str, Any]:
    """`Before`, `S`, `Total` and `HELD`, which is 0 where nothing comes before the product."""
    held = held_rows(rows) if is_needed(joined) else 0
    return {**prologue.arguments(joined, None), "Total": total, "HELD": held}


def fitting(tiles: Sequence[T], m: int, n: int, k: int, target: Target) -> list[T]:
    """Those of the tiles with which the norm is worth repeating in every workgroup.

    One row always is, in the widest tile: it is then a small share of any workgroup's work.
    """

    def held(tile: T) -> int:
        return held_rows(m) * -(-k // tile.turn) * tile.turn

    def repeated(tile: T) -> int:
        return held(tile) * -(-n // (tile.n * target.compute_units))

    if target.is_rdna and m > _MOST_RDNA_ROWS:
        return []
    possible = [tile for tile in tiles if held(tile) <= _MOST_HELD]
    cheap = [tile for tile in possible if repeated(tile) <= _MOST_REPEATED]
    return cheap if cheap or m > 1 else sorted(possible, key=repeated)[:1]


def why_not(kernel: Kernel[Linear4bit], problem: Linear4bit, target: Target) -> str | None:
    """A refusal and not advice, since no advice binds `quantize`."""
    if not is_needed(problem.joined) or kernel.tiles(problem, target):
        return None
    m, n, k = problem.sizes
    return f"M={m}, N={n} and K={k} are too large for every workgroup to repeat the norm"


@gluon.constexpr_function
def _filling_layout(rows: int, columns: int, lanes: int, warps: int) -> gl.BlockedLayout:
    down = min(rows, warps)
    vector = min(8, columns * down // (lanes * warps))
    return gl.BlockedLayout([1, max(vector, 1)], [1, lanes], [down, warps // down], [1, 0])


@gluon.constexpr_function
def _steps_at_once(elements: int, lanes: int, steps: int) -> int:
    """As many as a lane has registers for, so that their loads overlap. It divides `steps`."""
    most = max(_ELEMENTS_A_LANE.value * lanes // elements, 1)
    return max(count for count in range(1, most + 1) if steps % count == 0)


@gluon.constexpr_function
def _columns_at_once(rows: int, lanes: int, depth: int) -> int:
    return min(_ELEMENTS_A_LANE.value * lanes // rows, 1 << (depth - 1).bit_length())


@gluon.jit
def fill(
    held: gl.shared_memory_descriptor, x: gl.tensor, Before: gl.tuple, Total: gl.tensor, rows: int,
    K: gl.constexpr, S: gl.constexpr, LANES: gl.constexpr,
) -> None:  # fmt: skip
    """`held` is `[steps, rows, K of a step]`. Spare rows repeat the last, and zeros follow K."""
    STEPS: gl.constexpr = held.shape[0]
    ROWS: gl.constexpr = held.shape[1]
    BK: gl.constexpr = held.shape[2]
    THREADS: gl.constexpr = LANES * gl.num_warps()
    AT_ONCE: gl.constexpr = _steps_at_once(ROWS * BK, THREADS, STEPS)
    LAYOUT: gl.constexpr = _filling_layout(ROWS, BK, LANES, gl.num_warps())
    ALONG: gl.constexpr = gl.SliceLayout(0, LAYOUT)
    line = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    m, is_row = gl.minimum(line, rows - 1), line >= 0  # on AMD, a load under a real mask branches
    columns = gl.arange(0, _columns_at_once(ROWS, THREADS, K), ALONG)[None, :]
    Rows = x + m * K
    found = prologue.statistics(Rows, Before, m, is_row, columns, K, S)
    for first in range(0, STEPS, AT_ONCE):
        ready: gl.tuple = ()
        for i in gl.static_range(AT_ONCE):  # all the loads first: none can pass a barrier
            k = (first + i) * BK + gl.arange(0, BK, ALONG)[None, :]
            y = prologue.summed(gl.load(Rows + k, k < K, 0.0), Before, found, m, is_row, k, K, S)
            ready += (prologue.normalised(y, Before, found, k, K, S).to(held.dtype),)
        for i in gl.static_range(AT_ONCE):
            held.index(first + i).store(ready[i])
    _barrier()  # or the compiler puts one inside the main loop
    if Total is not None:  # noqa: SIM102, as Triton settles only the outer test as it compiles
        if gl.program_id(0) == 0:
            prologue.keep_total(Total, Rows, Before, found, m, is_row, columns, K, S)


@gluon.constexpr_function
def _with_copies(layout: gl.DistributedLinearLayout, rows: int) -> gl.DistributedLinearLayout:
    """The same layout, with its rows as `[copies, rows]`."""
    groups = layout.reg_bases, layout.lane_bases, layout.warp_bases
    bases = [[[*divmod(m, rows), k] for m, k in group] for group in groups]
    return gl.DistributedLinearLayout(*bases, [], [layout.shape[0] // rows, rows, layout.shape[1]])


@gluon.jit
def load(
    held: gl.shared_memory_descriptor, step: int, BM: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    """One step of x as `[BM, K of a step]` in LAYOUT, with its rows repeated to fill that."""
    ROWS: gl.constexpr = held.shape[1]
    BK: gl.constexpr = held.shape[2]
    tile = held.index(step).load(gl.SliceLayout(0, _with_copies(LAYOUT, ROWS)))
    return tile[None, :, :].broadcast_to(BM // ROWS, ROWS, BK).reshape(BM, BK)
