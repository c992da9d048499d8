"""A stand-in for AMD's aiter, in plain PyTorch, that keeps its conventions and its refusals.

Where the real library would crash, hang or silently return garbage, this one raises. Importing it
is as intrusive: it opens the GPU, and overwrites one of Dynamo's settings.
"""

import logging

import torch._dynamo

from aiter import jit
from aiter.fused_moe import ActivationType
from aiter.jit import calls
from aiter.ops.gemm import gemm_a16w16_asm, hipb_create_extension, hipb_findallsols, hipb_mm
from aiter.ops.gemm_8bit import (
    AITER_CONFIGS,
    gemm_a8w8,
    gemm_a8w8_blockscale_bpreshuffle_ck,
    gemm_a8w8_bpreshuffle_ck,
    get_CKGEMM_config,
)
from aiter.ops.mha import flash_attn_func, fmha_v3_bwd, mha_bwd

torch._dynamo.config.ignore_logger_methods = (logging.Logger.info, logging.Logger.warning)
jit.log("import")
if torch.cuda.is_available():
    torch.cuda.current_device()
