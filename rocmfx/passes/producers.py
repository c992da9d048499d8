"""What produces a quantiser's input, as far back as one kernel can take it."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.fx import Node

from rocmfx import _torch
from rocmfx.passes import nodes
from rocmfx.passes.nodes import COPIES, RESHAPES, aten, is_call, operand, value
from rocmfx.passes.reading import Inputs, Values, same
from rocmfx.problems.mxfp4_quant import QUANTIZE
from rocmfx.problems.produced import DTYPES

_ACTIVATIONS = ("silu", "gelu", "gelu_tanh")


@dataclass(frozen=True)
class Steps:
    """The constants of a `Produced` problem, and the dtype of its value."""

    dtype: torch.dtype
    total_dtype: torch.dtype = torch.float32
    activation: str = "none"
    eps: float | None = None
    inner_dtype: torch.dtype = torch.float32
    factor_offset: float = 0.0


@dataclass(frozen=True)
class Producer:
    x: Node
    steps: Steps
    residual: Node | None = None
    factor: Node | None = None
    total: Node | None = None
    """With `value`, the intermediates that something else reads, for the kernel to write."""
    value: Node | None = None
    centred: bool = False
    """The norm is a LayerNorm."""
    shift: Node | None = None
    """What is added to a norm, once its product with `factor` is rounded to `product_dtype`."""
    product_dtype: torch.dtype = torch.float32

    @property
    def is_fused(self) -> bool:
        return self.steps.eps is not None or self.steps.activation != "none"

    @property
    def is_basic(self) -> bool:
        """Whether `Produced` can describe it without more fields."""
        is_weight = self.steps.eps is None or self.factor is None or value(self.factor).dim() == 1
        return is_weight and not self.centred and self.shift is None

    @property
    def operands(self) -> dict[str, Node]:
        named = {name: getattr(self, name) for name in ("x", "residual", "factor", "shift")}
        return {name: node for name, node in named.items() if node is not None}

    @property
    def kept(self) -> list[Node]:
        return [node for node in (self.total, self.value) if node is not None]

    def constants(self) -> dict[str, Any]:
        """Those that a `Produced` problem has, by name."""
        wanted = {"keep_total": self.total, "keep_value": self.value}
        return asdict(self.steps) | {name: x and value(x).dtype for name, x in wanted.items()}


@dataclass(frozen=True)
class _Rounding:
    """A run of casts, which does no more to `source` than round it once, to `dtype`."""

    source: Node
    dtype: torch.dtype
    rounded: Node
    """The first node that holds the rounded values."""


@dataclass(frozen=True)
class _Norm:
    x: Node
    eps: float
    weight: Node | None = None
    bias: Node | None = None
    centred: bool = False


def read(x: Node, quantiser: Collection[Node], block: int) -> Iterator[Producer]:
    """What produces `x`, largest first. The last is `x` itself.

    `quantiser` is all the nodes that do the quantising, and `block` elements share a scale.
    """
    last = _rounding(x, block)
    if _is_first_quantiser(quantiser, last.rounded):
        for producer in _fusions(last.source, Steps(last.dtype)):
            if complete := _with_other_users(replace(producer, value=last.rounded), x, quantiser):
                yield complete
    # Reading from before a reshape saves its copy, if it makes one.
    if not value(last.source).is_contiguous() or value(last.source).dtype != value(x).dtype:
        yield Producer(last.source, Steps(last.dtype))
    yield Producer(x, Steps(value(x).dtype))


def norms(node: Node) -> Iterator[Producer]:
    """`node` as a norm with whatever scales, shifts and rounds it, and nothing before the norm."""
    last = _rounding(node)
    for found in _fusions(last.source, Steps(last.dtype)):
        if found.steps.eps is not None and found.residual is None:
            yield found


def _fusions(node: Node, steps: Steps) -> Iterator[Producer]:
    yield from _products(node, steps)
    for left, right in _both_ways(node, aten.add.Tensor):
        if _is_float(right) and _same_shape(left, node) and _spans_rows(right, node):
            product, shift = _rounding(left), _narrowest(right)
            for found in _products(product.source, steps):
                if found.steps.eps is not None and found.shift is None:
                    yield replace(found, shift=shift, product_dtype=product.dtype)


def _products(node: Node, steps: Steps) -> Iterator[Producer]:
    yield from _functions_of_x(node, steps)
    for left, right in _both_ways(node, aten.mul.Tensor):
        inner = _rounding(left)
        if not (isinstance(right, Node) and _is_float(right) and _same_shape(left, node)):
            continue
        for found in _functions_of_x(inner.source, replace(steps, inner_dtype=inner.dtype)):
            is_norm, is_bare = found.steps.eps is not None, not (found.factor or found.shift)
            if not is_norm and _same_shape(right, node):
                yield replace(found, factor=_narrowest(right))
            elif is_norm and is_bare and _spans_rows(right, node):
                yield _weighted(found, right)


def _functions_of_x(node: Node, steps: Steps) -> Iterator[Producer]:
    """`node` as an activation or a norm, and a norm with the sum before it."""
    if name := nodes.activation(node, _ACTIVATIONS):
        yield Producer(_narrowest(operand(node)), replace(steps, activation=name))
    elif norm := _named_norm(node) or _written_norm(node):
        total, steps = _rounding(norm.x), replace(steps, eps=norm.eps)
        alone = Producer(_narrowest(norm.x), steps, centred=norm.centred, shift=norm.bias)
        alone = alone if norm.weight is None else _weighted(alone, norm.weight)
        if terms := _terms(total.source):
            steps = replace(alone.steps, total_dtype=total.dtype)
            yield replace(alone, x=terms[0], residual=terms[1], total=total.rounded, steps=steps)
        yield alone


def _named_norm(node: Node) -> _Norm | None:
    if not is_call(node, aten.rms_norm.default, aten.layer_norm.default):
        return None
    given = nodes.arguments(node)
    affine = given["weight"], given.get("bias")
    if len(given["normalized_shape"]) != 1 or not all(x is None or _is_float(x) for x in affine):
        return None
    eps = torch.finfo(torch.float32).eps if given["eps"] is None else given["eps"]
    centred = node.target is aten.layer_norm.default
    return _Norm(given["input"], float(nodes.constant(eps, "eps")), *affine, centred)


def _written_norm(node: Node) -> _Norm | None:
    """`x * rsqrt(mean(x ** 2) + eps)`, or the same as a division."""
    spellings = [(x, _base(y, -0.5)) for x, y in _both_ways(node, aten.mul.Tensor)]
    if is_call(node, aten.div.Tensor):
        spellings.append((operand(node), _base(node.args[1], 0.5)))
    for x, shifted in spellings:
        for mean, eps in _both_ways(shifted, aten.add.Tensor):
            if not (_is_number(eps) and _is_row_mean(mean) and _is_float(x)):
                continue
            squared = _base(operand(mean), 2)
            if squared is not None and _narrowest(squared) is _narrowest(x):
                return _Norm(x, float(nodes.constant(eps, "eps")))
    return None


def _base(node: Any, exponent: float) -> Node | None:
    """The node of which this one is the given power."""
    if not isinstance(node, Node) or not _is_float(node):
        return None
    node = _narrowest(node)
    named = {2: aten.square.default, 0.5: aten.sqrt.default, -0.5: aten.rsqrt.default}
    is_power = is_call(node, named[exponent])
    if is_call(node, aten.pow.Tensor_Scalar):
        is_power = nodes.constant(node.args[1], "the exponent") == exponent
    elif exponent == 2 and is_call(node, aten.mul.Tensor):
        is_power = all(
            _is_float(x) and _narrowest(x) is _narrowest(operand(node)) for x in node.args
        )
    return operand(node) if is_power else None


def _is_row_mean(node: Node) -> bool:
    if not is_call(node, aten.mean.dim):
        return False
    given, last = nodes.arguments(node), value(operand(node)).dim() - 1
    return given["keepdim"] and list(given["dim"] or ()) in ([-1], [last]) and _is_float(node)


def _terms(node: Node) -> tuple[Node, Node] | None:
    for left, right in _both_ways(node, aten.add.Tensor):
        if all(_is_float(x) and _same_shape(x, node) for x in (left, right)):
            return _narrowest(left), _narrowest(right)
    return None


def _weighted(norm: Producer, weight: Node) -> Producer:
    """Gemma's `1 + w` folds in if it was added in fp32, as the kernel adds."""
    weight, offset = _narrowest(weight), 0.0
    for term, number in _both_ways(weight, aten.add.Tensor):
        if value(weight).dtype == torch.float32 and _is_number(number) and _is_float(term):
            weight, offset = _narrowest(term), float(nodes.constant(number, "the offset"))
            break
    return replace(norm, factor=weight, steps=replace(norm.steps, factor_offset=offset))


