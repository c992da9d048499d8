"""A weight that the graph makes from 8-bit codes, by a cast and perhaps a scale."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Node

from rocmfx import _torch
from rocmfx.passes import nodes, reading
from rocmfx.passes.base import NearMiss
from rocmfx.passes.linear_8bit import spreading
from rocmfx.passes.linear_8bit.spreading import Run, Spread
from rocmfx.passes.nodes import aten, is_call, operand, value
from rocmfx.passes.quantizing import before_views
from rocmfx.passes.reading import Inputs, Values
from rocmfx.problems import dtype_name
from rocmfx.problems.linear_8bit import FORMATS, Weight8bit
from rocmfx.problems.quant_8bit import WHOLE

_PADS = (aten.pad.default, aten.constant_pad_nd.default)
_SHIFTS = (aten.sub.Tensor, aten.sub_.Tensor, aten.add.Tensor, aten.add_.Tensor)
_MOST_STEPS = 4  # of arithmetic between codes and a weight that is worth a reason


@dataclass(frozen=True)
class Dequantised:
    """Its tensors have the axes of the node that was read, whatever the graph did on the way."""

    codes: Node
    code_runs: list[Run]
    shape: tuple[int, ...]
    scales: Node | float = 1.0
    scale_runs: list[Run] | None = None
    """None for a number."""
    divides: bool = False

    @property
    def is_scaled(self) -> bool:
        return self.scale_runs is not None or self.scales != 1

    @property
    def block(self) -> tuple[int, int]:
        if self.scale_runs is None:
            return WHOLE, WHOLE
        pairs = zip(self.scale_runs[-2:], self.shape[-2:])
        rows, columns = (WHOLE if run.repeats >= size else run.repeats for run, size in pairs)
        return rows, columns

    def reader(self, inputs: Inputs) -> Callable[[Values], Weight8bit]:
        """Add its nodes to a match's inputs. The function takes the values of those."""
        read_codes, number, runs = inputs.read(self.codes), self.scales, self.scale_runs
        read_scales = inputs.read(number) if isinstance(number, Node) else None
        code_runs, shape, block, divides = self.code_runs, self.shape, self.block, self.divides

        def weight(values: Values) -> Weight8bit:
            codes = spreading.arranged(read_codes(values), code_runs, shape)
            if read_scales and runs:
                scales = spreading.arranged(read_scales(values), runs, shape)
                scales = scales.float().reciprocal() if divides else scales
            else:
                scales = constant_scale(number, codes)  # type: ignore[arg-type]
            if len(shape) > 2:
                scales = scales.expand(*shape[:-2], -1, -1)
            return Weight8bit(codes, scales, block)

        return weight


def constant_scale(number: float, codes: Tensor) -> Tensor:
    return torch.full([1] * codes.dim(), number, dtype=torch.float32, device=codes.device)


def is_coded(node: object) -> bool:
    """Whether the node's tensor is FP8 or INT8, of any kind."""
    tensor = node.meta.get("val") if isinstance(node, Node) else None
    if not isinstance(tensor, Tensor) or tensor.element_size() != 1:
        return False
    return tensor.dtype in (*FORMATS, torch.float8_e5m2fnuz)


def check_format(codes: Node) -> None:
    if (dtype := value(codes).dtype) not in FORMATS:
        raise NearMiss(f"its codes are {dtype_name(dtype)}, not e4m3fn, e4m3fnuz, e5m2 or int8")


def is_weight(node: Node) -> bool:
    """Whether this is a parameter or buffer, or is made from one that holds codes."""
    return nodes.is_weight(node) or nodes.is_weight(_codes_behind(node, _MOST_STEPS) or node)


def read(node: Node) -> Dequantised | None:
    """For a tensor of two or more axes. None if it is not made from 8-bit codes."""
    if is_coded(node) or not (codes := _codes_behind(node, _MOST_STEPS)):
        return None
    if not value(node).numel():
        raise NearMiss("its weight is empty")
    if _has_free_size(node) and not (is_weight(node) and _has_free_size(before_views(codes))):
        raise NearMiss("its 8-bit matrix may change size: use a whole buffer, or dynamic=False")
    source, after = spreading.origin(node)
    if is_coded(source):
        return _unscaled(spreading.followed(Spread.of(source), after))
    if is_call(source, *reading.MULTIPLIES, *reading.DIVIDES):
        return _scaled(source, after)
    raise _too_much(source)


