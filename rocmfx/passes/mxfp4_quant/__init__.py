"""MXFP4 quantisation, fused with what produces its input."""

import operator
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.fx import Node

from rocmfx.options import Options
from rocmfx.passes import nodes, producers
from rocmfx.passes.base import Match, Pass
from rocmfx.passes.mxfp4_quant import to_mx
from rocmfx.passes.mxfp4_quant.call import Call
from rocmfx.passes.reading import Inputs
from rocmfx.problems.mxfp4_quant import BLOCK, QUANTIZE, Mxfp4Quant


def _read_our_op(anchor: Node) -> Call:
    given = nodes.arguments(anchor)
    items = [user for user in anchor.users if nodes.is_call(user, operator.getitem)]
    results = {user: nodes.constant(user.args[1], "the index") for user in items}
    settings = given["scale_mode"], given["shuffle"], given["like_torchao"]
    return Call(given["x"], results, frozenset([anchor]), *settings)


def _match(call: Call, producer: producers.Producer) -> Match:
    operands, kept, constants = producer.operands, producer.kept, producer.constants()
    inputs = Inputs([*operands.values()])
    shapes = [producers.shape_from(node, inputs) for node in (call.x, *kept)]
    dtypes = [nodes.value(node).dtype for node in call.results]

    def describe(*values: Tensor) -> Mxfp4Quant:
        fields: dict[str, Any] = constants | dict(zip(operands, values))
        return Mxfp4Quant(
            width=shapes[0](values, values[0])[-1],
            scale_mode=call.scale_mode,
            shuffle=call.shuffle,
            like_torchao=call.like_torchao,
            **fields,
        )

    def finish(results: tuple[Tensor, ...], *values: Tensor) -> tuple[Tensor, ...]:
        (*leading, k), *others = (shape(values, values[0]) for shape in shapes)
        codes, scales, *extras = results
        pair = (
            codes.view(*leading, k // 2),
            scales if call.shuffle else scales.view(*leading, k // BLOCK),
        )
        picked = [pair[index] for index in call.results.values()]
        picked = [y if y.dtype == dtype else y.view(dtype) for y, dtype in zip(picked, dtypes)]
        return *picked, *(extra.view(shape) for extra, shape in zip(extras, others))

    outputs, results = (*call.results, *kept), (*call.results.values(), *range(2, 2 + len(kept)))
    return Match(tuple(inputs.nodes), outputs, describe, finish, results=results)


def recognise(anchor: Node, options: Options) -> Iterator[Match]:
    call = _read_our_op(anchor) if anchor.target is QUANTIZE else to_mx.read(anchor)
    if call and call.results and nodes.value(call.x).shape[-1] > 0:
        found = producers.read(call.x, call.nodes, BLOCK)
        yield from (_match(call, producer) for producer in found if producer.is_basic)


PASS = Pass("mxfp4_quant", (QUANTIZE, nodes.aten.amax.default), recognise)