def _with_other_users(
    producer: Producer, last: Node, quantiser: Collection[Node]
) -> Producer | None:
    """Keep only the intermediates that have other users. None if it cannot write one that has."""
    operands = set(producer.operands.values())
    inside: set[Node] = set()
    pending = [last]
    while pending:
        if (node := pending.pop()) not in inside and node not in operands:
            inside.add(node)
            pending += _torch.operands_read(node)
    ours, written = {*inside, *quantiser}, (producer.total, producer.value)
    needed: set[Node] = set()

    def needs(reader: Node) -> bool:
        return reader not in ours or (reader in needed and reader not in written)

    for node in sorted(inside, reverse=True):
        readers = (user for user in node.users if node in _torch.operands_read(user))
        if any(map(needs, readers)):
            needed.add(node)
    cheap = (_is_view_or_cast(x) or value(x).dim() == 1 or x in written for x in needed)
    if not all(cheap):
        return None

    def wanted(node: Node | None) -> Node | None:
        if node not in needed:
            return None
        # A sum that is normalised in fp32 is often kept only as a narrower copy.
        others = [x for x in node.users if needs(x)]  # type: ignore[union-attr]
        is_copy = len(others) == 1 and nodes.is_cast(others[0]) and _is_float(others[0])
        return others[0] if is_copy and others[0] not in ours else node

    total, result = map(wanted, written)
    return replace(producer, total=total, value=result)


