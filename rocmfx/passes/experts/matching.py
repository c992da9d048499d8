"""Turning experts, as the graph has them, into matches."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.fx import Node

from rocmfx import _torch
from rocmfx.options import Options
from rocmfx.passes import nodes
from rocmfx.passes.base import Match, NearMiss
from rocmfx.passes.experts import rows
from rocmfx.passes.experts.block import Block, Layer
from rocmfx.passes.experts.products import Product
from rocmfx.passes.nodes import name_of, value
from rocmfx.passes.reading import Inputs, Values, readers, use_by
from rocmfx.problems.experts import Bank, Experts, Quantisation, RoutedLinear


def of_block(block: Block, options: Options) -> Match:
    routing, inputs, dtype, k = block.routing, Inputs(), block.down.product.dtype, block.k
    quantisation, note = _quantising([layer.product for layer in block.layers], options)
    x, ids, shares = map(inputs.read, (block.tokens, routing.ids, block.shares.node))
    mask = inputs.read(routing.mask) if routing.mask else None
    gate_half = None if quantisation else _gate_half(block)
    first = block.gate if gate_half is None else replace(block.gate, taken=None)
    gate, down = (_bank(layer, inputs, quantisation) for layer in (first, block.down))
    up = _bank(block.up, inputs, quantisation) if block.up and gate_half is None else None
    wraps, mask_drops = routing.wraps, routing.mask_drops
    are_ids_top_k = rows.is_top_k(routing.ids, routing.experts, k)
    is_wide = value(block.result).dtype != dtype

    def describe(*values: Tensor) -> Experts:
        first = gate(values)
        return Experts(
            x(values).reshape(-1, first.sizes[2]).to(dtype),
            ids(values).reshape(-1, k),
            block.shares.finish(shares(values).reshape(-1, k)),
            first,
            up(values) if up else None,
            down(values),
            block.gating,
            mask=mask(values).reshape(-1, k) if mask else None,
            mask_drops=mask_drops,
            wraps=wraps,
            are_ids_top_k=are_ids_top_k,
            shares_scale_input=block.is_input_scaled,
            is_result_wide=is_wide,
            is_grouped=block.down.product.spelling == "sorted",
            gate_half=gate_half,
        )

    anchors = tuple(sorted({layer.product.node for layer in block.layers}))
    _check_region(block.result, inputs.nodes, anchors)
    finish = _reshaper(block.result, inputs)
    outputs, required = (block.result,), quantisation is not None
    return Match(
        tuple(inputs.nodes), outputs, describe, finish, anchors, required=required, note=note
    )


def of_product(product: Product, options: Options, why_alone: str | None) -> Match:
    assert product.routes is not None
    inputs, is_sorted = Inputs(), product.spelling == "sorted"
    quantisation, note = _quantising([product], options)
    x, routes = map(inputs.read, (product.rows, product.routes))
    bank = _bank(Layer(product, None), inputs, quantisation)
    repeat = nodes.constant(product.repeat, "the experts of a token")

    def describe(*values: Tensor) -> RoutedLinear:
        layers = bank(values)
        if is_sorted:
            return RoutedLinear(x(values), layers, ends=routes(values))
        tokens = x(values).reshape(-1, layers.sizes[2])
        return RoutedLinear(tokens, layers, ids=routes(values).reshape(-1, repeat))

    note = "; ".join(filter(None, (why_alone and f"it is taken alone, as {why_alone}", note)))
    finish = _reshaper(product.node, inputs)
    outputs, required = (product.node,), quantisation is not None
    return Match(tuple(inputs.nodes), outputs, describe, finish, required=required, note=note)


def _gate_half(block: Block) -> int | None:
    """Which half the gate is, if it and up are the halves of one product with 16-bit weights."""
    gate, up, weight = block.gate, block.up, block.gate.product.weight
    if not up or (up.product.node, up.bias) != (gate.product.node, gate.bias) or weight.is_coded:
        return None
    every = range(weight.sizes[1])
    halves = every[: len(every) // 2], every[len(every) // 2 :]
    taken = gate.taken, up.taken
    return 0 if taken == halves else 1 if taken == halves[::-1] else None


def _quantising(products: Sequence[Product], options: Options) -> tuple[Quantisation | None, str]:
    """What `quantize` makes of their weights, and else why it does not apply."""
    if not (options.quantize and (wide := [x for x in products if not x.weight.is_coded])):
        return None, ""
    wanted: Quantisation = "fp8" if options.quantize.startswith("fp8") else "mxfp4"
    reasons = (x.weight.why_not_quantisable(wanted, rows.trains(x.node)) for x in wide)
    if reason := next(filter(None, reasons), None):
        return None, f"quantize does not apply: {reason}"
    return wanted, ""


def _bank(
    layer: Layer, inputs: Inputs, quantisation: Quantisation | None
) -> Callable[[Values], Bank]:
    weight, taken = layer.product.weight.reader(inputs), layer.taken
    bias = inputs.read(layer.bias) if layer.bias else None

    def bank(values: Values) -> Bank:
        found = replace(weight(values), bias=bias(values) if bias else None)
        found = replace(found, quantisation=quantisation if found.scales is None else None)
        return found if taken is None else found.outputs(taken.start, taken.stop)

    return bank


def _reshaper(result: Node, inputs: Inputs) -> Callable[..., tuple[Tensor, ...]]:
    """A `Match.finish` for the result's shape. Sizes that vary are read from the inputs."""

    def size_of(size: Any) -> Callable[[Values], int] | None:
        if not _torch.is_symbolic(size):
            return lambda values: int(size)
        for index, node in enumerate(inputs.nodes):
            for axis, each in enumerate(value(node).shape):
                if _torch.surely(each == size):
                    return lambda values: values[index].shape[axis]
        return None

    sizes = list(map(size_of, value(result).shape))
    if sizes.count(None) > 1:
        raise NearMiss("the shape of its result does not follow from those of its operands")
    return lambda results, *values: (results[0].reshape([x(values) if x else -1 for x in sizes]),)


def _check_region(result: Node, inputs: Collection[Node], anchors: Collection[Node]) -> None:
    """Refuse what the readers, which follow values and not memory, would have read wrongly."""
    region, pending = set[Node](), [result]
    while pending:
        if (node := pending.pop()) not in region and node not in inputs:
            region.add(node)
            pending += _torch.operands_read(node)
    computed = set(anchors)  # what would be computed twice, if something else needed it
    for node in sorted(region - {result}):
        if node in computed or not computed.isdisjoint(_torch.operands_read(node)):
            computed.add(node)
            if other := next((x for x in readers(node) if x not in region), None):
                raise NearMiss(f"the rows of its experts are also {use_by(other)}")
    for writer in filter(_torch.operands_written, region):
        written = _torch.storages(value(writer))
        reads = (x for node in region if writer < node for x in _torch.operands_read(node))
        if any(x < writer and written & _torch.storages(value(x)) for x in reads):
            raise NearMiss(f"{name_of(writer)} writes to memory that an earlier view then reads")
