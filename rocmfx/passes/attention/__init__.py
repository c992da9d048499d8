"""Attention: `scaled_dot_product_attention`, and a softmax between two products."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch.fx import Node

from rocmfx import _torch
from rocmfx.options import Options
from rocmfx.passes import nodes, reading
from rocmfx.passes.attention import latent, products, scores
from rocmfx.passes.attention.matching import Found, match
from rocmfx.passes.attention.operands import Operand
from rocmfx.passes.attention.products import PRODUCTS
from rocmfx.passes.base import Match, NearMiss, Pass
from rocmfx.passes.nodes import aten, is_call, name_of, operand, value
from rocmfx.passes.reading import Inputs, same
from rocmfx.problems.attention import MaskOp

_SDPA = aten.scaled_dot_product_attention.default
SOFTMAXES = (aten.softmax.int, aten._softmax.default, aten.special_softmax.default)
_FUSED_MODULES = (
    aten._transformer_encoder_layer_fwd.default,
    aten._native_multi_head_attention.default,
)
_LONGEST = 10  # nodes from the softmax to the second product
_WITHOUT_DROPOUT = "our kernels have none. To train, set it to 0; for inference, call model.eval()"


def recognise(anchor: Node, options: Options) -> Iterator[Match]:
    if anchor.target in _FUSED_MODULES:
        raise NearMiss(
            "PyTorch runs this module as one op, which hides its attention: "
            "call torch.backends.mha.set_fastpath_enabled(False)"
        )
    if not (found := _sdpa(anchor) if anchor.target == _SDPA else _hand_written(anchor)):
        return
    why_expanded = ""
    try:
        if folded := latent.match(found):
            yield folded
            why_expanded = "no kernel over latents was both able and chosen to take it"
    except NearMiss as miss:
        why_expanded = str(miss)
    note = why_expanded and f"its latents stay expanded, since {why_expanded}"
    yield replace(match(found), note=note)


def _sdpa(node: Node) -> Found:
    given, shape = nodes.arguments(node), value(node).shape
    if dropout := nodes.constant(given["dropout_p"], "dropout_p"):
        raise NearMiss(f"dropout is on (dropout_p={dropout:g}): {_WITHOUT_DROPOUT}")
    q, k, v = (Operand.of_matrices(given[x], len(shape) - 2) for x in ("query", "key", "value"))
    q_lead, k_lead = (x.lead_sizes(value(x.node)) for x in (q, k))
    if not same([b if reading.is_one(a) else a for a, b in zip(q_lead, k_lead)], shape[:-2]):
        raise NearMiss("its scores are shared by several batches or heads of V")
    if not same(*(value(x.node).shape[-2:-1] for x in (k, v))):  # SDPA itself adds no guard on it
        raise NearMiss("K and V have different lengths")
    scale = None if given["scale"] is None else float(nodes.constant(given["scale"], "scale"))
    read = scores.Scores(Inputs(), scale)
    if (mask := given["attn_mask"]) is not None:
        dtype, device = value(node).dtype, value(node).device
        if value(mask).dtype == torch.bool:
            read.add(mask, MaskOp.KEEP, -math.inf)
        elif value(mask).dtype != dtype and _torch.is_under_autocast(node, device.type):
            wide = read.inputs.read(mask)  # its lowest finite value becomes minus infinity
            read.terms.append(scores.Applied(lambda values: wide(values).to(dtype), 0))
        else:
            read.add(mask, MaskOp.ADD, 1.0)
    causal, in_order = bool(nodes.constant(given["is_causal"], "is_causal")), [*range(len(shape))]
    return Found(q, k, v, read, node, in_order, products=(node,), is_sdpa=True, causal=causal)


def _hand_written(softmax: Node) -> Found | None:
    """The attention around a softmax; None if the softmax is not between two products."""
    last = scores.unshifted(operand(softmax))
    trails, onward = list(scores.trails(last)), _onward([softmax])
    if not trails or not onward:
        return None
    axis, rank = nodes.constant(softmax.args[1], "dim"), value(softmax).dim()
    if axis % rank != rank - 1:
        raise NearMiss(f"the softmax is over axis {axis}, not over the keys (the last axis)")
    if len(reading.readers(operand(softmax))) > 1:
        other = next(x for x in reading.readers(operand(softmax)) if x is not softmax)
        raise NearMiss(f"its scores are also used by {name_of(other)}")
    misses = []
    for trail in trails:  # a bias may come from a product too
        try:
            found = _between(trail, onward)
        except NearMiss as miss:
            misses.append(miss)
            continue
        # The shift's own gradient is zero, so it may be detached. Nothing else may.
        detaches = any(
            is_call(x, aten.detach.default, aten.detach_.default) for x in trail + onward
        )
        return replace(found, sees_through_detach=last is not operand(softmax) and not detaches)
    raise misses[0]


def _onward(path: list[Node]) -> list[Node] | None:
    """A way on from the softmax to a product, which ends it."""
    for user in reading.readers(path[-1]):
        if is_call(user, *PRODUCTS):
            return [*path, user]
        is_light = scores.is_light(user) or reading.is_piece(user)
        if len(path) < _LONGEST and is_light and (way := _onward([*path, user])):
            return way
    return None


def _between(trail: list[Node], onward: list[Node]) -> Found:
    read = scores.read_scores(trail, Inputs())
    *_, weights, product = onward
    for before, node in itertools.pairwise(onward):
        if others := [x for x in reading.readers(before) if x is not node]:
            use = reading.use_by(others[0])
            raise NearMiss(f"its probabilities are also {use}, so they have to be stored")
    between = [node for node in onward[:-1] if isinstance(value(node), torch.Tensor)]  # no `split`
    holds_sink = read.sink
    for before, node in itertools.pairwise(between):
        if holds_sink and _drops_sink(holds_sink, before, node):
            holds_sink = None
        else:
            _read_onward(read, node, holds_sink is not None)
    if holds_sink:
        raise NearMiss("the column that is joined to its scores is not sliced away afterwards")
    if product.target == aten.baddbmm.default:
        raise NearMiss("its second product is baddbmm, which adds to the result")
    q, k = products.queries_and_keys(trail[0])
    v, order = products.values(product, weights)
    lead = [value(product).shape[order.index(axis)] for axis in range(len(order) - 2)]
    if not same(lead, value(weights).shape[:-2]):
        raise NearMiss("its scores are shared by several batches or heads of V")
    return Found(q, k, v, read, result=product, result_order=order, products=(trail[0], product))


def _drops_sink(sink: scores.Sink, before: Node, node: Node) -> bool:
    """Whether the node slices the sink away. Raises `NearMiss` if it keeps other columns."""
    if not (is_call(node, aten.slice.Tensor, aten.narrow.default) or reading.is_piece(node)):
        return False
    if same(value(node).shape, value(before).shape):
        return False
    start = reading.first_column(value(node), value(before))
    if start != int(sink.is_first) or not same(value(node).shape[-1:], [sink.n_keys]):
        raise NearMiss("the slice of its probabilities does not drop just the sink's column")
    return True


def _read_onward(read: scores.Scores, node: Node, holds_sink: bool) -> None:
    if is_call(node, aten.slice.Tensor) and same(value(node).shape, value(operand(node)).shape):
        return
    if reading.keeps_matrices(node):
        read.reshape(node, holds_sink)
    elif is_call(node, *nodes.DROPOUTS) and not nodes.is_inactive_dropout(node):
        raise NearMiss(f"dropout is on (p={nodes.arguments(node)['p']}): {_WITHOUT_DROPOUT}")
    elif not scores.is_transparent(node):
        raise NearMiss(f"its probabilities pass through {name_of(node)}, which no kernel applies")


def in_attention(node: Node) -> int:
    """The multiplications of an op that takes Q, K and V first, counting masked scores too."""
    result, *_ = _torch.tree_leaves(value(node))
    *rows, value_size = map(_torch.hint, result.shape)
    *_, keys, key_size = nodes.shape(node.args[1])
    return math.prod(rows) * keys * (key_size + value_size)


def _products(anchor: Node) -> list[Node]:
    if anchor.target not in SOFTMAXES:
        return [anchor]
    trail = next(scores.trails(scores.unshifted(operand(anchor))), [])
    return [*trail[:1], *(_onward([anchor]) or [])[-1:]]


PASS = Pass(
    "attention",
    (_SDPA, *SOFTMAXES, *_FUSED_MODULES),
    recognise,
    {_SDPA.overloadpacket: in_attention},
    _products,
)
