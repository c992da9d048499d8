"""How the Gluon kernel lays tiles out in registers and shared memory on each architecture."""

import functools
from typing import Any, NamedTuple

from triton.experimental.gluon import language as gl

from rocmfx import _triton
from rocmfx.kernels.attention.form import Tile
from rocmfx.kernels.constants import Constants
from rocmfx.targets import Target

COPIES = {"gfx942": "registers", "gfx950": "direct", "gfx1250": "tdm", "nvidia": "cp.async"}
"""The architectures served, and how tiles of K and V reach shared memory on each."""

_CHUNK = 512

Bases = list[list[int]]
"""For each bit of an offset, or of a lane's number, the key and the column that it stands for."""


class Layouts(NamedTuple):
    copy: str
    acc: Any  # of scores and of the result
    q: Any  # the operands of the two products
    k: Any
    weights: Any
    v: Any
    k_copied: Any  # on the way to shared memory
    k_shared: Any
    v_copied: Any
    v_shared: Any
    lane_bits: int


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

    def by_rows(columns: int, shared: Any) -> tuple[Any, Any]:
        across = min(columns // 8, target.lanes)
        lanes = [target.lanes // across, across]
        return gl.BlockedLayout([1, 8], lanes, [tile.warps, 1], [1, 0]), shared

    if name == "gfx1250":
        k = by_rows(width, _padded(tile.keys, width, 8))
        v = by_rows(width_v, _padded(tile.keys, width_v, 16))
    elif name == "gfx950" and _triton.VERSION >= (3, 8):
        # V is read by transposing loads, `side` columns together.
        k, v = _chunked(tile, width, 256 // side), _chunked(tile, width_v, side)
    elif name == "gfx950":  # older compilers copy to LDS only from blocked layouts
        k = by_rows(width, _swizzled(width, 8, 128))
        v = by_rows(width_v, _swizzled(width_v, min(side, width_v), 128))
    elif name == "gfx942":
        k, v = by_rows(width, _swizzled(width)), _transposed(tile, width_v, side)
    else:
        k, v = by_rows(width, _swizzled(width)), by_rows(width_v, _swizzled(width_v))
    # The bits of a key's number that say which lane of an AMD wave holds its score.
    lane_bits = 8 if name == "gfx1250" else 4 if side == 32 else 12
    chosen = COPIES[name], acc, *operands, *k, *v, lane_bits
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


def _swizzled(columns: int, run: int = 8, span: int = 64) -> Any:
    """Rows whose runs of columns, read down, cover the `span` elements that the banks hold."""
    return gl.SwizzledSharedLayout(run, max(1, span // columns), min(columns, span) // run, [1, 0])


def _padded(rows: int, columns: int, pad: int) -> Any:
    return gl.PaddedSharedLayout.with_identity_for([[columns, pad]], [rows, columns], [1, 0])


def _dealt(tile: Tile, columns: int, own: Bases, rest: Bases) -> Any:
    """Each lane holds `own`. `rest` goes to 64 lanes, then to the waves, then to more registers."""
    waves = 6 + len(_bits(tile.warps))
    rest = rest + [[0, 0]] * (waves - len(rest))  # a small tile is copied more than once
    shape = [tile.keys, columns]
    return gl.DistributedLinearLayout(own + rest[waves:], rest[:6], rest[6:waves], [], shape)


def _chunked(tile: Tile, columns: int, run: int) -> tuple[Any, Any]:
    """For gfx950, where a wave copies 512 elements straight into one unbroken chunk of LDS.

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


def _transposed(tile: Tile, columns: int, side: int) -> tuple[Any, Any]:
    """V with a column's keys adjacent, since gfx942 has no transposing load.

    The keys that a lane gives to two matrix instructions lie together, for one read, and
    neighbouring columns follow. A lane writes two keys of eight columns, so a swizzle spreads the
    lanes that write together over the banks.
    """
    keys, across = [[n, 0] for n in _bits(tile.keys)], [[0, n] for n in _bits(columns)]
    together = [key for key in keys if key[0] in (1, 2, 256 // side)]
    others, cover = [key for key in keys if key not in together], 6 - len(together)
    spread = across[cover : cover + 3]
    spread += others[max(0, len(others) + len(spread) - 3) :]
    rest = [basis for basis in across[cover:] + others if basis not in spread]
    swizzle = [[key, column | 1 << bit] for bit, (key, column) in enumerate(spread)]
    shared = gl.SharedLinearLayout(together + across[:cover] + swizzle + rest)
    lanes = across[3:cover] + spread + together[1:] + rest
    return _dealt(tile, columns, across[:3] + keys[:1], lanes), shared
