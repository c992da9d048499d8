"""Gluon, for our kernels. With too old a Triton, each name is a placeholder."""

from rocmfx._triton import OLDEST_GLUON, VERSION
from rocmfx._triton.absent import ABSENT

if VERSION >= OLDEST_GLUON:
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language.amd import cdna3, cdna4, gfx1250, rdna3, rdna4
    from triton.experimental.gluon.language.nvidia import ampere, hopper
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
else:
    gluon = gl = cdna3 = cdna4 = gfx1250 = rdna3 = rdna4 = ampere = hopper = ABSENT
    TensorDescriptor = type("TensorDescriptor", (), {})  # for subclasses and `isinstance`

async_copy, mbarrier, tma, tdm = ampere.async_copy, hopper.mbarrier, hopper.tma, gfx1250.tdm

__all__ = [
    "TensorDescriptor",
    "ampere",
    "async_copy",
    "cdna3",
    "cdna4",
    "gfx1250",
    "gl",
    "gluon",
    "hopper",
    "mbarrier",
    "rdna3",
    "rdna4",
    "tdm",
    "tma",
]
