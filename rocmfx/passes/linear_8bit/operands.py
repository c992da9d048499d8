"""The two matrices of an 8-bit product, and their scales, as nodes of the graph."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torch.fx import Node

from rocmfx import _torch
from rocmfx.passes import nodes, reading
from rocmfx.passes.linear_8bit.dequantised import check_format, constant_scale, is_coded
from rocmfx.passes.linear_8bit.spreading import EXPANDS, RESHAPES, SLICES, WIDE
from rocmfx.passes.nodes import aten, is_call, operand, value
from rocmfx.passes.reading import Inputs, Values
from rocmfx.problems.linear_8bit import Weight8bit
from rocmfx.problems.quant_8bit import WHOLE

BY_TENSOR, BY_ROW = (WHOLE, WHOLE), (1, WHOLE)


@dataclass(frozen=True)
class Scales:
    """Those of a matrix `[rows, K]`. A tensor holds them row after row, in any shape."""

    source: Node | float
    block: tuple[int, int] = BY_TENSOR
    is_transposed: bool = False
    """It is a matrix that holds them column after column instead, perhaps with padding below."""

    def reader(self, inputs: Inputs) -> Callable[[Tensor, Values], Weight8bit]:
        """The function takes the codes, and the values of the match's inputs."""
        source, block, is_transposed = self.source, self.block, self.is_transposed
        if not isinstance(source, Node):
            return lambda codes, values: Weight8bit(codes, constant_scale(source, codes), block)
        read = inputs.read(source)

        def scaled(codes: Tensor, values: Values) -> Weight8bit:
            rows, columns = map(blocks_in, codes.shape, block)
            scales = read(values)[:columns].T if is_transposed else read(values)
            return Weight8bit(codes, scales.reshape(rows, columns), block)

        return scaled


@dataclass(frozen=True)
class Input:
    """A product's input: `source`, reshaped. It may be codes that the graph goes on to widen."""

    source: Node
    reshapes: tuple[Node, ...] = ()
    scales: Scales | None = None

    @property
    def is_coded(self) -> bool:
        return is_coded(self.source)


def blocks_in(size: int, block: int) -> int:
    return size if block == 1 else 1 if block == WHOLE else (size + block - 1) // block


def read_input(x: Node) -> Input:
    """Its codes, if it is made from some with a scale for the tensor, each row or each block."""
    source, after = before_reshapes(x)
    if is_coded(source):
        check_format(source)
        return Input(source, after)
    if not (is_call(source, aten.mul.Tensor) and value(source).dtype in WIDE):
        return Input(x)
    for left, right in (source.args, source.args[::-1]):
        if not (isinstance(left, Node) and isinstance(value(left), Tensor)):
            continue
        codes, before = before_reshapes(left)
        if is_coded(codes) and reading.same(value(left).shape, value(source).shape):
            check_format(codes)
            if scales := _scales_of_input(right, source, value(x).shape[-1]):
                return Input(codes, (*before, *after), scales)
    return Input(x)


def before_reshapes(node: Node) -> tuple[Node, tuple[Node, ...]]:
    """The node before the reshapes and the casts to wide floats, and those reshapes in order."""
    reshapes: tuple[Node, ...] = ()
    while is_call(node, *RESHAPES, *nodes.COPIES) or is_widening(node):
        reshapes = (node, *reshapes) if is_call(node, *RESHAPES) else reshapes
        node = operand(node)
    return node, reshapes


def is_widening(node: Node) -> bool:
    """A cast that makes wide floats of codes, or of other wide floats."""
    if not (nodes.is_cast(node) and value(node).dtype in WIDE):
        return False
    return is_coded(operand(node)) or value(operand(node)).dtype in WIDE


def for_whole_matrix(factor: object) -> Scales | None:
    """For a number, or a tensor of one float. None for a number that may change."""
    if reading.varies(factor):
        return None
    if not (isinstance(factor, Node) and isinstance(value(factor), Tensor)):
        return Scales(float(nodes.constant(factor, "a scale")))
    return held_in(factor, BY_TENSOR) if reading.is_one(value(factor).numel()) else None


def held_in(node: Node, block: tuple[int, int]) -> Scales | None:
    """The node's own elements as scales, if they are wide floats."""
    source = before_reshapes(node)[0]
    if source.op != "placeholder":  # a quantiser's scales are those after its last cast
        source = node
        while is_call(source, *RESHAPES):
            source = operand(source)
    return Scales(source, block) if value(source).dtype in WIDE else None


def _scales_of_input(factor: object, product: Node, depth: int) -> Scales | None:
    if not isinstance(factor, Node) or not isinstance(value(factor), Tensor):
        return for_whole_matrix(factor)
    shape = value(product).shape
    if reading.is_one(value(factor).numel()):
        return for_whole_matrix(factor)
    if reading.same(value(factor).shape, shape):
        factor = before_reshapes(factor)[0]
        if scales := _repeated(factor, depth):
            return scales
        if not is_call(factor, *EXPANDS):
            return None
        factor, shape = operand(factor), value(factor).shape
    if not reading.same(value(factor).shape, (*shape[:-1], 1)):
        return None
    if reading.same(shape[-1:], [depth]):
        return held_in(factor, BY_ROW)
    size = _torch.guarded(shape[-1])
    return held_in(factor, (1, size)) if depth % size == 0 else None


def _repeated(factor: Node, depth: int) -> Scales | None:
    """Scales that are repeated along each row, and cut to its length."""
    if not reading.same(value(factor).shape[-1:], [depth]):
        return None
    if is_call(factor, *SLICES):
        given, last = nodes.arguments(factor), value(factor).dim() - 1
        if given["start"] not in (0, None) or given.get("step", 1) != 1:
            return None
        factor = operand(factor) if given["dim"] in (-1, last) else factor
    if not is_call(factor, aten.repeat_interleave.self_int):
        return None
    given = nodes.arguments(factor)
    size, scales = nodes.constant(given["repeats"], "repeats"), operand(factor)
    is_along_k = given["dim"] in (-1, value(scales).dim() - 1)
    is_enough = is_along_k and reading.same(value(scales).shape[-1:], [blocks_in(depth, size)])
    return held_in(scales, (1, size)) if is_enough else None
