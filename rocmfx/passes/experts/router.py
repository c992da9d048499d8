"""The router before a block of experts: a softmax and a `topk`, in either order, and the shares.

A GPU's `topk` chooses the lowest ids among equal scores, but then puts them in an order that no
other code can repeat. So the ids may go only to our own sums over slots, which is why this pass
runs after `experts`.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from rocmfx import _torch
from rocmfx.options import Options
from rocmfx.passes import nodes
from rocmfx.passes.base import Match, NearMiss, Pass
from rocmfx.passes.experts import rows
from rocmfx.passes.nodes import aten, is_call, operand, value
from rocmfx.passes.reading import DIVIDES, multiplier, number_in, readers, use_by, varies
from rocmfx.problems import HALVES
from rocmfx.problems.router import Router, Softmax

_FLOATS = *HALVES, torch.float32


@dataclass(frozen=True)
class _Shares:
    """What the graph makes of the highest scores, up to `node`."""

    node: Node
    may_pin: bool
    """Whether the graph may be specialised to a number that could change between calls."""
    has_softmax: bool = False
    epsilon: float | None = None
    scale: float = 1.0


def recognise(top: Node, options: Options) -> Iterator[Match]:
    scores, given = operand(top), nodes.arguments(top)
    highest, ids = _item(top, 0), _item(top, 1)
    if not (highest and ids and given["largest"] and _is_last_axis(top)):
        return
    softmax = _before_casts(scores)
    is_first = is_call(softmax, aten.softmax.int) and _is_last_axis(softmax)
    # A model fixes its router's numbers. Other code, such as a sampler, changes them freely.
    may_pin = all(map(_operands_of_experts, _final_readers(ids)))
    shares = _read_shares(_Shares(highest, may_pin), may_have_softmax=not is_first)
    if not (is_first or shares.has_softmax):
        return
    if rows.trains(highest):
        raise NearMiss("its shares need gradients, and the router's kernel has no backward")
    if not may_pin and (varies(given["k"]) or _torch.is_symbolic(value(scores).shape[-1])):
        raise NearMiss("its k or its number of scores may change")
    k = nodes.constant(given["k"], "k")
    if k > 1:
        _check_order_is_free(ids, shares.node, k, bool(given["sorted"]))
    if why := why_ties_differ(scores, options):
        raise NearMiss(why)
    ranked, dtype = value(scores).dtype, value(shares.node).dtype
    experts = nodes.constant(value(scores).shape[-1], "E")

    def match(source: Node, kind: Softmax, note: str = "") -> Match:
        def describe(x: Tensor) -> Router:
            return Router(
                x.reshape(-1, experts), k, kind, ranked, dtype, shares.epsilon, shares.scale
            )

        def finish(results: tuple[Tensor, ...], x: Tensor) -> tuple[Tensor, ...]:
            return tuple(each.view(*x.shape[:-1], k) for each in results)

        return Match((source,), (ids, shares.node), describe, finish, note=note)

    if not is_first:
        yield match(_before_widening(scores), "last")
        return
    if not (why := _why_softmax_stays(softmax, top)):
        yield match(_before_widening(operand(softmax)), "first")
        why = 'it joins only where select="measure" finds that faster, with the same ids'
    yield match(scores, "done", f"the softmax stays in the graph: {why}")


def why_ties_differ(scores: Node, options: Options) -> str | None:
    if options.emulate and value(scores).device.type == "cpu":
        return "a CPU's topk chooses other ids among equal scores than a GPU's does"
    return None


def _item(call: Node, index: int) -> Node | None:
    found = [x for x in readers(call) if is_call(x, operator.getitem) and x.args[1] == index]
    return found[0] if len(found) == 1 else None


def _is_last_axis(node: Node) -> bool:
    axes, rank = nodes.arguments(node)["dim"], value(operand(node)).dim()
    return rank > 0 and nodes.constant(axes, "dim") in (-1, rank - 1, (-1,), (rank - 1,))


def _before_casts(node: Node) -> Node:
    while nodes.is_cast(node) and value(node).dtype in _FLOATS:
        node = operand(node)
    return node


def _widens(node: Node) -> bool:
    """Whether the node's dtype holds every value of its operand's."""
    before = value(operand(node)).dtype
    return before in _FLOATS and value(node).dtype in (before, torch.float32)


def _before_widening(node: Node) -> Node:
    while nodes.is_cast(node) and _widens(node):
        node = operand(node)
    return node


def _why_softmax_stays(softmax: Node, top: Node) -> str | None:
    way = [top]
    while way[-1] is not softmax:
        way.append(operand(way[-1]))
    if other := next((x for node in way[1:] for x in readers(node) if x not in way), None):
        return f"its result is also {use_by(other)}"
    exact = torch.float32, value(operand(top)).dtype
    if not (_widens(softmax) and all(value(node).dtype in exact for node in way[1:])):
        return "its input or its result is rounded on the way"
    return None


def _read_shares(shares: _Shares, may_have_softmax: bool) -> _Shares:
    """On through a softmax, a division by the sum and a scale, in that order, and any casts."""
    node, user = shares.node, _sole_reader(shares.node)
    is_undivided = shares.epsilon is None and shares.scale == 1
    if is_undivided and (found := _renormalising(node, shares.may_pin)):
        return _read_shares(replace(shares, node=found[0], epsilon=found[1]), False)
    if user is None or not rows.is_tensor(user) or value(user).dtype not in _FLOATS:
        return shares
    if nodes.is_cast(user) and user.args[0] is node:
        return _read_shares(replace(shares, node=user), may_have_softmax)
    if may_have_softmax and is_call(user, aten.softmax.int) and _is_last_axis(user):
        return _read_shares(replace(shares, node=user, has_softmax=True), False)
    is_known = shares.may_pin or not any(map(varies, user.args))
    if is_known and (factor := multiplier(user, node)):
        return _read_shares(replace(shares, node=user, scale=shares.scale * factor), False)
    return shares


def _sole_reader(node: Node) -> Node | None:
    return users[0] if len(users := readers(node)) == 1 else None


def _renormalising(node: Node, may_pin: bool) -> tuple[Node, float] | None:
    """The quotient and the number in `node / (node.sum(-1, keepdim=True) + number)`."""
    if len(users := sorted(readers(node))) != 2:
        return None
    (total, quotient), epsilon = users, None
    if not (is_call(total, aten.sum.dim_IntList) and is_call(quotient, *DIVIDES)):
        return None
    given, divisor = nodes.arguments(total), _sole_reader(total)
    if not (given["dim"] and given["keepdim"] and _is_last_axis(total)):
        return None
    if divisor is quotient:
        epsilon, divisor = 0.0, total
    elif is_call(divisor, *rows.ADDS) and nodes.arguments(divisor)["alpha"] == 1:
        is_known = _sole_reader(divisor) is quotient and (may_pin or not varies(divisor.args[1]))
        epsilon = number_in(divisor.args[1]) if is_known else None
    is_float = value(total).dtype in _FLOATS and quotient.args == (node, divisor)
    return (quotient, epsilon) if is_float and epsilon is not None else None


def _check_order_is_free(ids: Node, shares: Node, k: int, is_sorted: bool) -> None:
    """Equal scores have equal shares, so sorted shares are the same in whatever order ids are."""
    why = "the order of its topk's results cannot be repeated among equal scores, and its"
    for name, start in [("ids", ids), *([] if is_sorted else [("shares", shares)])]:
        for reader in _final_readers(start):
            if not _sums_over_slots(reader, ids, shares, k):
                use = use_by(reader).replace("used by rocmfx", "used by another kernel")
                raise NearMiss(f"{why} {name} are {use}, and not only by a whole block of experts")


def _final_readers(node: Node) -> Iterator[Node]:
    for reader in readers(node):
        if reader.args and reader.args[0] is node and rows.keeps(reader, rows.INTEGERS + _FLOATS):
            yield from _final_readers(reader)
        else:
            yield reader


def _operands_of_experts(node: Node) -> dict[str, Any]:
    """Its arguments, if it is an op of ours for a block of experts."""
    op = _torch.op_of(node)
    given = nodes.arguments(node) if op is not None and op.namespace == "rocmfx" else {}
    return given if {"x", "ids", "shares"} <= given.keys() else {}


def _sums_over_slots(node: Node, ids: Node, shares: Node, k: int) -> bool:
    """Whether this is an op of ours for a block of experts, with just these ids and shares."""
    if not (given := _operands_of_experts(node)):
        return False
    sources = rows.integers(given["ids"]), rows.source(given["shares"], _FLOATS)
    is_ours = sources == (ids, rows.source(shares, _FLOATS))
    is_once = rows.source(given["x"], _FLOATS) is not sources[1]
    return is_ours and is_once and rows.equal(value(given["ids"]).shape[-1], k)


PASS = Pass("fusions", (aten.topk.default,), recognise)
