"""The main loops that the gate lets load less than 128 bits a lane, and why each has to."""

from rocmfx.kernels.base import Tile
from rocmfx.kernels.grouped_conv.tiles import DepthwiseTile, MergedTile, PlanarTile
from rocmfx.kernels.linear.tiles import GemmTile
from rocmfx.problems import Problem
from rocmfx.problems.grouped_conv import GroupedConv
from rocmfx.strided import has_channels_last
from rocmfx.targets import Target

_WIDE = 8  # 16-bit elements


def excuse(function: str, problem: Problem, tile: Tile, target: Target) -> str | None:
    """`function` is one of those that a kernel launches for `problem` with `tile`."""
    if function == "_route":
        return "it reads only a few numbers for each tile of a mask"
    if isinstance(problem, GroupedConv):
        return _of_convolution(problem, tile)
    if isinstance(tile, GemmTile) and tile.outputs * tile.depth < _WIDE * target.lanes * tile.warps:
        return "K is so short that a tile has under 128 bits for each lane"
    return None


def _of_convolution(problem: GroupedConv, tile: Tile) -> str | None:
    if isinstance(tile, PlanarTile):
        if problem.x.shape[3] % _WIDE:
            return "rows do not start on 16-byte boundaries"
        return "each tap is one element, and LLVM trims the outer loads to the halo that is used"
    if not has_channels_last(problem.x):
        return "channels are not adjacent, and a tap's window of a row starts at any element"
    if problem.x.shape[1] % _WIDE:
        return "pixels do not start on 16-byte boundaries"
    if isinstance(tile, DepthwiseTile):
        too_few = tile.vector < _WIDE
        return "a lane keeps its channels' filters, and has no room for eight" if too_few else None
    if isinstance(tile, MergedTile):
        too_few = tile.patches < 32
        return "16 patches, which keep the sums small, are 64 bits a lane" if too_few else None
    if problem.group_in < 16:
        return "narrow groups' weights are gathered one by one into a block-diagonal matrix"
    return None
