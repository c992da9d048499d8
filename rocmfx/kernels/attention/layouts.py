"""How the Gluon kernel lays tiles out in registers and shared memory on each architecture."""

import functools
from typing import Any, NamedTuple

from triton.experimental.gluon import language as gl

from rocmfx import _triton
from rocmfx.kernels.attention.form import Constants, Tile
from rocmfx.targets import Target

COPIES = {"gfx942": "registers", "gfx950": "direct", "gfx1250": "tdm", "nvidia": "cp.async"}
"""The architectures served, and how tiles of K and V reach shared memory on each."""


class Layouts(NamedTuple):
    copy: str
    acc: Any  # of scores and of the result
    q: Any  # the operands of the two products
    k: Any
    weights: Any
    v: Any
    k_copied: Any  # on the way to shared memory
    v_copied: Any
    k_shared: Any
    v_shared: Any


def family(target: Target) -> str:
    return "nvidia" if target.vendor == "nvidia" else target.name


@functools.cache
def layouts(target: Target, tile: Tile, width: int, width_v: int) -> Any:
    """The constants of a `Layouts`."""
    name = family(target)
    side = tile.side(target)
    down = min(tile.warps, tile.rows // side)
    acc = _accumulator(name, side, down, tile.warps // down)
    # The first product reads 128 bits a lane. In the second, a lane takes as many keys together
    # as it holds of the scores, so that the weights stay in their registers.
    first, second = {"nvidia": (2, 2), "gfx1250": (8, 8)}.get(name, (min(8, width * side // 64), 4))
    operands = [gl.DotOperandLayout(index, acc, n) for n in (first, second) for index in (0, 1)]

    def copied(columns: int, rows_a_lane: int = 1) -> Any:
        run = 8 if rows_a_lane == 1 else max(2, min(8, tile.keys * columns // 4 // threads))
        across = min(columns // run, target.lanes)
        lanes = [target.lanes // across, across]
        return gl.BlockedLayout([rows_a_lane, run], lanes, [tile.warps, 1], [1, 0])

    threads = tile.warps * target.lanes
    if name == "gfx1250":
        shared = _padded(tile.keys, width, 8), _padded(tile.keys, width_v, 16)
    elif name == "gfx950":  # 64 banks; V is read by transposing loads, `side` columns together
        shared = _swizzled(width, 8, 128), _swizzled(width_v, min(side, width_v), 128)
    elif name == "gfx942":
        shared = _swizzled(width, 8, 64), _transposed(tile.keys, width_v)
    else:
        shared = _swizzled(width, 8, 64), _swizzled(width_v, 8, 64)
    v_copied = copied(width_v, 4 if name == "gfx942" else 1)
    chosen = COPIES[name], acc, *operands, copied(width), v_copied, *shared
    return Constants(Layouts._make(chosen))


def _accumulator(name: str, side: int, down: int, across: int) -> Any:
    if name == "nvidia":
        return gl.NVMMADistributedLayout([2, 0], [down, across], [16, 8])
    if name == "gfx1250":
        warps: list[Any] = [down, across]
        if _triton.VERSION >= (3, 7):  # where it takes a basis for each bit of a wave's number
            warps = [[0, n] for n in _bits(across)] + [[n, 0] for n in _bits(down)]
        return gl.amd.AMDWMMALayout(3, True, warps, instr_shape=[16, 16, 32])
    version, depth = (4, 512 // side) if name == "gfx950" else (3, 256 // side)
    return gl.amd.AMDMFMALayout(version, [side, side, depth], True, [down, across])


def _bits(count: int) -> list[int]:
    return [1 << bit for bit in range(count.bit_length() - 1)]


def _swizzled(columns: int, run: int, span: int) -> Any:
    """Rows whose runs of columns, read down, cover the `span` elements that the banks hold."""
    return gl.SwizzledSharedLayout(run, max(1, span // columns), min(columns, span) // run, [1, 0])


def _padded(rows: int, columns: int, pad: int) -> Any:
    return gl.PaddedSharedLayout.with_identity_for([[columns, pad]], [rows, columns], [1, 0])


def _transposed(rows: int, columns: int) -> Any:
    """V with its keys adjacent, since gfx942 has no transposing load.

    A lane moves four keys at a time. Sixteen lanes read neighbouring columns, and write columns
    that are 2 to 8 apart; any four consecutive bits of the column pick sixteen different banks.
    """
    shift = max(0, 6 - (rows.bit_length() - 1))  # low bits of the column that already pick a bank
    bases = [[n, 0] for n in _bits(rows)]
    for bit, n in enumerate(_bits(columns)):
        bases.append([4 << (bit % 4 - shift) if bit % 4 >= shift else 0, n])
    return gl.SharedLinearLayout(bases)
