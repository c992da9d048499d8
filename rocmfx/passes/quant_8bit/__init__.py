"""Quantising activations to FP8 or INT8, fused with what produces them."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from rocmfx import _torch
from rocmfx.options import Options
from rocmfx.passes import nodes, producers, reading
from rocmfx.passes.base import Match, NearMiss, Pass
from rocmfx.passes.nodes import is_call, operand, value
from rocmfx.passes.quant_8bit import steps, written
from rocmfx.passes.quant_8bit.call import Call
from rocmfx.problems.linear_8bit import FP8, QUANTIZE_ROWS
from rocmfx.problems.quant_8bit import BLOCKS, WHOLE, Quant8bit, our_rule

_FIRST_STEPS = (QUANTIZE_ROWS, nodes.aten.abs.default, nodes.aten.amin.default)


def read(anchor: Node) -> Call | None:
    """The quantiser that is this op of ours, or that ends in this cast. It may raise `NearMiss`."""
    return _read_our_op(anchor) if anchor.target is QUANTIZE_ROWS else written.read(anchor)


def _read_our_op(anchor: Node) -> Call | None:
    given = nodes.arguments(anchor)
    x, limit = given["x"], nodes.constant(given["limit"], "the limit")
    if not steps.is_float(x) or given["dtype"] not in FP8:
        return None
    items = [user for user in anchor.users if is_call(user, operator.getitem)]
    results = {user: nodes.constant(user.args[1], "the index") for user in items}
    rule = our_rule(limit, value(x).device)
    return Call(x, value(x).shape[-1], results, frozenset([anchor]), given["dtype"], rule)


def _block_in(x: Node, block: int) -> int | None:
    """The block as a problem on `x` has it. None if `x` must first be cut into rows that long."""
    k = value(x).shape[-1]
    if reading.same([k], [block]):
        return WHOLE
    is_usual = _torch.is_steady(block) and _torch.hint(block) in BLOCKS and k % block == 0
    return _torch.guarded(block) if is_usual else None


def _follows_another(call: Call) -> bool:
    """Whether an earlier quantiser reads the same values, and so is the one to compute them."""
    first, pending = min(call.results), steps.unchanged_from(call.x)[-1:]
    while pending:
        for user in pending.pop().users:
            if steps.is_rearranging(user) or nodes.is_cast(user):
                pending.append(user)
            elif is_call(user, *_FIRST_STEPS) and user < first and user not in call.nodes:
                return True
    return False


def _splits_fusion(producer: producers.Producer) -> bool:
    def is_fusible(node: Node) -> bool:
        while (_torch.is_view(node) and not nodes.is_cast(node)) or reading.is_piece(node):
            node = operand(node)
        # A residual stream is in memory anyway, since a later layer reads it too.
        is_stored = producer.residual is not None and len(reading.readers(node)) > 1
        is_copy = nodes.is_cast(node) or is_call(node, *reading.JOINS)
        return (is_copy or _torch.is_elementwise(node)) and not is_stored

    return any(map(is_fusible, producer.operands.values()))


def _match(call: Call, producer: producers.Producer, block: int | None) -> Match:
    operands, outputs = producer.operands, (*call.results, *producer.kept)
    results = (*call.results.values(), *range(2, 2 + len(producer.kept)))
    scales = [node for node, index in call.results.items() if index == 1]
    constants: dict[str, Any] = producer.constants() | {
        "format": call.format,
        "rule": call.rule,
        "block": block or WHOLE,
        "scale_dtype": value(scales[0]).dtype if scales else torch.float32,
        "centred": producer.centred,
        "product_dtype": producer.product_dtype,
        "splits_fusion": _splits_fusion(producer),
    }
    width = _torch.guarded(call.block) if block is None else None
    inputs = reading.Inputs([*operands.values()])
    shapes = [producers.shape_from(node, inputs) for node in outputs]

    def describe(x: Tensor, *others: Tensor) -> Quant8bit:
        tensors = x.reshape(x.numel() // width, width) if width else x, *others
        fields: dict[str, Any] = constants | dict(zip(operands, tensors))
        return Quant8bit(**fields)

    def finish(solved: tuple[Tensor, ...], *values: Tensor) -> tuple[Tensor, ...]:
        picked = (solved[index] for index in results)
        return tuple(y.view(shape(values, y)) for y, shape in zip(picked, shapes))

    return Match(tuple(inputs.nodes), outputs, describe, finish, results=results)


def recognise(anchor: Node, options: Options) -> Iterator[Match]:
    call = read(anchor)
    if not (call and call.results and value(call.x).dim() and call.block > 0):
        return
    varies = not _torch.is_steady(call.block)
    if varies and _block_in(call.x, call.block) is None:
        raise NearMiss("its blocks are not whole rows, and their length may change")
    for producer in producers.read(call.x, call.nodes, call.block):
        block = _block_in(producer.x, call.block)
        if block is None and (varies or producer.is_fused):
            continue
        if not (producer.is_fused and _follows_another(call)):
            yield _match(call, producer, block)


PASS = Pass("linear_8bit", (QUANTIZE_ROWS, *nodes.CASTS), recognise)
"""It has the name, and so the option, of the pass whose inputs it makes."""