def _is_first_quantiser(quantiser: Collection[Node], node: Node) -> bool:
    """Several may read one producer, and only one of them should compute it."""
    first = min(quantiser)
    return not any(is_call(user, QUANTIZE) and user < first for user in node.users)


def _rounding(node: Node, block: int | None = None) -> _Rounding:
    """With a `block`, the run includes those reshapes that keep each block within a row."""
    through_reshapes = block is not None
    chain, halves = [node], {value(node).dtype} - {torch.float32}
    while nodes.is_cast(node) or is_call(node, *COPIES, *(RESHAPES if through_reshapes else ())):
        node = operand(node)
        if not _is_float(node) or len(halves | {value(node).dtype} - {torch.float32}) > 1:
            break  # rounding to fp16 and then to bf16 is not one rounding
        if through_reshapes and (value(node).dim() == 0 or value(node).shape[-1] % block):
            break
        chain.insert(0, node)
        halves |= {value(node).dtype} - {torch.float32}
    dtype = halves.pop() if halves else value(chain[0]).dtype
    return _Rounding(chain[0], dtype, next(x for x in chain if value(x).dtype == dtype))


def _narrowest(node: Node) -> Node:
    """The same values, from before any casts that only widened them."""
    while nodes.is_cast(node) and _is_float(operand(node)):
        if value(node).dtype not in (torch.float32, value(operand(node)).dtype):
            break
        node = operand(node)
    return node


def _both_ways(node: Node | None, op: object) -> list[tuple[Node, Any]]:
    """The operands of a plain sum or product, with each tensor first in turn."""
    if not is_call(node, op) or nodes.arguments(node).get("alpha", 1) != 1 or not _is_float(node):
        return []
    left, right = node.args[:2]
    return [(a, b) for a, b in ((left, right), (right, left)) if _is_float(a)]  # type: ignore[misc]


def _is_view_or_cast(node: Node) -> bool:
    return nodes.is_cast(node) or is_call(node, *COPIES, *RESHAPES)


def _is_float(node: Any) -> TypeGuard[Node]:
    tensor = node.meta.get("val") if isinstance(node, Node) else None
    return isinstance(tensor, Tensor) and tensor.dtype in DTYPES


def _is_number(argument: Any) -> bool:
    number = value(argument) if isinstance(argument, Node) else argument
    return isinstance(number, int | float | torch.SymFloat)


def _spans_rows(node: Node, result: Node) -> bool:
    """Whether this operand has a number for each column, which it may share between rows."""
    return value(node).dim() > 0 and same(value(node).shape[-1:], value(result).shape[-1:])


def _same_shape(a: Node, b: Node) -> bool:
    return same(value(a).shape, value(b).shape)


def shape_from(node: Node, inputs: Inputs) -> Callable[[Values, Tensor], list[int]]:
    """The shape of `node`, from the values of `inputs` and a tensor with as many elements.

    A symbolic size is a run of the first input's sizes, or for one axis whatever is left. Others
    are added to `inputs`, as where a batch of sequences was flattened.
    """
    shape, sizes = value(node).shape, value(inputs.nodes[0]).shape
    runs = [slice(i, j) for i in range(len(sizes)) for j in range(i + 1, len(sizes) + 1)]

    def from_first(size: Any) -> Callable[[Values], int] | None:
        if not _torch.is_symbolic(size):
            return from_graph(int(size))
        run = next((x for x in runs if _torch.surely(math.prod(sizes[x]) == size)), None)
        return run and (lambda values: math.prod(values[0].shape[run]))

    def from_graph(size: Any) -> Callable[[Values], int]:
        if _torch.is_symbolic(size) and (holder := _holding(size, node)):
            return inputs.read(holder)
        number = _torch.guarded(size)
        return lambda values: number

    readers = list(map(from_first, shape))
    unknown = [axis for axis, read in enumerate(readers) if read is None]
    for axis in sorted(unknown, key=lambda axis: _holding(shape[axis], node) is not None)[1:]:
        readers[axis] = from_graph(shape[axis])

    def shaped(values: Values, filling: Tensor) -> list[int]:
        known = [read(values) if read else None for read in readers]
        product = math.prod(size for size in known if size is not None)
        return [filling.numel() // product if size is None else size for size in known]

    return shaped


def _holding(size: Any, before: Node) -> Node | None:
    """The first node whose value is this symbolic size."""
    for node in itertools.takewhile(lambda x: x is not before, before.graph.nodes):
        number = node.meta.get("val")
        if isinstance(number, torch.SymInt) and _torch.surely(number == size):
            return node
    return None
