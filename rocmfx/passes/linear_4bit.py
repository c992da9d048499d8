"""Linear on 4-bit weights: torchao's, bitsandbytes', our own, and those that `quantize` makes."""

import contextlib
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from rocmfx import _torch
from rocmfx._torch import functions
from rocmfx.options import Options
from rocmfx.passes import code_books, layers_4bit, linear, nodes, quantizing
from rocmfx.passes.base import Match, NearMiss, Pass
from rocmfx.passes.fusions import adapters
from rocmfx.passes.layers_4bit import Layer
from rocmfx.passes.linear import Spelling
from rocmfx.passes.mxfp4_quant import to_mx
from rocmfx.passes.nodes import aten
from rocmfx.problems.linear_4bit import (
    OUR_SCALE_MODE,
    DenseWeight,
    Mxfp4Weight,
)
from rocmfx.problems.mxfp4_quant import BLOCK, DEQUANTIZE, QUANTIZE, SCALE_MODES, why_not_blocks


def _anchors() -> Collection[Any]:
    products = [*filter(None, map(code_books.op, ("gemm_4bit", "gemv_4bit")))]
    return *linear.ANCHORS, *products, *([functions.APPLY] if products else [])


def recognise(node: Node, options: Options) -> Iterator[Match]:
    if first := _layer(node, options):
        yield from layers_4bit.matches(first, _later_layers(first, options))


def _later_layers(first: Layer, options: Options) -> Iterator[Layer]:
    """Those of the same input that the options let share a launch with this one."""
    if not options.merge_linears or nodes.excluding(first.node, options):
        return
    for node in layers_4bit.readers_after(first):
        with contextlib.suppress(NearMiss):  # it is reported at its own anchor
            is_open = node.target is not functions.APPLY and not nodes.excluding(node, options)
            if is_open and (layer := _layer(node, options)):
                yield layer


def _layer(node: Node, options: Options) -> Layer | None:
    if node.target is code_books.op("gemm_4bit"):
        return code_books.layer_of(nodes.arguments(node), node)
    if node.target is functions.APPLY:
        return code_books.in_training(node)
    if node.target is code_books.op("gemv_4bit"):
        raise NearMiss("bitsandbytes is older than 0.50, or has repacked this weight for the CPU")
    if (spelling := linear.read_linear(node)) is None:
        return None
    weight = nodes.value(spelling.weight)
    source = quantizing.before_views(spelling.weight)
    if hasattr(weight, "qdata") and type(weight).__module__.startswith("torchao."):
        return _torchao(spelling, weight)
    if nodes.is_call(source, DEQUANTIZE):
        _check_only_transposed(spelling, source)
        return _dequantised(spelling, source)
    scheme = quantizing.scheme_for(spelling, options, "mxfp4")
    return _quantised(spelling, scheme) if scheme else None


def _check_only_transposed(spelling: Spelling, source: Node) -> None:
    """The product must see the dequantised `[N, K]` values, whatever views and casts it reads."""
    node, is_transposed = spelling.weight, spelling.weight_axes != (0, 1)
    lossless = nodes.value(node).dtype, torch.bfloat16, torch.float32, torch.float64
    while True:
        if nodes.value(node).dim() != 2 or spelling.depth != 1:
            raise NearMiss("its dequantised weight is reshaped or indexed before the product")
        if nodes.value(node).dtype not in lossless:
            raise NearMiss(f"its dequantised weight passes through {nodes.value(node).dtype}")
        if node is source:
            break
        is_transposed ^= _swaps_axes(node)
        node = nodes.operand(node)
    if is_transposed:
        raise NearMiss("its weight's MXFP4 blocks run along N, not along K")


def _swaps_axes(node: Node) -> bool:
    if nodes.is_call(node, aten.t.default, aten.numpy_T.default, aten.mT.default):
        return True
    if nodes.is_call(node, aten.transpose.int):
        first, second = nodes.constant(node.args[1:], "the axes")
        return first % 2 != second % 2
    if nodes.is_call(node, aten.permute.default):
        return nodes.constant(node.args[1], "the axes")[0] % 2 == 1
    if nodes.is_cast(node) or nodes.is_call(node, aten.contiguous.default, aten.detach.default):
        return False
    raise NearMiss("its dequantised weight is reshaped or sliced before the product")


