"""Tile sizes for the 8-bit GEMM.

NVIDIA's were timed on an H200. AMD's were chosen by their machine code: 128-bit loads, no spills,
and room for two waves a SIMD.
"""

import torch

from rocmfx.kernels.linear.tiles import FEW_ROWS, GemmTile
from rocmfx.kernels.linear_8bit import operands
from rocmfx.problems.linear_8bit import Linear8bit, stored
from rocmfx.problems.parts import Joined
from rocmfx.problems.quant_8bit import WHOLE
from rocmfx.targets import Target

LEAST_DEPTH = 32
"""What one 8-bit matrix instruction sums."""

# Columns as in GemmTile, after `rows`. The keys go by the outputs for each compute unit.
_ONE_ROW = {
    "narrow": [(4, 2048, 1, 1, 4, 1), (4, 1024, 1, 1, 2, 3)],
    "slim": [(4, 1024, 1, 1, 2, 3), (4, 1024, 1, 1, 2, 4)],
    "middling": [(8, 512, 1, 1, 2, 4), (8, 1024, 1, 1, 4, 3)],
    "wide": [(8, 256, 1, 1, 1, 4), (16, 256, 1, 1, 2, 4), (8, 512, 1, 1, 2, 4)],
}
_ONE_ROW_AMD = {
    "narrow": [(2, 4096, 1, 1, 4, 1), (4, 2048, 1, 1, 2, 1)],
    "middling": [(4, 2048, 1, 1, 2, 1), (4, 1024, 1, 1, 1, 1)],
    "wide": [(4, 1024, 1, 1, 1, 1)],
}
# Decoding takes many warps, each with its slice of K. Once x is as large as that, it is shared.
_FEW_ROWS_SLICED = {
    "narrow": [(16, 512, 4, 1, 4, 6), (16, 512, 4, 2, 4, 6)],
    "middling": [(16, 512, 4, 1, 4, 5), (16, 512, 4, 1, 4, 6), (32, 512, 4, 1, 4, 7)],
    "wide": [(16, 512, 4, 1, 4, 3), (16, 128, 1, 1, 1, 4), (32, 128, 1, 1, 1, 4)],
}
_FEW_ROWS = {
    "narrow": [(64, 256, 1, 4, 4, 4), (16, 512, 4, 1, 4, 5)],
    "middling": [(64, 128, 1, 2, 4, 8), (64, 256, 1, 1, 4, 8), (64, 256, 1, 4, 4, 4)],
    "wide": [(128, 128, 1, 1, 8, 4), (128, 128, 1, 1, 4, 4), (64, 256, 1, 1, 4, 4)],
}
_FEW_ROWS_AMD = {
    "narrow": [(16, 512, 4, 4, 4, 2), (16, 512, 4, 1, 4, 2)],
    "middling": [(16, 512, 4, 1, 4, 2), (64, 128, 1, 4, 4, 2)],
    "wide": [(64, 128, 1, 1, 4, 2), (16, 512, 4, 1, 4, 2)],
}
# With slices, a lane would quantise too much of x for its registers.
_QUANTISING_AMD = [(64, 128, 1, 1, 4, 2)]
# By whether the codes go to the matrix unit as they are. Decoding is shared by a tile's rows.
_MANY_ROWS = {
    True: [GemmTile(128, 128, 64, 1, 1, 8, 4), GemmTile(64, 128, 128, 1, 1, 4, 4)],
    False: [GemmTile(128, 64, 128, 1, 1, 4, 4), GemmTile(128, 128, 64, 1, 1, 8, 4)],
}
_MANY_ROWS_AMD = {
    True: [GemmTile(128, 128, 128, 1, 1, 8, 2), GemmTile(64, 64, 128, 1, 1, 4, 2)],
    False: [GemmTile(64, 64, 128, 1, 1, 8, 2)],
}
_MANY_ROWS_RDNA = [GemmTile(64, 64, 128, 1, 1, 8, 1)]


def tiles(problem: Linear8bit, target: Target) -> list[GemmTile]:
    rows, is_amd = problem.rows, target.vendor == "amd"
    per_unit = sum(problem.widths) / target.compute_units
    kind = "narrow" if per_unit < 24 else "middling" if per_unit < 64 else "wide"
    if rows > FEW_ROWS:
        table = _MANY_ROWS_AMD if is_amd else _MANY_ROWS
        found = _MANY_ROWS_RDNA if target.is_rdna else table[operands.is_native(problem, target)]
        if problem.gated:  # which keeps two sets of sums
            found = [tile._replace(rows=32 if target.is_rdna else 64) for tile in found]
    elif is_amd:
        is_cramped = target.is_rdna and problem.gated and operands.block_depths(problem)
        block = 16 if rows <= 16 else 32 if rows <= 32 or is_cramped else 64
        sizes = _QUANTISING_AMD if problem.quantizer else _FEW_ROWS_AMD[kind]
        found = [GemmTile(block, *x) for x in sizes]
        if rows == 1:  # the matrix unit comes second, and wins if converting to fp32 is the limit
            found[:0] = [GemmTile(1, *x) for x in _ONE_ROW_AMD[kind]]
    else:
        found = _for_few_rows_on_nvidia(problem, target, kind)
    if problem.quantizer and rows == 1 and (is_amd or not problem.gated):
        found.insert(0, _widened(next(tile for tile in found if tile.rows == 1)))
    # Each result of a split needs a launch of its own to finish it.
    if len(problem.widths) > 1 or problem.parts():
        found = [tile for tile in found if tile.splits == 1]
    return list(dict.fromkeys(_fitted(tile, problem, target) for tile in found))


