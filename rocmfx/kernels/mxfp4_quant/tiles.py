"""Tile sizes of the MXFP4 quantisers."""

from rocmfx.kernels import producing
from rocmfx.kernels.producing import QuantTile
from rocmfx.problems.mxfp4_quant import Mxfp4Quant
from rocmfx.targets import Target


def tiles_for(problem: Mxfp4Quant, target: Target) -> list[QuantTile]:
    return producing.tiles(problem.x.shape[-1], problem.eps is not None, target.lanes)
