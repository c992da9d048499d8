"""What follows an 8-bit product and belongs to its layer: scales, a bias, casts and reshapes."""

from dataclasses import replace

from torch import Tensor
from torch.fx import Node

from rocmfx import _torch
from rocmfx.passes import nodes, reading
from rocmfx.passes.base import NearMiss
from rocmfx.passes.linear_8bit import operands
from rocmfx.passes.linear_8bit.dequantised import Dequantised
from rocmfx.passes.linear_8bit.operands import BY_ROW, BY_TENSOR, Scales
from rocmfx.passes.linear_8bit.products import RESULTS, Layer
from rocmfx.passes.linear_8bit.spreading import EXPANDS, RESHAPES, WIDE
from rocmfx.passes.nodes import aten, is_call, operand, value


def whole(product: Layer) -> Layer:
    """The layer, as far as it goes. A last cast that widens is left out, so it rounds as before."""
    axes = product.spelling.result_axes
    is_matrix = axes == tuple(sorted(axes)) and value(product.spelling.weight).dim() == 2
    best = layer = product
    while is_matrix and (user := nodes.sole_user(layer.end)) and (longer := _step(layer, user)):
        if _is_write_between(layer.end, user):  # it could change what the product has read
            break
        layer, old, new = longer, value(best.end).dtype, value(user).dtype
        only_moves = nodes.is_cast(user) or is_call(user, *RESHAPES)
        if new in RESULTS and not (only_moves and old in RESULTS and new.itemsize > old.itemsize):
            best = layer
    if value(best.end).dtype not in RESULTS:
        raise NearMiss("its integer sums are not scaled to bf16, fp16 or fp32 alone")
    return best


def _is_write_between(first: Node, last: Node) -> bool:
    while (first := first.next) is not last:
        if _torch.operands_written(first):
            return True
    return False


def _step(layer: Layer, user: Node) -> Layer | None:
    result, last = user.meta.get("val"), value(layer.end)
    if not isinstance(result, Tensor) or not reading.same(result.shape[-1:], last.shape[-1:]):
        return None
    if is_call(user, *RESHAPES) and user.args[0] is layer.end:
        return replace(layer, end=user, reshapes=(*layer.reshapes, user))
    if result.dtype not in RESULTS or not reading.same(result.shape, last.shape):
        return None
    if nodes.is_cast(user) and user.args[0] is layer.end:
        return replace(layer, end=user)
    if layer.bias is not None or len(user.args) != 2 or user.kwargs or user.args[0] is user.args[1]:
        return None
    is_first = user.args[0] is layer.end
    other, longer = user.args[is_first], replace(layer, end=user)
    if is_call(user, aten.add.Tensor, is_first and aten.add_.Tensor) and _is_bias(other, result):
        return replace(longer, bias=other)  # type: ignore[arg-type]
    if is_call(user, *reading.MULTIPLIES) and (is_first or user.target is aten.mul.Tensor):
        return _scaled(longer, other)
    return None


def _is_bias(term: object, result: Tensor) -> bool:
    if not (isinstance(term, Node) and isinstance(bias := value(term), Tensor)):
        return False
    return bias.dtype in RESULTS and reading.same(bias.shape, result.shape[-1:])


def _scaled(layer: Layer, factor: object) -> Layer | None:
    """The layer with `factor` as the scales of an operand that has none yet."""
    while is_call(factor, *EXPANDS):
        factor = operand(factor)
    if isinstance(factor, Node) and isinstance(tensor := value(factor), Tensor):
        *rows, width = (result := value(layer.end)).shape
        if tensor.dtype not in WIDE or tensor.device != result.device:
            return None
        if not reading.is_one(tensor.numel()):
            if reading.same([tensor.numel(), *tensor.shape[-1:]], [width, width]):
                return _with_weight_scales(layer, operands.held_in(factor, BY_ROW))
            if reading.same(tensor.shape, [*rows, 1]):
                return _with_input_scales(layer, operands.held_in(factor, BY_ROW))
            if not is_call(factor, aten.mul.Tensor):
                return None
            half = _scaled(layer, factor.args[0])
            return half and _scaled(half, factor.args[1])
    scales = operands.for_whole_matrix(factor)
    return _with_input_scales(layer, scales) or _with_weight_scales(layer, scales)


def _with_input_scales(layer: Layer, scales: Scales | None) -> Layer | None:
    if scales is None or not layer.x.is_coded:
        return None
    scaled, earlier = replace(layer, x=replace(layer.x, scales=scales)), layer.x.scales
    if earlier is None:
        return scaled
    # One number serves either operand, so it can make room.
    is_movable = earlier.block == BY_TENSOR != scales.block
    return _with_weight_scales(scaled, earlier) if is_movable else None


def _with_weight_scales(layer: Layer, scales: Scales | None) -> Layer | None:
    is_scaled = isinstance(layer.weight, Dequantised) and layer.weight.is_scaled
    if scales is None or is_scaled or layer.scales or layer.scheme:
        return None
    return replace(layer, scales=scales)
