"""bitsandbytes' 4-bit product: one op in inference, and an `autograd.Function` in training.

Such a function is taken only if both its directions are, op for op, the product and its gradients.
"""

import functools
import operator
import sys
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from rocmfx import _torch
from rocmfx._torch import autograd, functions
from rocmfx.passes import nodes
from rocmfx.passes.base import NearMiss
from rocmfx.passes.layers_4bit import Layer
from rocmfx.passes.nodes import aten, is_call, operand, value
from rocmfx.problems.linear_4bit import ABSMAX_GROUP, CodeBookWeight
from rocmfx.problems.mxfp4_quant import BLOCK

_DOUBLE_QUANTISED = ("absmax_8bit", "absmax_code", "absmax", "absmax_offset")
_KEEP_ORDER = (
    aten.view.default,
    aten._unsafe_view.default,
    aten.detach.default,
    aten.alias.default,
)
_WIDE = (torch.float16, torch.bfloat16, torch.float32)


def op(name: str) -> Any:
    """None until something else has imported bitsandbytes."""
    return getattr(getattr(torch.ops.bitsandbytes, name, None), "default", None)


def layer_of(given: dict[str, Any], output: Node) -> Layer:
    """`given` has the arguments of `gemm_4bit`."""
    (n, k), block = (nodes.constant(given[name], name) for name in ("shapeB", "blocksize"))
    if block % BLOCK:
        raise NearMiss(f"its block size, {block}, is not a multiple of {BLOCK}")
    if k % block:  # bitsandbytes' own back ends disagree about blocks that cross rows
        raise NearMiss(f"K={k} is not a multiple of its block size, {block}")
    book = _code_book(given["quant_type"])
    # With double quantisation, the op's `absmax` is the scales of the real one.
    scales = ("absmax",) if given["absmax_8bit"] is None else _DOUBLE_QUANTISED

    def read_weight(codes: Tensor, absmax: Tensor, *nested: Tensor) -> CodeBookWeight:
        codes = codes if codes.dtype == torch.uint8 else codes.view(torch.uint8)
        if codes.numel() * 2 != n * k or absmax.numel() != n * k // block:
            raise NearMiss(
                f"{codes.numel()} bytes of codes and {absmax.numel()} scales do not fit "
                f"a weight of {n} x {k} in blocks of {block}"
            )
        return CodeBookWeight(codes.reshape(n, k // 2), book, block, absmax, *nested)

    weight = tuple(given[name] for name in ("B", *scales))
    return Layer(
        output,
        given["A"],
        weight,
        given["bias"],
        read_weight,
        rows=lambda x: x.reshape(-1, k),
        restore=lambda product, x, codes: product.reshape(*x.shape[:-1], n),
        kind=(book, block, k, *(value(each).dtype for each in weight[1:])),
    )


@functools.cache
def _code_book(name: str) -> tuple[float, ...]:
    if name not in ("nf4", "fp4"):
        raise NearMiss(f"its quant_type is {name!r}, not 'nf4' or 'fp4'")
    with _torch.unset_fake_temporarily():
        book = sys.modules["bitsandbytes.functional"].get_4bit_type(name, device="cpu")
        return tuple(book.tolist())


def in_training(call: Node) -> Layer | None:
    """None for a function that holds no 4-bit product."""
    forward = functions.graphs_of(call)[0].graph
    if not forward.find_nodes(op="call_function", target=op("gemm_4bit")):
        return None
    # In torch 2.11, Dynamo adds the forward's other tensors to the results.
    used = [call] if isinstance(value(call), Tensor) else [x for x in call.users if x.users]
    if len(used) != 1 or not is_call(output := used[0], functions.APPLY, operator.getitem):
        raise NearMiss("its autograd.Function has other results than the 4-bit product")
    return layer_of(_Function(call, functions.both_ways(call, output)).arguments(), output)


class _Function:
    """Reads the ops of both directions, and notes each that it has understood."""

    def __init__(self, call: Node, traced: GraphModule) -> None:
        self.graph, self.understood = traced.graph, set[Node]()
        self.upstream, *inputs = self.graph.find_nodes(op="placeholder")
        self.outer = dict(zip(inputs, functions.tensors_of(call), strict=True))
        self.result, *gradients = _torch.tree_leaves(self.graph.output_node().args)
        trained = (x for x in inputs if self.outer[x].meta.get(autograd.NEEDS_GRADIENT))
        self.gradients = dict(zip(trained, gradients, strict=True))

    def arguments(self) -> dict[str, Any]:
        """Those of the product, as nodes of the graph that calls the function."""
        given = self._call(self.result, op("gemm_4bit"))
        if not (given and self._is_only_the_product(given)):
            raise NearMiss("its autograd.Function does more than the 4-bit product")
        checks = {given["A"]: self._is_times_weight, given["bias"]: self._is_sum_of_rows}
        is_right = all(x in checks and checks[x](y, given) for x, y in self.gradients.items())
        calls = (x for x in self.graph.nodes if x.op == "call_function")
        if not (is_right and self.understood.issuperset(calls)):
            raise NearMiss("its autograd.Function has a backward other than the 4-bit product's")
        return {name: self.outer[x] if isinstance(x, Node) else x for name, x in given.items()}

    def _is_only_the_product(self, given: dict[str, Any]) -> bool:
        if not all(x in self.outer for x in given.values() if isinstance(x, Node)):
            return False
        (n, k), (*rows, depth) = given["shapeB"], value(given["A"]).shape
        return (depth, *rows, n) == (k, *value(self.result).shape)

    def _source(self, node: Any) -> Any:
        """What it is before the views that keep its elements in order."""
        while is_call(node, *_KEEP_ORDER):
            self.understood.add(node)
            node = operand(node)
        return node

    def _call(self, node: Any, *targets: Any) -> dict[str, Any]:
        """The sources of its arguments, if its own is a call of one of these. Else empty."""
        if not is_call(node := self._source(node), *targets):
            return {}
        self.understood.add(node)
        return {name: self._source(x) for name, x in nodes.arguments(node).items()}

    def _is_times_weight(self, gradient: Node, given: dict[str, Any]) -> bool:
        product, shape = self._call(gradient, aten.mm.default), tuple(given["shapeB"])
        if product.get("self") is not self.upstream:
            return False
        if value(operand(self._source(gradient), 1)).shape != shape:
            return False
        weight = product["mat2"]
        while value(weight).dtype in _WIDE and (cast := self._call(weight, aten._to_copy.default)):
            weight = cast["self"]
        decoding = self._call(weight, op("dequantize_4bit"))
        return (
            bool(decoding)
            and (decoding["A"], tuple(decoding["shape"])) == (given["B"], shape)
            and all(decoding[name] == given[name] for name in ("blocksize", "quant_type"))
            and self._is_absmax(decoding["absmax"], given)
        )

    def _is_absmax(self, absmax: Node, given: dict[str, Any]) -> bool:
        if given["absmax_8bit"] is None:
            return absmax is given["absmax"]
        shift = self._call(absmax, aten.add_.Tensor, aten.add.Tensor)
        inner = self._call(shift.get("self"), op("dequantize_blockwise"))
        found = *map(inner.get, ("A", "code", "absmax")), shift.get("other")
        constants = inner.get("blocksize"), inner.get("dtype"), shift.get("alpha")
        expected = tuple(given[name] for name in _DOUBLE_QUANTISED)
        return found == expected and constants == (ABSMAX_GROUP, torch.float32, 1)

    def _is_sum_of_rows(self, node: Node, given: dict[str, Any]) -> bool:
        width = given["shapeB"][0]
        while total := self._call(node, aten.sum.dim_IntList):
            summed = value(operand(self._source(node)))
            axes = [axis % summed.dim() for axis in total["dim"] or [-1]]
            if summed.dim() - 1 in axes or summed.shape[-1] != width or summed.dtype not in _WIDE:
                return False
            node = total["self"]
        return self._source(node) is self.upstream
