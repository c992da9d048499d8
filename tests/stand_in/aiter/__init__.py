"""A stand-in for AMD's aiter, in plain PyTorch, that keeps its conventions and its refusals.

Where the real library would crash or silently return garbage, this one raises.
"""

from aiter.ops.gemm import gemm_a16w16_asm, hipb_create_extension, hipb_findallsols, hipb_mm
from aiter.ops.mha import flash_attn_func

calls = []  # the name of each function called, in order
