"""What runs behind the ops `QUANTIZE` and `DEQUANTIZE`, whose schemas are with the problem.

Both ops are composites of plain PyTorch. So they stay whole in the graph that rocmfx reads, and
any that no pass takes falls apart into code that Inductor fuses. Only for real tensors on a GPU
does quantising launch our kernel instead.
"""

import torch
from torch import Tensor

from rocmfx import targets
from rocmfx.kernels.base import why_not_gpu
from rocmfx.kernels.mxfp4_quant import reference, triton_kernel
from rocmfx.kernels.ops import HOMES, LIBRARY
from rocmfx.problems.mxfp4_quant import BLOCK, DEQUANTIZE, QUANTIZE, Mxfp4Quant


def _quantize(x: Tensor, scale_mode: str, shuffle: bool, like_torchao: bool) -> tuple[Tensor, ...]:
    is_real = type(x) in (Tensor, torch.nn.Parameter)
    if not is_real or why_not_gpu(target := targets.of_device(x.device)) or not x.numel():
        codes, scales = reference.quantize(x, scale_mode, like_torchao)
        if shuffle:
            scales = reference.shuffle_scales(scales.unsqueeze(0).flatten(0, -2))
        return codes, scales
    # This is what measuring checks the other kernels against, gfx950's conversion among them.
    target = targets.TARGETS["gfx942"] if target.fp4_conversion else target
    *leading, k = x.shape
    problem = Mxfp4Quant(x, k, x.dtype, scale_mode, shuffle, like_torchao)
    codes, scales = triton_kernel.run(problem, target, ())
    return codes.view(*leading, k // 2), scales if shuffle else scales.view(*leading, k // BLOCK)


LIBRARY.impl(QUANTIZE, _quantize, "CompositeImplicitAutograd")
LIBRARY.impl(DEQUANTIZE, reference.dequantize, "CompositeImplicitAutograd")
HOMES["quantize_mxfp4"] = HOMES["dequantize_mxfp4"] = __name__
