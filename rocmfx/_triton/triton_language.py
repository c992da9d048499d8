"""Triton's language, for our kernels. With too old a Triton, each name is a placeholder."""

from rocmfx._triton import OLDEST, VERSION
from rocmfx._triton.absent import ABSENT

if VERSION >= OLDEST:
    import triton
    import triton.language as tl
    from triton.language.extra import cuda, libdevice
else:
    triton = tl = cuda = libdevice = ABSENT

__all__ = ["cuda", "libdevice", "tl", "triton"]
