"""How the Gluon kernel lays tiles out in registers and shared memory on each architecture."""

import functools
from typing import Any, NamedTuple

from rocmfx import _triton
from rocmfx._triton.gluon_language import gl
from rocmfx.kernels import matrix
from rocmfx.kernels.attention.specialisation import Tile
from rocmfx.kernels.constants import Constants
from rocmfx.targets import Target

_CHUNK = 512

Bases = list[list[int]]
"""For each bit of an offset, or of a lane's number, the key and the column that it stands for."""


class Layouts(NamedTuple):
    copy: str  # as `Target.copies`
    matrix_unit: str | None
    matrix_version: int
    acc: Any  # of scores and of the result
    q: Any  # the operands of the two products
    k: Any
    weights: Any
    v: Any
    q_shared: Any  # None where Q stays in registers
    k_copied: Any  # on the way to shared memory
    k_shared: Any
    v_copied: Any
    v_shared: Any
    lane_bits: int  # those of a key's number that say which lane of an AMD wave holds its score


def exist_for(target: Target) -> bool:
    """Whether `layouts` knows the target's matrix instructions."""
    return target.matrix_unit in ("mma", "wmma") or target.matrix_version >= 3


@functools.cache
def layouts(target: Target, tile: Tile, width: int, width_v: int) -> Any:
    """The constants of a `Layouts`."""
    side = tile.side(target)
    down = min(tile.warps, tile.rows // side)
    acc = _accumulator(target, side, down, tile.warps // down)
    first, second = _operand_widths(target, width, side)

    def by_rows(columns: int, shared: Any) -> tuple[Any, Any]:
        across = min(columns // 8, target.lanes)
        lanes = [target.lanes // across, across]
        return gl.BlockedLayout([1, 8], lanes, [tile.warps, 1], [1, 0]), shared

    if target.copies == "tdm":
        k = by_rows(width, _padded(tile.keys, width, 8))
        v = by_rows(width_v, _padded(tile.keys, width_v, 16))
    elif target.copies == "direct" and _triton.VERSION >= (3, 8):
        # V is read by transposing loads, `side` columns together.
        k, v = _chunked(tile, width, 256 // side), _chunked(tile, width_v, side)
    elif target.copies == "direct":  # older compilers copy to LDS only from blocked layouts
        k = by_rows(width, _swizzled(width, 8, 128))
        v = by_rows(width_v, _swizzled(width_v, min(side, width_v), 128))
    elif target.transposing_loads:
        k, v = by_rows(width, _swizzled(width)), by_rows(width_v, _swizzled(width_v))
    else:
        k, v = by_rows(width, _swizzled(width)), _transposed(target, tile, width_v)
    chosen = Layouts(
        copy=target.copies,
        matrix_unit=target.matrix_unit,
        matrix_version=target.matrix_version,
        acc=acc,
        q=gl.DotOperandLayout(0, acc, first),
        k=gl.DotOperandLayout(1, acc, first),
        weights=gl.DotOperandLayout(0, acc, second),
        v=gl.DotOperandLayout(1, acc, second),
        q_shared=_swizzled(width) if _crowds_registers(target, width) else None,
        k_copied=k[0],
        k_shared=k[1],
        v_copied=v[0],
        v_shared=v[1],
        lane_bits=_lane_bits(target, side),
    )
    return Constants(chosen)


def _operand_widths(target: Target, width: int, side: int) -> tuple[int, int]:
    """How many neighbours along K a lane gives to the first product, and to the second.

    The first reads 128 bits a lane. In the second, a lane takes as many keys together as it holds
    of the scores, so that the weights stay in their registers.
    """
    if target.matrix_unit == "mfma":
        return min(8, width * side // 64), 4
    return (matrix.wmma_width(target),) * 2 if target.matrix_unit == "wmma" else (2, 2)


def _crowds_registers(target: Target, width: int) -> bool:
    """Whether Q would take half of a lane's registers. On RDNA 3, a lane holds a whole row."""
    return target.matrix_unit == "wmma" and target.matrix_version == 1 and width >= target.registers


def _lane_bits(target: Target, side: int) -> int:
    """See `Layouts.lane_bits`. On RDNA 3, the halves of a wave hold the even and the odd keys."""
    if target.matrix_unit == "wmma":
        return 1 if target.matrix_version == 1 else 8
    return 4 if side == 32 else 12


def _accumulator(target: Target, side: int, down: int, across: int) -> Any:
    """The layout of sums, for a grid of waves that is `down` by `across`."""
    version, shape = target.matrix_version, [side, side, target.matrix_depth * 16 // side]
    if target.matrix_unit == "mma":
        return gl.NVMMADistributedLayout([version, 0], [down, across], [16, 8])
    if target.matrix_unit == "wmma":
        return matrix.wmma_layout(target, True, [down, across])
    return gl.amd.AMDMFMALayout(version, shape, True, [down, across])


def _bits(count: int) -> list[int]:
    return [1 << bit for bit in range(count.bit_length() - 1)]


def _swizzled(columns: int, run: int = 8, span: int = 64) -> Any:
    """A shared layout in which reading down a `run` of columns touches every bank.

    `span` is the number of elements that the banks hold.
    """
    return gl.SwizzledSharedLayout(run, max(1, span // columns), min(columns, span) // run, [1, 0])


def _padded(rows: int, columns: int, pad: int) -> Any:
    return gl.PaddedSharedLayout.with_identity_for([[columns, pad]], [rows, columns], [1, 0])


def _dealt(tile: Tile, columns: int, own: Bases, rest: Bases, lanes: int = 64) -> Any:
    """A layout in registers, from its bases.

    `own` lie within a lane. `rest` go to the lanes, then to the waves, then to more registers.
    """
    wave = len(_bits(lanes))
    waves = wave + len(_bits(tile.warps))
    rest = rest + [[0, 0]] * (waves - len(rest))  # a small tile is copied more than once
    shape = [tile.keys, columns]
    return gl.DistributedLinearLayout(own + rest[waves:], rest[:wave], rest[wave:waves], [], shape)


def _chunked(tile: Tile, columns: int, run: int) -> tuple[Any, Any]:
    """The copied and shared layouts on gfx950, where a wave copies 512 elements to one LDS chunk.

    Neighbouring keys are to start `run` elements apart in the 128 that the banks hold, so they go
    to different chunks, with that much padding between. A swizzle would do as well, but Triton
    then has the lanes swap their addresses through LDS at every copy.
    """
    keys, across = [[n, 0] for n in _bits(tile.keys)], [[0, n] for n in _bits(columns)]
    chunks = tile.keys * columns // _CHUNK
    apart, spare = len(_bits(max(1, min(chunks, min(columns, 128) // run)))), len(_bits(chunks))
    inside = len(keys) - spare
    bases = across + keys[apart : apart + inside] + keys[:apart] + keys[apart + inside :]
    shared = gl.PaddedSharedLayout([[_CHUNK, run]], bases, [], [tile.keys, columns])
    return _dealt(tile, columns, bases[:3], bases[3:]), shared


def _transposed(target: Target, tile: Tile, columns: int) -> tuple[Any, Any]:
    """V's copied and shared layouts where no load transposes: a column's keys lie together.

    Eight keys that a lane gives to matrix instructions lie together, for one read, and
    neighbouring columns follow. A lane writes two keys of eight columns, so a swizzle spreads the
    lanes that write together over the banks.
    """
    keys, across = [[n, 0] for n in _bits(tile.keys)], [[0, n] for n in _bits(columns)]
    third = 4 if target.matrix_unit == "wmma" else 256 // tile.side(target)
    together = [key for key in keys if key[0] in (1, 2, third)]
    others, cover = [key for key in keys if key not in together], 6 - len(together)
    spread = across[cover : cover + 3]
    spread += others[max(0, len(others) + len(spread) - 3) :]
    rest = [basis for basis in across[cover:] + others if basis not in spread]
    swizzle = [[key, column | 1 << bit] for bit, (key, column) in enumerate(spread)]
    shared = gl.SharedLinearLayout(together + across[:cover] + swizzle + rest)
    lanes = across[3:cover] + spread + together[1:] + rest
    return _dealt(tile, columns, across[:3] + keys[:1], lanes, target.lanes), shared
