"""The quantiser of a product's input, as a part that may join the product's kernel."""

import math
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from rocmfx import _torch
from rocmfx.passes import nodes, quant_8bit, reading
from rocmfx.passes.base import LeftAlone, Match, NearMiss
from rocmfx.passes.fusions import norms, products, sums
from rocmfx.passes.linear_8bit.operands import Scales
from rocmfx.passes.linear_8bit.products import Layer
from rocmfx.passes.nodes import is_call, operand, value
from rocmfx.passes.quant_8bit import steps
from rocmfx.passes.quant_8bit.call import Call
from rocmfx.problems import HALVES
from rocmfx.problems.quant_8bit import WHOLE, Quantizer, Steps, our_rule

SHARES_A_LAUNCH = "the quantiser shares a launch with the work before it, which cannot join"


@dataclass(frozen=True)
class FoundQuantiser:
    node: Node
    """Its codes, for which reports give a decision. Under `quantize`, the product itself."""
    x: Node
    """What it quantises: 16 bits, in rows as long as the product's."""
    quantizer: Quantizer
    too_late: tuple[Node, ...] = ()
    """An offer that starts at one of these saves no launch, since the work before needs one."""


def read(
    group: Sequence[Layer], match: Match, taken: Collection[Node]
) -> FoundQuantiser | LeftAlone | None:
    """The quantiser that makes the input of the match's layers. None if it has many rows."""
    first = group[0]
    if not 0 < math.prod(nodes.shape(first.spelling.x)[:-1]) <= products.MOST_ROWS:
        return None
    shapes = (value(x).shape for x in (first.spelling.x, *match.outputs))
    if any(_torch.is_symbolic(size) for shape in shapes for size in shape):
        return None  # and reading a quantiser could tie the graph to these sizes
    found = _written(group, match) if first.x.is_coded else _asked_for(first)
    return _with_producer(found, taken) if isinstance(found, FoundQuantiser) else found


def _asked_for(layer: Layer) -> FoundQuantiser:
    x, format = value(layer.x.source), torch.float8_e4m3fn
    quantizer = Quantizer(x.dtype, format, our_rule(torch.finfo(format).max, x.device))
    return FoundQuantiser(layer.spelling.node, layer.x.source, quantizer)


def _written(group: Sequence[Layer], match: Match) -> FoundQuantiser | LeftAlone | None:
    first = group[0]
    codes, scales = first.x.source, first.x.scales
    while steps.is_rearranging(codes):
        codes = operand(codes)
    try:
        call = quant_8bit.read(operand(codes) if is_call(codes, operator.getitem) else codes)
    except NearMiss:  # which the pass for quantisers reports
        return None
    if call is None or call.results.get(codes) != 0:
        return None
    *leading, depth = nodes.shape(first.spelling.x)
    block = WHOLE if call.block == depth else call.block
    fitting = [(1, block), (WHOLE, block)] if math.prod(leading) == 1 else [(1, block)]
    if not scales or scales.block not in fitting or (last := _last_steps(scales, call)) is None:
        return LeftAlone(codes, "the product does not use the quantiser's scales as they are")
    assert isinstance(scales.source, Node)
    ends = [scales.source, *(each.spelling.x for each in group)]
    if (x := _rows(call, ends, depth)) is None:
        return LeftAlone(codes, "the quantiser's input is not bf16 or fp16 in the product's rows")
    own = norms.between(ends, [x])
    if reader := norms.other_reader(own, own | norms.between(match.outputs, match.inputs)):
        return LeftAlone(codes, f"the quantiser's result is also {reading.use_by(reader)}")
    rule = call.rule._replace(to_scale=(*call.rule.to_scale, *last))
    return FoundQuantiser(codes, x, Quantizer(value(x).dtype, call.format, rule, block))


def _last_steps(scales: Scales, call: Call) -> Steps | None:
    """Those from the quantiser's scales to the product's. None if they are not related so."""
    node = scales.source
    found: Steps = ()
    if scales.is_transposed or not isinstance(node, Node):
        return None
    while call.results.get(node) != 1:
        if (link := steps.link_of(node)) is None:
            return None
        node, found = link.source, (*link.steps, *found)
    return found


def _rows(call: Call, ends: Sequence[Node], depth: int) -> Node | None:
    """The first view of the quantiser's input that is `depth` long, and all that `ends` need."""
    for node in (call.x, *sorted(norms.between(ends, [call.x]))):
        if not steps.is_float(node) or steps.unchanged_from(node)[-1] is not call.x:
            continue
        if value(node).dtype in HALVES and nodes.shape(node)[-1:] == [depth]:
            read = (_torch.operands_read(x) for x in norms.between(ends, [node, call.x]))
            return node if node is call.x or not any(call.x in x for x in read) else None
    return None


def _with_producer(found: FoundQuantiser, taken: Collection[Node]) -> FoundQuantiser:
    source = sums.source(found.x)
    if isinstance(norm := norms.read(source), norms.FoundNorm):
        inner, product = norm.producer.steps.inner_dtype, norm.producer.product_dtype
        quantizer = replace(found.quantizer, inner_dtype=inner, product_dtype=product)
        branch = sums.before(norm.x, taken)
        is_summed = isinstance(branch, sums.FoundBranch) and branch.norm is None
        return replace(found, quantizer=quantizer, too_late=(found.x, norm.x)[: 1 + is_summed])
    while steps.is_rearranging(source):
        source = operand(source)
    is_work = nodes.is_cast(source) or _torch.is_elementwise(source)
    return replace(found, too_late=(found.x,)) if is_work and source not in taken else found
