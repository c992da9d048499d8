"""What arithmetic alone shows of attention on AMD: LDS bank conflicts, and the chiplets' heads."""

import itertools

import pytest
import torch

from rocmfx import _triton, targets
from rocmfx._triton.gluon_language import gl
from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels.attention import layouts, steps, tiles
from rocmfx.kernels.attention.specialisation import Specialisation, Tile, constants
from tests.support import needs_gluon


def in_turn(lanes):
    return [range(first, first + lanes) for first in range(0, 64, lanes)]


def in_fours(*groups):
    return [[h + n + i for n in group for i in range(4)] for h in (0, 32) for group in groups]


# (Target, access, bytes a lane) -> the banks, and the lanes that are served together. They are from
# Composable Kernel's manual for gfx942, and from the measurements of HipKittens for gfx950.
PHASES = {
    ("gfx942", "write", 4): (32, in_turn(32)),
    ("gfx942", "write", 16): (32, in_turn(8)),
    ("gfx942", "read", 8): (32, in_turn(16)),
    ("gfx942", "read", 16): (32, in_fours((0, 20), (4, 16), (8, 28), (12, 24))),
    ("gfx950", "read", 8): (64, in_turn(32)),
    ("gfx950", "read", 16): (64, in_fours((0, 12, 20, 24), (4, 8, 16, 28))),
}


def combined(bases, number):
    key = column = 0
    for bit, basis in enumerate(bases):
        if number >> bit & 1:
            key, column = key ^ basis[0], column ^ basis[1]
    return key, column


def offsets_of(shared, keys, width):
    """(Key, column) -> elements from the start of the tile."""
    if isinstance(shared, gl.SwizzledSharedLayout):
        return {
            (key, n): key * width + (n ^ key // shared.per_phase % shared.max_phase * shared.vec)
            for key, n in itertools.product(range(keys), range(width))
        }
    pads = getattr(shared, "interval_padding_pairs", [])
    return {
        combined(shared.offset_bases, i): i + sum(i // every * pad for every, pad in pads)
        for i in range(keys * width)
    }


def conflicts(target, access, offsets, runs):
    """The most words that one bank is asked for at once. `runs` holds each lane's elements."""
    starts = [offsets[run[0]] for run in runs]
    size = len(runs[0])
    for start, run in zip(starts, runs):
        assert start % size == 0 and [offsets[x] for x in run] == [*range(start, start + size)]
    banks, phases = PHASES[target, access, 2 * size]
    words = ({starts[n] // 2 + i for n in phase for i in range(size // 2)} for phase in phases)
    return max(sum(a % banks == b % banks for a in each) for each in words for b in each)


def accesses(name, tile, width):
    """The operand, the kind and the lanes' elements of each LDS instruction of the first wave."""
    target = targets.named(name)
    side, chosen = tile.side(target), layouts.layouts(target, tile, width, width)
    lanes = [divmod(lane, side) for lane in range(64)]
    deep = 256 // side  # the keys that the lanes' fours make up
    if width >= 2 * deep:
        for key, n in itertools.product(range(0, tile.keys, side), range(0, width, 2 * deep)):
            yield "k", "read", [[(key + at, n + 8 * g + i) for i in range(8)] for g, at in lanes]
    for key, n in itertools.product(range(0, tile.keys, 2 * deep), range(0, width, side)):
        if name == "gfx950":  # sixteen lanes read four keys of sixteen columns, and transpose them
            corners = [(key + 4 * g + at % 16 // 4, n + (at & 16) + at % 4 * 4) for g, at in lanes]
            yield "v", "read", [[(row, start + i) for i in range(4)] for row, start in corners]
        else:
            own = [i + j for j in (0, deep) if j < tile.keys for i in range(4)]
            yield "v", "read", [[(key + 4 * g + i, n + at) for i in own] for g, at in lanes]
    if name == "gfx942":
        corners = [divmod(8 * lane % (tile.keys * width), width) for lane in range(64)]
        yield "k", "write", [[(row, start + i) for i in range(8)] for row, start in corners]
        corners = [combined(chosen.v_copied.value.lane_bases, lane) for lane in range(64)]
        for i in range(8):
            yield "v", "write", [[(row, start + i), (row + 1, start + i)] for row, start in corners]


def worst(name, tile, width, **replaced):
    chosen = layouts.layouts(targets.named(name), tile, width, width)
    shared = {"k": chosen.k_shared.value, "v": chosen.v_shared.value} | replaced
    offsets = {operand: offsets_of(x, tile.keys, width) for operand, x in shared.items()}
    return max(
        conflicts(name, access, offsets[operand], runs)
        for operand, access, runs in accesses(name, tile, width)
    )


@needs_gluon
@pytest.mark.parametrize("width", [32, 64, 128, 256])
@pytest.mark.parametrize("name", ["gfx942", "gfx950"])
def test_k_and_v_have_no_bank_conflicts(name, width):
    if (name, width) == ("gfx950", 32) and _triton.VERSION < (3, 8):
        pytest.skip("the swizzle for older compilers leaves a two-way conflict when decoding")
    assert [worst(name, tile, width) for tile in tiles.GLUON[name][max(width, 64)]] == [1, 1]


@needs_gluon
@pytest.mark.parametrize(("name", "ways"), [("gfx942", 8), ("gfx950", 16)])
def test_plain_rows_would_have_them(name, ways):
    plain = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    assert worst(name, Tile(128, 64, 4, 2), 128, k=plain) == ways


@triton.jit
def _places(Out, sizes, S: tl.constexpr):
    batch, head, block = steps.locate(tl.program_id(0), sizes, S)
    tl.store(Out + 2 * tl.program_id(0), batch * sizes[1] + head)
    tl.store(Out + 2 * tl.program_id(0) + 1, block)


@pytest.mark.parametrize(
    ("chiplets", "together", "batch", "heads", "group", "seen"),
    [
        (8, 32, 2, 32, 4, 2),
        (8, 32, 2, 20, 1, 5),
        (8, 32, 1, 28, 7, 1),
        (8, 32, 1, 3, 1, 3),
        (6, 24, 2, 24, 4, 2),
        (4, 32, 2, 32, 4, 4),
    ],
)
def test_a_chiplet_keeps_to_its_own_heads_of_k_and_v(chiplets, together, batch, heads, group, seen):
    given = Specialisation(128, 64, (), (), (), False, False, False, chiplets=chiplets)
    out = torch.empty(batch * heads * 8, 2, dtype=torch.int32)
    sizes = batch, heads, group, 1024, 1024, together
    _triton.launch(_places, (len(out),), out, sizes, constants(given))
    assert len(out.unique(dim=0)) == len(out) and out.amax(0).tolist() == [batch * heads - 1, 7]
    assert {len((out[n::chiplets, 0] // group).unique()) for n in range(chiplets)} == {seen}
