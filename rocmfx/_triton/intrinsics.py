"""Calling LLVM's intrinsics from a kernel.

Prefer one to inline assembly on AMD: LLVM spaces an instruction from the MFMAs around it only if
it knows what the instruction is.
"""

from typing import Any

import numpy as np

from rocmfx._triton.interpreter import INTRINSICS
from rocmfx._triton.triton_language import tl


@tl.core.builtin
def word_intrinsic(name: tl.constexpr, operands: tl.tuple, _semantic: Any = None) -> tl.tensor:
    """Elementwise, for a pure intrinsic whose operands and result are all 32-bit integers."""
    from rocmfx._triton.interpreter.builder import CpuBuilder, rounded, tile  # needs a new Triton

    symbol = tl.core._unwrap_if_constexpr(name)
    words = [_semantic.cast(_semantic.to_tensor(x), tl.int32) for x in operands]
    if isinstance(_semantic.builder, CpuBuilder):
        arrays = np.broadcast_arrays(*(word.handle.data for word in words))
        return tile(rounded(INTRINSICS[symbol](*arrays), tl.int32))
    overloads = {(tl.int32,) * len(words): (symbol, tl.int32)}
    return tl.core.extern_elementwise("", "", words, overloads, True, _semantic=_semantic)
