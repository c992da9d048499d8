"""Which Linear layers the `quantize` option applies to."""

from torch.fx import Node

from rocmfx import _torch
from rocmfx._torch import retrace
from rocmfx.options import Options
from rocmfx.passes import nodes
from rocmfx.passes.base import NearMiss
from rocmfx.passes.linear import Spelling
from rocmfx.problems import HALVES
from rocmfx.problems.linear_gradients import BEING_TRAINED, ROUNDS_ITS_INPUT

_WEIGHT_ONLY = {"mxfp4": "mxfp4_w4a16", "fp8": "fp8_w8a16"}


def scheme_for(spelling: Spelling, options: Options, family: str) -> str | None:
    """The option's value, if it starts with `family` and this product's weight is a parameter."""
    if not (options.quantize or "").startswith(family):
        return None
    source, dtype = before_views(spelling.weight), nodes.value(spelling.weight).dtype
    if retrace.is_parameter(source):
        if spelling.trains_weight:
            raise NearMiss(BEING_TRAINED)
        if spelling.trains and options.quantize != _WEIGHT_ONLY[family]:
            raise NearMiss(f'{ROUNDS_ITS_INPUT}: use quantize="{_WEIGHT_ONLY[family]}"')
        if dtype not in HALVES:
            raise NearMiss(f"quantize takes bf16 and fp16 layers, not {dtype}: cast the model")
        return options.quantize
    if retrace.is_static(source):
        raise NearMiss("quantize takes parameters, and this matrix is a buffer")
    if spelling.node.target is nodes.aten.linear.default or _is_of_weights(source):
        raise NearMiss("quantize takes parameters, and this weight is computed or passed in")
    return None


def before_views(node: Node) -> Node:
    while _torch.is_view(node) or nodes.is_cast(node):
        node = nodes.operand(node)
    return node


def _is_of_weights(node: Node, steps: int = 8) -> bool:
    """Whether this is computed, in a few steps, from parameters and buffers alone."""
    operands = _torch.operands_read(node)
    if not (operands and steps):
        return retrace.is_static(node)
    return all(_is_of_weights(operand, steps - 1) for operand in operands)