def _widened(tile: GemmTile) -> GemmTile:
    """Twice the outputs share the quantising. NVIDIA's gated tiles lack the registers."""
    return tile._replace(outputs=2 * tile.outputs, depth=tile.depth // min(tile.warps, 2))


def _for_few_rows_on_nvidia(problem: Linear8bit, target: Target, kind: str) -> list[GemmTile]:
    block = max(1 << (problem.rows - 1).bit_length(), 8)
    sliced = [GemmTile(block, *x) for x in _FEW_ROWS_SLICED[kind]]
    whole = [GemmTile(block, *x) for x in _FEW_ROWS[kind]]
    if problem.rows == 1:
        # Tiles of 8 outputs would leave a compute unit no more than four workgroups.
        is_slim = kind == "middling" and sum(problem.widths) <= 32 * target.compute_units
        vector = [GemmTile(1, *x) for x in _ONE_ROW["slim" if is_slim else kind]]
        matrix = sliced[0]._replace(rows=2)
        is_slow_in_fp32 = operands.formats(problem, target)[1] == torch.int8
        return [matrix, vector[0]] if is_slow_in_fp32 else [*vector, matrix]
    if problem.quantizer:  # which a tile's spare rows would repeat for nothing
        tight = sliced[0]._replace(rows=1 << (problem.rows - 1).bit_length())
        return [tight._replace(outputs=32), tight, *whole]
    if problem.parts() and block <= 16 and operands.is_native(problem, target):
        # Unless K is split, wide tiles leave much of the GPU idle on a narrow layer.
        unsplit = sliced[0]._replace(outputs=32, stages=4)
        return [*whole, unsplit] if kind == "wide" else [unsplit, sliced[0], *whole]
    if operands.is_native(problem, target) or block > 16:
        return whole
    return sliced if block == 8 else [sliced[0]._replace(outputs=32, stages=3), *whole[:2]]


def prefetched(problem: Linear8bit, tile: GemmTile, target: Target) -> int:
    """The bytes of each of a tile's weights to ask for while the kernel before still runs.

    It pays where all workgroups start at once, and for about as much as they then have in flight.
    """
    per_unit = sum(problem.widths) * tile.splits / target.compute_units
    is_along_k = stored(problem.weights[0]).stride(1) == 1
    if not (target.overlaps_launches and is_along_k and problem.rows <= FEW_ROWS):
        return 0
    if tile.rows == 1:  # whose workgroups are smaller, so that more start at once
        return 1024 if per_unit < 24 else 512 if per_unit <= 32 else 256 if per_unit <= 256 else 0
    return 1024 if per_unit <= 32 else 512 if per_unit <= 64 else 0


def _fitted(tile: GemmTile, problem: Linear8bit, target: Target) -> GemmTile:
    """No deeper than the weight, with each slice inside a block, and within shared memory."""
    is_native, is_amd = operands.is_native(problem, target), target.vendor == "amd"
    quantizer, joined = problem.quantizer, problem.joined or Joined()
    # Beside x itself, shared memory holds a residual, the norms' vectors, and a quantiser's codes.
    x_bytes = 2 if operands.formats(problem, target)[0] is None or quantizer else 1
    x_bytes += 2 * bool(joined.branch) + bool(quantizer)
    vectors = 0 if is_amd else joined.norm_bytes()

    def stage_bytes(step: int) -> int:
        return step * (x_bytes * tile.rows + (1 + problem.gated) * tile.outputs + vectors)

    def decoded_bytes(step: int) -> int:
        return 0 if is_native else 2 * step * (tile.rows + tile.outputs)

    step, slices, stages = tile.depth, tile.slices, 1 if target.is_rdna else tile.stages
    room = target.shared_bytes // (1 if tile.warps == 8 else 2)  # so that two waves a SIMD fit

    def fits(step: int) -> bool:
        copies = stages if target.copies == "direct" else 1 if is_amd else 2
        return tile.rows == 1 or copies * stage_bytes(step) + decoded_bytes(step) <= room

    if is_amd and slices > 1 and not fits(step):  # shorter slices would be loaded 64 bits at a time
        stages = 1
    while step > LEAST_DEPTH * slices and (step >= 2 * problem.depth or not fits(step)):
        step //= 2
    if tile.rows == 1:
        slices = max(step // operands.longest_run(problem), 1)
    else:  # on NVIDIA a step may take two blocks, one after the other
        step = min(step, operands.longest_run(problem) * slices * (1 if is_amd else 2))
    if quantizer and quantizer.block != WHOLE:  # a slice holds a whole block, to find its peak
        slices = max(min(slices, step // quantizer.block), 1)
        step = max(step, quantizer.block)
    if tile.rows == 1 and is_amd:
        warps = min(tile.warps * 64 // target.lanes, max(step // (16 * target.lanes), 1))
        tile = tile._replace(outputs=tile.outputs // (1 + problem.gated), warps=warps)
    spare = target.shared_bytes - decoded_bytes(step) * (tile.rows > 1)
    return tile._replace(
        depth=step,
        slices=slices,
        splits=min(tile.splits, max(problem.depth // (4 * step), 1)),
        stages=max(min(stages, spare // stage_bytes(step)), 1),
    )
