"""The ops that multiply by 8-bit codes, each read into one description: a layer."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from rocmfx import _torch
from rocmfx._torch.coded import OUT_DTYPE
from rocmfx.options import Options
from rocmfx.passes import linear, nodes, quantizing, reading
from rocmfx.passes.base import NearMiss
from rocmfx.passes.linear import Spelling
from rocmfx.passes.linear_8bit import dequantised, operands, spreading
from rocmfx.passes.linear_8bit.dequantised import Dequantised, check_format, is_coded
from rocmfx.passes.linear_8bit.operands import BY_ROW, BY_TENSOR, Input, Scales, blocks_in
from rocmfx.passes.nodes import aten, is_call, operand, value
from rocmfx.problems import HALVES, dtype_name
from rocmfx.problems.quant_8bit import WHOLE

RESULTS = (*HALVES, torch.float32)

_BLOCK = 128
_BY_GROUP, _BY_BLOCK = (1, _BLOCK), (_BLOCK, _BLOCK)
_RECIPES = {0: BY_TENSOR, 1: BY_ROW, 4: _BY_GROUP, 5: _BY_BLOCK}  # F.ScalingType's values
_SCALED_MM_V2 = getattr(getattr(aten, "_scaled_mm_v2", None), "default", None)  # from torch 2.10


@dataclass(frozen=True)
class Layer:
    spelling: Spelling
    x: Input
    weight: Dequantised | Node
    """With the axes of the spelling's. A node holds codes, or is a weight to be quantised."""
    scales: Scales | None
    """The weight's, unless they are part of it."""
    bias: Node | None
    end: Node
    """The last node that the layer computes."""
    reshapes: tuple[Node, ...] = ()
    """Those between the product and `end`."""
    scheme: str | None = None
    """The value of `quantize`, if that is why the layer is in 8 bits."""
    fp8_needed: tuple[torch.dtype, ...] = ()
    int8_rows: int | None = None


def anchors() -> Collection[Any]:
    scaled = aten._scaled_mm.default, _SCALED_MM_V2, _torchao_blocks()
    return *linear.ANCHORS, aten._int_mm.default, OUT_DTYPE, *filter(None, scaled)


def _torchao_blocks() -> Any:
    """None until torchao has defined it."""
    return getattr(getattr(torch.ops.ao, "blockwise_fp8_gemm", None), "default", None)


def read(node: Node, options: Options) -> Layer | None:
    """The product alone. None if it has no 8-bit weight, and is not to be given one."""
    if spelling := linear.read_linear(node, dequantised.is_weight):
        return _linear(spelling, options)
    if is_call(node, aten._int_mm.default):
        return _integers(node, operand(node, 0), operand(node, 1))
    if is_call(node, OUT_DTYPE) and node.args[:2] == (aten.mm.default, torch.int32):
        return _integers(node, operand(node, 2), operand(node, 3))
    if is_call(node, aten._scaled_mm.default, _SCALED_MM_V2):
        return _scaled_mm(node)
    return _by_torchao_blocks(node) if is_call(node, _torchao_blocks()) else None


def _plain(node: Node, x: Node, weight: Node, weight_axes: tuple[int, int] = (1, 0)) -> Spelling:
    axes = tuple(range(value(x).dim()))
    return Spelling(node, x, weight, None, x_axes=axes, weight_axes=weight_axes, result_axes=axes)


def _linear(spelling: Spelling, options: Options) -> Layer | None:
    spelling, resizable = _with_resizable_weight(spelling)
    weight = resizable.source if resizable else dequantised.read(spelling.weight)
    scheme = None if weight else quantizing.scheme_for(spelling, options, "fp8")
    if not (weight or scheme):
        return None
    if (spelling.alpha, spelling.beta) != (1, 1) or not spelling.has_plain_bias:
        raise NearMiss("it is an addmm with alpha, beta or a matrix for a bias")
    if (dtype := value(spelling.node).dtype) not in RESULTS:
        raise NearMiss(f"its result is {dtype_name(dtype)}, not bf16, fp16 or fp32")
    x = Input(spelling.x)
    if weight is None:
        return Layer(spelling, x, spelling.weight, None, spelling.bias, spelling.node, (), scheme)
    if (rank := value(spelling.weight).dim()) != 2:
        raise NearMiss(f"its 8-bit weight has {rank} axes, not 2")
    if spelling.x_axes == tuple(sorted(spelling.x_axes)):
        x = operands.read_input(spelling.x)
    scales = resizable.scales if resizable else None
    return Layer(spelling, x, weight, scales, spelling.bias, spelling.node)


def _with_resizable_weight(spelling: Spelling) -> tuple[Spelling, Input | None]:
    """A weight whose sizes vary is read as an input is, which ties the graph to no size."""
    weight, axes = spelling.weight, spelling.weight_axes
    if len(axes) != 2 or not any(map(_torch.is_symbolic, value(weight).shape)):
        return spelling, None
    if spreading.permutation(weight) == [1, 0]:
        weight, axes = operand(weight), axes[::-1]
    given = operands.read_input(weight)
    if not given.is_coded or given.reshapes or (given.scales and axes != (0, 1)):
        return spelling, None
    return replace(spelling, weight=weight, weight_axes=axes), given


