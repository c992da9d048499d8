"""The passes, in the order in which they run."""

from rocmfx.passes import (
    attention,
    experts,
    grouped_conv,
    linear,
    linear_4bit,
    linear_8bit,
    merge_linears,
    mxfp4_quant,
    quant_8bit,
)
from rocmfx.passes.base import Pass
from rocmfx.passes.experts import router

PASSES: list[Pass] = [
    # Experts come first: others would take an einsum over all of them for one wide layer.
    experts.PASS,
    router.PASS,
    # linear_4bit takes Linear layers from the 16-bit passes, and leaves
    # quantisers behind for mxfp4_quant to fuse.
    linear_4bit.PASS,
    mxfp4_quant.PASS,
    # Attention comes before the Linear passes, which would take its products one by one.
    attention.PASS,
    grouped_conv.PASS,
    # After attention, which gains more by folding a projection of latents, whatever its format.
    linear_8bit.PASS,
    # It takes the quantisers that linear_8bit reads from, or leaves behind.
    quant_8bit.PASS,
    merge_linears.PASS,
    linear.PASS,
]
_OUR_OWN = tuple(PASSES)


def is_extended() -> bool:
    """Whether the list has been changed at run time, as by a user's own pass."""
    return tuple(PASSES) != _OUR_OWN
