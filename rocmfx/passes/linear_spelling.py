"""Reading a product with one matrix, however it is spelt, and the gate on a pair of them."""

import math
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.fx import Node

from rocmfx._torch import autograd
from rocmfx.passes import nodes
from rocmfx.passes.nodes import aten

ANCHORS = (
    aten.linear.default,
    aten.matmul.default,
    aten.linalg_matmul.default,
    aten.mm.default,
    aten.tensordot.default,
    aten.addmm.default,
    aten.einsum.default,
)

_IsWeight = Callable[[Node], bool]


@dataclass(frozen=True)
class Spelling:
    """A node that computes `alpha * x @ weight.T + beta * bias`, and how its axes get there."""

    node: Node
    x: Node
    weight: Node
    bias: Node | None
    x_axes: tuple[int, ...]
    """Those of the rows, then the `depth` axes that are summed over."""
    weight_axes: tuple[int, ...]
    """Those of the outputs, then the ones that are summed over."""
    result_axes: tuple[int, ...]
    """For each axis of the result, its place among the rows' and outputs' axes."""
    depth: int = 1
    alpha: float = 1.0
    beta: float = 1.0

    def rows(self, x: Tensor) -> Tensor:
        """`[M, K]`."""
        return _as_matrix(x, self.x_axes, self.depth)

    def matrix(self, weight: Tensor) -> Tensor:
        """`[N, K]`."""
        return _as_matrix(weight, self.weight_axes, self.depth)

    def restore(self, product: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        """From `[M, N]` to the node's own shape."""
        shape = [x.shape[axis] for axis in self.x_axes[: -self.depth]]
        shape += [weight.shape[axis] for axis in self.weight_axes[: -self.depth]]
        return _permuted(product.reshape(shape), self.result_axes)

    @property
    def width(self) -> int:
        shape = nodes.value(self.weight).shape
        return math.prod(shape[axis] for axis in self.weight_axes[: -self.depth])

    @property
    def has_plain_bias(self) -> bool:
        """No bias, or one number for each output. `addmm` takes anything that broadcasts."""
        return self.bias is None or tuple(nodes.value(self.bias).shape) == (self.width,)

    @property
    def keeps_rows(self) -> bool:
        """Whether it turns the last axis of x into the outputs, and moves no axis."""
        in_order = tuple(range(len(self.x_axes)))
        return len(self.weight_axes) == 2 and self.x_axes == self.result_axes == in_order

    @property
    def trains(self) -> bool:
        """Whether gradients flow through the product."""
        return self.node.meta.get(autograd.NEEDS_GRADIENT, False)

    @property
    def trains_weight(self) -> bool:
        return self.trains and self.weight.meta.get(autograd.NEEDS_GRADIENT, False)


def read_linear(node: Node, is_weight: _IsWeight = nodes.is_weight) -> Spelling | None:
    """None for a node that is not a product with one matrix. `is_weight` may pick the left one."""
    if not nodes.is_call(node, *ANCHORS):
        return None
    given = nodes.arguments(node)
    if node.target is aten.einsum.default:
        return _read_einsum(node, given["equation"], given["tensors"], is_weight)
    if node.target is aten.tensordot.default:
        return _read_tensordot(node, is_weight, given["dims_self"], given["dims_other"])
    bias, alpha, beta, weight_axes = None, 1.0, 1.0, (1, 0)
    if node.target is aten.linear.default:
        x, weight, bias, weight_axes = given["input"], given["weight"], given["bias"], (0, 1)
    elif node.target is aten.addmm.default:
        x, weight = given["mat1"], given["mat2"]
        alpha, beta = (nodes.constant(given[name], name) for name in ("alpha", "beta"))
        bias = given["self"] if beta else None  # with beta = 0, even NaN in it is ignored
    else:
        x, weight = nodes.operand(node, 0), nodes.operand(node, 1)
        if is_weight(x) and not is_weight(weight) and nodes.value(x).dim() == 2:
            axes = tuple(range(nodes.value(weight).dim()))
            swapped = (*axes[:-2], *reversed(axes[-2:]))
            return Spelling(
                node,
                x=weight,
                weight=x,
                bias=None,
                x_axes=swapped,
                weight_axes=(0, 1),
                result_axes=swapped,
            )
    if nodes.value(weight).dim() != 2:
        return None
    axes = tuple(range(nodes.value(x).dim()))
    return Spelling(
        node,
        x,
        weight,
        bias,
        x_axes=axes,
        weight_axes=weight_axes,
        result_axes=axes,
        alpha=alpha,
        beta=beta,
    )


def _read_tensordot(node: Node, is_weight: _IsWeight, *summed: Sequence[int]) -> Spelling | None:
    operands = [nodes.operand(node, index) for index in (0, 1)]
    ranks, letters = [nodes.value(x).dim() for x in operands], iter(string.ascii_letters)
    left, right = ([next(letters) for _ in range(rank)] for rank in ranks)
    for left_axis, right_axis in zip(*summed):
        right[right_axis] = left[left_axis]
    result = [letter for letter in left + right if (letter in left) != (letter in right)]
    equation = "{},{}->{}".format(*map("".join, (left, right, result)))
    return _read_einsum(node, equation, operands, is_weight)


def _read_einsum(
    node: Node, equation: str, operands: Sequence[Node], is_weight: _IsWeight
) -> Spelling | None:
    if len(operands) != 2:
        return None
    terms, right = nodes.einsum_sides(equation)
    spare = "".join(c for c in string.ascii_letters if c not in equation)
    dots = [nodes.value(x).dim() - len(term.replace("...", "")) for x, term in zip(operands, terms)]
    terms = [term.replace("...", spare[:count]) for term, count in zip(terms, dots)]
    result = right.replace("...", spare[: max(dots)])
    if is_weight(operands[0]) and not is_weight(operands[1]):
        operands, terms = operands[::-1], terms[::-1]
    (x, weight), (x_term, weight_term) = operands, terms
    summed = [c for c in weight_term if c in x_term]
    rows, outputs = ([c for c in term if c not in summed] for term in terms)
    has_repeats = any(len(set(term)) < len(term) for term in terms)
    if (
        has_repeats
        or min(dots)
        or not (summed and outputs)
        or sorted(rows + outputs) != sorted(result)
    ):
        return None
    x_axes = tuple(map(x_term.index, rows + summed))
    weight_axes = tuple(map(weight_term.index, outputs + summed))
    pairs = zip(x_axes[len(rows) :], weight_axes[len(outputs) :])
    if any(nodes.value(x).shape[a] != nodes.value(weight).shape[b] for a, b in pairs):
        return None  # einsum broadcasts an axis of size 1
    result_axes = tuple(map((rows + outputs).index, result))
    return Spelling(
        node,
        x,
        weight,
        bias=None,
        x_axes=x_axes,
        weight_axes=weight_axes,
        result_axes=result_axes,
        depth=len(summed),
    )


def _permuted(tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
    return tensor if axes == tuple(sorted(axes)) else tensor.permute(axes)


def _as_matrix(tensor: Tensor, axes: tuple[int, ...], depth: int) -> Tensor:
    tensor = _permuted(tensor, axes)
    if (tensor.dim(), depth) == (2, 1):
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-depth]), math.prod(tensor.shape[-depth:]))


def gating(gate: Node, up: Node) -> tuple[Node, str] | None:
    """The node that computes `activation(gate) * up`, and the activation's name."""
    activated, product = nodes.sole_user(gate), nodes.sole_user(up)
    activation = nodes.activation(activated)
    if not (activated and activation and nodes.is_call(product, aten.mul.Tensor, aten.mul_.Tensor)):
        return None
    is_pair = nodes.sole_user(activated) is product
    return (
        (product, activation)
        if is_pair and nodes.value(gate).shape == nodes.value(up).shape
        else None
    )
