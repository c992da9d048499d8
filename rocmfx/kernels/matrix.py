"""Naming a target's matrix instruction in Gluon."""

from typing import Any

from rocmfx import _triton
from rocmfx._triton.gluon_language import ampere, cdna3, gfx1250, gl, gluon, rdna3, rdna4
from rocmfx.targets import Target


def wmma_layout(target: Target, transposed: bool, waves: list[int]) -> Any:
    """The layout of WMMA's sums, with this many waves along each axis."""
    version, shape, rank = target.matrix_version, [16, 16, target.matrix_depth], len(waves)
    if _triton.VERSION < (3, 7):
        return gl.amd.AMDWMMALayout(version, transposed, waves, instr_shape=shape)
    bases = [  # one for each bit of a wave's number
        [1 << bit if other == axis else 0 for other in range(rank)]
        for axis in reversed(range(rank))
        for bit in range(waves[axis].bit_length() - 1)
    ]
    return gl.amd.AMDWMMALayout(version, transposed, bases, instr_shape=shape, rank=rank)


def wmma_width(target: Target) -> int:
    """The neighbours along K that a lane gives to WMMA. On RDNA 3, each half wave gives all 16."""
    return 16 if target.matrix_version == 1 else 8


@gluon.jit
def product(
    a: gl.tensor, b: gl.tensor, acc: gl.tensor, UNIT: gl.constexpr, VERSION: gl.constexpr
) -> gl.tensor:
    """`acc + a @ b`. UNIT and VERSION are a target's `matrix_unit` and `matrix_version`."""
    if UNIT == "mma":
        acc = ampere.mma_v2(a, b, acc)
    elif UNIT == "mfma":
        acc = cdna3.mfma(a, b, acc)
    elif VERSION == 1:
        acc = rdna3.wmma(a, b, acc)
    elif VERSION == 2:
        acc = rdna4.wmma(a, b, acc)
    else:
        acc = gfx1250.wmma(a, b, acc)
    return acc
