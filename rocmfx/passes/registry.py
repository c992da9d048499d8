"""The passes, in the order in which they run."""

from rocmfx.passes import (
    attention,
    experts,
    grouped_conv,
    linear,
    linear_4bit,
    merge_linears,
    mxfp4_quant,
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
    merge_linears.PASS,
    linear.PASS,
]