def _spelt(
    spelling: Spelling,
    weight_inputs: Sequence[Node],
    read_weight: Callable[..., Mxfp4Weight | DenseWeight],
    *,
    x: Node | None = None,
    input_scale_mode: str | None = None,
    like_torchao: bool = False,
    required: bool = False,
) -> Layer:
    if (spelling.alpha, spelling.beta) != (1, 1) or not spelling.has_plain_bias:
        raise NearMiss("it is an addmm with alpha, beta or a matrix for a bias")
    biases = () if spelling.bias is None else (spelling.bias,)
    if not all(_torch.is_plain(nodes.value(each)) for each in (spelling.x, *biases)):
        raise NearMiss("its input or bias is not a plain tensor")

    def restore(product: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        if len(weight_inputs) > 1 and spelling.weight_axes != (0, 1):  # codes are always [N, K/2]
            weight = weight.t()
        return spelling.restore(product, x, weight)

    # A weight that something else reads is quantised on every call, as its siblings then would be.
    is_shared = required and nodes.sole_user(quantizing.before_views(spelling.weight)) is None
    return Layer(
        spelling.node,
        x or spelling.x,
        tuple(weight_inputs),
        spelling.bias,
        read_weight,
        spelling.rows,
        restore,
        kind=(required, is_shared, adapters.is_down(spelling)) if spelling.keeps_rows else None,
        input_scale_mode=input_scale_mode,
        like_torchao=like_torchao,
        required=required,
    )


def _quantised(spelling: Spelling, scheme: str) -> Layer:
    if reason := why_not_blocks(nodes.value(spelling.x).shape[spelling.x_axes[-1]]):
        raise NearMiss(reason)
    return _spelt(
        spelling,
        [spelling.weight],
        lambda weight: DenseWeight(spelling.matrix(weight)),
        input_scale_mode=OUR_SCALE_MODE if scheme == "mxfp4_w4a4" else None,
        required=True,
    )


def _dequantised(spelling: Spelling, weight: Node) -> Layer:
    """`linear(x, dequantize_mxfp4(...))`, which is W4A4 if x is such a round trip too."""
    parts = nodes.operand(weight, 0), nodes.operand(weight, 1)
    is_along_k = spelling.x_axes[-1] == len(spelling.x_axes) - 1
    if not (is_along_k and (call := _round_trip(spelling.x))):
        return _spelt(spelling, parts, Mxfp4Weight)
    return _spelt(spelling, parts, Mxfp4Weight, x=call["x"], input_scale_mode=call["scale_mode"])


def _round_trip(node: Node) -> dict[str, Any] | None:
    """The arguments of the quantisation that this node undoes, if that keeps shape and dtype."""
    if not nodes.is_call(node, DEQUANTIZE):
        return None
    codes, scales = nodes.operand(node, 0), nodes.operand(node, 1)
    if not all(nodes.is_call(each, operator.getitem) for each in (codes, scales)):
        return None
    call = nodes.operand(codes)
    if not nodes.is_call(call, QUANTIZE) or (codes.args, scales.args) != ((call, 0), (call, 1)):
        return None
    given = nodes.arguments(call)
    is_alike = nodes.value(given["x"]).dtype == nodes.value(node).dtype
    return given if is_alike and not given["shuffle"] and not given["like_torchao"] else None


def _torchao(spelling: Spelling, weight: Any) -> Layer:
    if type(weight).__name__ != "MXTensor":
        raise NearMiss(f"its weight is a torchao {type(weight).__name__}, not an MXTensor")
    try:
        inputs = weight.act_quant_kwargs
        formats = {"weight": weight, "input": inputs}
        for name, each in formats.items():
            if (each.elem_dtype, each.block_size) != (torch.float4_e2m1fn_x2, BLOCK):
                raise NearMiss(
                    f"its {name} is {each.elem_dtype} in blocks of {each.block_size}, not MXFP4"
                )
        mode, swizzled = inputs.scaling_mode.name.lower(), bool(weight.is_swizzled_scales)
        uses_scaled_mm = weight.kernel_preference.name == "AUTO"
    except AttributeError as error:
        raise NearMiss(f"this version of torchao is not recognised ({error})") from error
    if mode not in SCALE_MODES:
        raise NearMiss(f"its input's scale mode is {mode.upper()}, not FLOOR, RCEIL or EVEN")
    if reason := to_mx.why_unrecognised(mode):
        raise NearMiss(reason)
    if weight.qdata.stride(spelling.weight_axes[-1]) != 1:
        raise NearMiss("its weight's MXFP4 blocks run along N, not along K")

    def read(weight: Tensor) -> Mxfp4Weight:
        codes, scales = (_torch.inner_tensor(weight, name) for name in ("qdata", "scale"))
        scales = spelling.matrix(scales.view(torch.uint8))
        return Mxfp4Weight(
            spelling.matrix(codes), scales.flatten() if swizzled else scales, swizzled
        )

    # Where torchao's own product cannot run, there is no original to fall back on or to time.
    required = uses_scaled_mm and not _torch.scaled_mm_takes_mxfp4(weight.device)
    return _spelt(
        spelling,
        [spelling.weight],
        read,
        input_scale_mode=mode,
        like_torchao=True,
        required=required,
    )


PASS = Pass("linear_4bit", nodes.Late(_anchors), recognise)