def _has_free_size(node: Node) -> bool:
    return any(map(_torch.is_symbolic, value(node).shape))


def _scaled(product: Node, after: list[Node]) -> Dequantised:
    divides, (left, right) = product.target in reading.DIVIDES, product.args[:2]
    if not (divides or _codes_behind(left, _MOST_STEPS)):
        left, right = right, left
    assert isinstance(left, Node)

    def spread_of(factor: Node) -> Spread | None:
        source, before = spreading.origin(factor)
        spread = spreading.followed(Spread.of(source), before)
        return spreading.followed(spread and spread.broadcast(Spread.of(product).shape), after)

    if not _is_codes_or_padded(source := spreading.origin(left)[0]):
        raise _too_much(source)
    if value(product).dtype not in spreading.WIDE:
        raise NearMiss(f"its codes are scaled in {dtype_name(value(product).dtype)}")
    plain = _unscaled(spread_of(left))
    if reading.varies(right):
        raise NearMiss("its scale is a number that may change: make it a tensor")
    if not (isinstance(right, Node) and isinstance(value(right), Tensor)):
        number = reading.multiplier(product, left)
        if number is None:
            raise NearMiss("its scale is zero or not finite")
        return replace(plain, scales=number)
    scales = spread_of(right)
    runs = scales and scales.runs()
    if not (scales and runs) or any(x.count > 1 and x.repeats > 1 for x in runs[:-2]):
        raise NearMiss("its scales are not one for the tensor, each row or each block")
    if (dtype := value(scales.source).dtype) not in spreading.WIDE:
        raise NearMiss(f"its scales are {dtype_name(dtype)}, not fp32, bf16 or fp16")
    return replace(plain, scales=scales.source, scale_runs=runs, divides=divides)


def _unscaled(codes: Spread | None) -> Dequantised:
    runs = codes and codes.runs()
    if not (codes and runs) or any(run.repeats > 1 for run in runs):
        raise NearMiss("its codes are reordered or repeated on the way to the product")
    if not is_call(codes.source, *_PADS):
        check_format(codes.source)
        return Dequantised(codes.source, runs, codes.shape)
    # Ragged blocks may be padded for the scaling, and cut back after it.
    source, before = spreading.origin(operand(codes.source))
    padded, inner = (
        Spread.of(codes.source).runs(),
        _unscaled(spreading.followed(Spread.of(source), before)),
    )
    if padded is None or sorted(padded) != sorted(runs):
        raise NearMiss("its codes are reordered or repeated on the way to the product")
    order = [padded.index(run) for run in runs]
    if any(size > inner.shape[axis] for size, axis in zip(codes.shape, order)):
        raise NearMiss("the padding of its codes takes part in the product")
    return Dequantised(inner.codes, [inner.code_runs[axis] for axis in order], codes.shape)


def _is_codes_or_padded(node: Node) -> bool:
    if not is_call(node, *_PADS):
        return is_coded(node)
    widths = nodes.constant(node.args[1], "the padding")
    return not any(widths[::2]) and is_coded(spreading.origin(operand(node))[0])


def _codes_behind(node: object, steps: int) -> Node | None:
    if not (isinstance(node, Node) and isinstance(node.meta.get("val"), Tensor)):
        return None
    while not is_coded(node) and (spreading.moves(node) or _torch.is_view(node)):
        node = operand(node)
    if is_coded(node):
        return node
    is_step = _torch.is_elementwise(node) or is_call(node, *_PADS) or reading.is_piece(node)
    if reading.is_piece(node):
        node = operand(node)
    found = (_codes_behind(x, steps - 1) for x in (node.args if is_step and steps else ()))
    return next(filter(None, found), None)


def _too_much(step: Node) -> NearMiss:
    if is_call(step, *_SHIFTS):
        return NearMiss("its weight has a zero point, or another term beside its scaled codes")
    return NearMiss(f"its weight passes through {nodes.name_of(step)} after it is decoded")