def _integers(node: Node, x: Node, weight: Node) -> Layer:
    spelling, end = _plain(node, x, weight), node
    if shifted := _undone_shift(node):
        x, end = shifted
    given = operands.read_input(x)
    codes = weight if is_coded(weight) else dequantised.read(weight)
    is_scaled = given.scales or (isinstance(codes, Dequantised) and codes.is_scaled)
    source = codes.codes if isinstance(codes, Dequantised) else weight
    if not codes or is_scaled or {value(x).dtype for x in (given.source, source)} != {torch.int8}:
        raise NearMiss("its operands are not both int8")
    return Layer(spelling, given, codes, None, None, end, int8_rows=value(node).shape[0])


def _undone_shift(node: Node) -> tuple[Node, Node] | None:
    """`x` and the last node of `_int_mm(uint8(x + 128), w) - 128 * w.sum(0)`, a CPU's way."""
    unsigned, weight, end = node.args[0], node.args[1], nodes.sole_user(node)
    if not (nodes.is_cast(unsigned) and is_call(end, aten.sub.Tensor, aten.sub_.Tensor)):
        return None
    shifted, excess = operand(unsigned), end.args[1]
    if not (is_call(shifted, aten.add.Tensor) and is_call(excess, aten.mul.Tensor)):
        return None
    wide, sums = shifted.args[0], excess.args[0]
    if not (nodes.is_cast(wide) and is_call(sums, aten.sum.dim_IntList)):
        return None
    is_plain = not (end.kwargs or shifted.kwargs) and end.args[0] is node
    is_undone = shifted.args[1] == excess.args[1] == 128 and sums.args[:2] == (weight, [0])
    dtypes = [value(x).dtype for x in (unsigned, wide, sums, end)]
    is_exact = dtypes == [torch.uint8, *[torch.int32] * 3]
    return (operand(wide), end) if is_plain and is_undone and is_exact else None


def _scaled_mm(node: Node) -> Layer:
    given, x, weight = nodes.arguments(node), operand(node, 0), operand(node, 1)
    for codes in (x, weight):
        check_format(codes)
    if (dtype := value(node).dtype) not in RESULTS or given.get("scale_result") is not None:
        raise NearMiss(f"its result is quantised again, to {dtype_name(dtype)}")
    if list(given.get("contraction_dim") or (1, 0)) != [1, 0]:
        raise NearMiss("it sums over other axes than a matrix product does")
    (rows, depth), width = value(x).shape, value(weight).shape[1]
    of_x = _given_scales(given, "a", rows, depth)
    scales = _given_scales(given, "b", width, depth)
    if of_x.block == _BY_BLOCK:
        raise NearMiss("its input's scales are for blocks of 128 rows, not for each row")
    return Layer(
        _plain(node, x, weight),
        Input(x, scales=of_x),
        weight,
        scales,
        given["bias"],
        node,
        fp8_needed=(value(x).dtype, value(weight).dtype),
    )


def _given_scales(given: dict[str, Any], side: str, count: int, depth: int) -> Scales:
    """Those of side "a" or "b", whose matrix is `[count, depth]` in our order."""
    source, blocks = given[f"scale_{side}"], list(_RECIPES.values())
    if has_recipe := isinstance(source, list | tuple):
        recipe, swizzles = list(given[f"recipe_{side}"]), given[f"swizzle_{side}"]
        if len(recipe) != 1 or recipe[0] not in _RECIPES or any(swizzles):
            raise NearMiss("its scales are microscaled, swizzled or on two levels")
        source, blocks = source[0], [_RECIPES[recipe[0]]]
    if (dtype := value(source).dtype) != torch.float32:
        raise NearMiss(f"its scales are {dtype_name(dtype)}, not fp32")
    for block in blocks:
        shape = [blocks_in(count, block[0]), blocks_in(depth, block[1])]
        # With a recipe, 128 x 128 blocks lie along K first, padded to a multiple of 4.
        is_transposed = block == _BY_BLOCK if has_recipe else side == "b"
        if has_recipe and is_transposed:
            shape[1] = blocks_in(shape[1], 4) * 4
        if block[1] == WHOLE and (has_recipe or block == BY_TENSOR):
            if reading.same([value(source).numel()], shape[:1]):
                return Scales(source, block)
        elif reading.same(value(source).shape, shape[::-1] if is_transposed else shape):
            return Scales(source, block, is_transposed)
    raise NearMiss("its scales are not one for the tensor, each row or each block of 128")


def _by_torchao_blocks(node: Node) -> Layer:
    given = nodes.arguments(node)
    x, weight, size = given["a"], given["b"], nodes.constant(given["block_size"], "block_size")
    for codes in (x, weight):
        check_format(codes)
    groups = blocks_in(value(x).shape[-1], size)
    rows = math.prod(value(x).shape[:-1]), blocks_in(value(weight).shape[0], size)
    counts = [value(given[name]).numel() for name in ("a_s", "b_s")]
    if not reading.same(counts, [each * groups for each in rows]):
        raise NearMiss(f"its scales are not one for each block of {size}")
    return Layer(
        _plain(node, x, weight, weight_axes=(0, 1)),
        Input(x, scales=Scales(given["a_s"], (1, size))),
        weight,
        Scales(given["b_s"], (size, size)),
        None,
        node,
    )
