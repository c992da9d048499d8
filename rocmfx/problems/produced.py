"""What produces a quantiser's input, and is computed in the quantiser's own kernel."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from rocmfx.problems import Problem

DTYPES = (torch.float16, torch.bfloat16, torch.float32)


@dataclass(frozen=True, eq=False)
class Produced(Problem):
    """The `value` to quantise, which is computed in fp32 and rounded where the graph rounded it:

        total = round(x + residual, total_dtype)
        inner = round(activation(total), or rms_norm(total, eps), inner_dtype)
        value = round(inner * (factor + factor_offset), the quantiser's dtype)

    The results are codes and scales, then `total` and `value` if they are kept. Those two are
    contiguous and have the shape of `x`.
    """

    x: Tensor
    """Any strides. The last dimension is the one that a norm spans."""
    _: KW_ONLY
    residual: Tensor | None = None
    total_dtype: torch.dtype = torch.float32
    activation: str = "none"
    eps: float | None = None
    """None where there is no norm."""
    inner_dtype: torch.dtype = torch.float32
    factor: Tensor | None = None
    """A norm's weight `[K]`, or else a gate in the shape of `x`."""
    factor_offset: float = 0.0
    keep_total: torch.dtype | None = None
    """With `keep_value`, the dtype in which to write it, if it is wanted."""
    keep_value: torch.dtype | None = None

    @property
    def is_fused(self) -> bool:
        steps = self.residual, self.eps, self.factor
        return self.activation != "none" or any(step is not None for step in steps)
