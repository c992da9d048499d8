"""The op that advances many counters in one launch."""

import torch
from torch import Tensor


def _advance(counters: list[Tensor], amounts: list[int]) -> None:
    with torch.inference_mode():  # in which tensors of either kind may be written to
        torch._foreach_add_(counters, amounts)


# It is opaque because Inductor merges only equal amounts, and only on a GPU.
_LIBRARY = torch.library.Library("rocmfx", "FRAGMENT")
_LIBRARY.define("advance(Tensor(a!)[] counters, int[] amounts) -> ()")
_LIBRARY.impl("advance", _advance, "CompositeExplicitAutograd")
torch.library.register_fake("rocmfx::advance", lambda counters, amounts: None, lib=_LIBRARY)

ADVANCE = torch.ops.rocmfx.advance.default
"""Add its own amount to each counter, in place. All have one dtype and one device."""
