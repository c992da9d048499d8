"""Linear on 4-bit weights: torchao's, bitsandbytes', our own, and those that `quantize` makes."""

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from rocmfx import _torch
from rocmfx._torch import functions
from rocmfx.options import Options
from rocmfx.passes import code_books, linear, nodes, quantizing
from rocmfx.passes.base import Match, NearMiss, Pass
from rocmfx.passes.linear import Spelling
from rocmfx.passes.mxfp4_quant import to_mx
from rocmfx.passes.nodes import aten
from rocmfx.problems.linear_4bit import (
    OUR_SCALE_MODE,
    DenseWeight,
    Linear4bit,
    Mxfp4Weight,
)
from rocmfx.problems.mxfp4_quant import BLOCK, DEQUANTIZE, QUANTIZE, SCALE_MODES, why_not_blocks


def _anchors() -> Collection[Any]:
    products = [*filter(None, map(code_books.op, ("gemm_4bit", "gemv_4bit")))]
    return *linear.ANCHORS, *products, *([functions.APPLY] if products else [])


def recognise(node: Node, options: Options) -> Iterator[Match]:
    if node.target is code_books.op("gemm_4bit"):
        yield code_books.match_of(nodes.arguments(node), node)
    elif node.target is functions.APPLY:
        yield from code_books.in_training(node)
    elif node.target is code_books.op("gemv_4bit"):
        raise NearMiss("bitsandbytes is older than 0.50, or has repacked this weight for the CPU")
    elif spelling := linear.read_linear(node):
        weight = nodes.value(spelling.weight)
        source = quantizing.before_views(spelling.weight)
        if hasattr(weight, "qdata") and type(weight).__module__.startswith("torchao."):
            yield _torchao(spelling, weight)
        elif nodes.is_call(source, DEQUANTIZE):
            _check_only_transposed(spelling, source)
            yield _dequantised(spelling, source)
        elif scheme := quantizing.scheme_for(spelling, options, "mxfp4"):
            yield _quantised(spelling, scheme)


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


def _match(
    spelling: Spelling,
    weight_inputs: Sequence[Node],
    read_weight: Callable[..., Mxfp4Weight | DenseWeight],
    *,
    x: Node | None = None,
    input_scale_mode: str | None = None,
    like_torchao: bool = False,
    required: bool = False,
) -> Match:
    if (spelling.alpha, spelling.beta) != (1, 1) or not spelling.has_plain_bias:
        raise NearMiss("it is an addmm with alpha, beta or a matrix for a bias")
    biases = () if spelling.bias is None else (spelling.bias,)
    if not all(_torch.is_plain(nodes.value(each)) for each in (spelling.x, *biases)):
        raise NearMiss("its input or bias is not a plain tensor")

    def describe(x: Tensor, *rest: Tensor) -> Linear4bit:
        weight, bias = read_weight(*rest[: len(weight_inputs)]), rest[-1] if biases else None
        return Linear4bit(spelling.rows(x), weight, bias, input_scale_mode, like_torchao)

    def finish(
        results: tuple[Tensor, ...], x: Tensor, weight: Tensor, *rest: Tensor
    ) -> tuple[Tensor]:
        if len(weight_inputs) > 1 and spelling.weight_axes != (0, 1):  # codes are always [N, K/2]
            weight = weight.t()
        return (spelling.restore(results[0], x, weight),)

    inputs = x or spelling.x, *weight_inputs, *biases
    return Match(inputs, (spelling.node,), describe, finish, required=required)


def _quantised(spelling: Spelling, scheme: str) -> Match:
    if reason := why_not_blocks(nodes.value(spelling.x).shape[spelling.x_axes[-1]]):
        raise NearMiss(reason)
    return _match(
        spelling,
        [spelling.weight],
        lambda weight: DenseWeight(spelling.matrix(weight)),
        input_scale_mode=OUR_SCALE_MODE if scheme == "mxfp4_w4a4" else None,
        required=True,
    )


def _dequantised(spelling: Spelling, weight: Node) -> Match:
    """`linear(x, dequantize_mxfp4(...))`, which is W4A4 if x is such a round trip too."""
    parts = nodes.operand(weight, 0), nodes.operand(weight, 1)
    is_along_k = spelling.x_axes[-1] == len(spelling.x_axes) - 1
    if not (is_along_k and (call := _round_trip(spelling.x))):
        return _match(spelling, parts, Mxfp4Weight)
    return _match(spelling, parts, Mxfp4Weight, x=call["x"], input_scale_mode=call["scale_mode"])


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


def _torchao(spelling: Spelling, weight: Any) -> Match:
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
    return _match(
        spelling,
        [spelling.weight],
        read,
        input_scale_mode=mode,
        like_torchao=True,
        required=required,
    )


PASS = Pass("linear_4bit", nodes.Late(_anchors), recognise)
