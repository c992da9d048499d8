"""A quantiser that is written out in ops, as torchao's and most models' own are.

It is read backwards from the cast to 8 bits, and each op on the way becomes a step of its rule.
So no library or version is assumed, and the kernel rounds wherever the graph does.
"""

import itertools
from collections.abc import Collection

import torch
from torch.fx import Node

from rocmfx import _torch
from rocmfx.passes import nodes, reading
from rocmfx.passes.base import NearMiss
from rocmfx.passes.nodes import aten, is_call, operand, value
from rocmfx.passes.quant_8bit import peaks, steps
from rocmfx.passes.quant_8bit.call import Call
from rocmfx.passes.quant_8bit.steps import link_of, unchanged_from
from rocmfx.problems.linear_8bit import FORMATS
from rocmfx.problems.quant_8bit import Rule, Step, Steps, rounding


def read(cast: Node) -> Call | None:
    """The quantiser that ends in this cast. None if its scale is not taken from a maximum."""
    if not nodes.is_cast(cast) or value(cast).dtype not in FORMATS:
        return None
    if not steps.is_float(operand(cast)) or not peaks.is_near(operand(cast)):
        return None
    scaling, to_code, is_rounded = _back_to_scaling(cast)
    if not is_call(scaling, aten.mul.Tensor, aten.div.Tensor):
        raise _unknown(scaling, "codes")
    x, divisor = _operands(scaling)
    repeated, repeats = _before_repeating(divisor)
    to_divisor = _back_to_peak(repeated)
    peak = peaks.read(to_divisor[0])
    assert peak is not None
    source = unchanged_from(x)[-1]
    if unchanged_from(peak.x)[-1] is not source:
        raise NearMiss("its scales come from another tensor than the one that it quantises")
    if not _lines_up(x, divisor, repeats, peak.block):
        raise NearMiss("its scales do not line up with the elements that they come from")
    if value(cast).dtype == torch.int8 and not is_rounded:
        raise NearMiss("its cast to int8 cuts fractions off, and the kernel rounds to nearest")

    inside = _between(source, cast)
    to_scale = _to_scale(to_divisor, inside)
    rule = Rule(
        to_scale=_steps_along(to_scale),
        to_divisor=_steps_along(to_divisor),
        to_code=(*rounding(value(scaling).dtype), *to_code),
        multiplies=scaling.target is aten.mul.Tensor,
    )
    results = {cast: 0} | dict.fromkeys(to_scale[-1:], 1)
    own = _own_nodes({*inside, *to_scale}, results)
    return Call(source, peak.block, results, own, value(cast).dtype, rule)


def _unknown(node: Node, result: str) -> NearMiss:
    return NearMiss(f"its {result} go through {nodes.name_of(node)}, which the kernel does not do")


def _back_to_scaling(cast: Node) -> tuple[Node, Steps, bool]:
    """The first node before the cast that is no step, the steps since, and whether one rounds."""
    node, is_integer = operand(cast), value(cast).dtype == torch.int8
    found: Steps = ()
    is_rounded = False
    while True:
        if link := link_of(node):
            node, found = link.source, (*link.steps, *found)
        elif is_integer and is_call(node, aten.round.default) and all(map(_keeps_whole, found)):
            node, is_rounded = operand(node), True  # the kernel rounds last, to the same effect
        elif is_integer and _adds_zeros(node):
            node = operand(node)
        else:
            return node, found, is_rounded


def _keeps_whole(step: Step) -> bool:
    return step.name in ("at_least", "at_most") and step.number.is_integer()


def _adds_zeros(node: Node) -> bool:
    """As a symmetric quantiser does with its zero points."""
    if not is_call(node, aten.add.Tensor) or steps.constant(node.args[1]) != 0:
        return False
    before, after = value(operand(node)), value(node)
    return before.dtype == after.dtype and reading.same(before.shape, after.shape)


def _operands(scaling: Node) -> tuple[Node, Node]:
    """What is quantised, and what it is divided or multiplied by."""
    if not all(map(steps.is_float, scaling.args)):
        raise _unknown(scaling, "codes")
    left, right = operand(scaling), operand(scaling, 1)
    is_smaller = _torch.hint(value(left).numel()) < _torch.hint(value(right).numel())
    is_swapped = is_smaller or _before_repeating(left)[1] is not None
    return (right, left) if is_swapped and scaling.target is aten.mul.Tensor else (left, right)


def _before_repeating(divisor: Node) -> tuple[Node, int | None]:
    """Scales from before each was repeated for the elements of its block, and how many times."""
    node = unchanged_from(divisor)[-1]
    if is_call(node, aten.repeat_interleave.self_int):
        given = nodes.arguments(node)
        if given["dim"] in (-1, value(node).dim() - 1):
            return operand(node), nodes.constant(given["repeats"], "the number of repeats")
    elif is_call(node, *steps.EXPANSIONS):
        *leading, repeats = value(node).shape
        if reading.same(value(operand(node)).shape, [*leading, 1]):
            return operand(node), repeats
    return divisor, None


def _lines_up(x: Node, divisor: Node, repeats: int | None, block: int) -> bool:
    """Whether each element meets the scale of its own block."""
    shape, scales = value(x).shape, value(divisor).shape
    if not shape or not scales or len(scales) > len(shape):
        return False
    scales = [1] * (len(shape) - len(scales)) + list(scales)
    if repeats is None:
        return reading.same([shape[-1], *scales], [block, *shape[:-1], 1])
    return reading.same([repeats, *scales], [block, *shape])


def _back_to_peak(node: Node) -> list[Node]:
    """The nodes from a peak to this one."""
    chain = [node]
    while peaks.read(node) is None:
        if (link := link_of(node)) is None:
            if is_call(node, aten.amax.default):
                raise NearMiss("its scales do not come from the largest magnitude")
            raise _unknown(node, "scales")
        chain.insert(0, node := link.source)
    return chain


def _to_scale(to_divisor: list[Node], inside: set[Node]) -> list[Node]:
    """The nodes from the peak to the scales that the kernel writes: none if nothing reads any.

    Where several things are made of the peak, it writes the last node that they all follow from.
    """
    paths, pending = [], [to_divisor[:1]]
    while pending:
        path = pending.pop()
        for reader in reading.readers(path[-1]):
            if (link := link_of(reader)) and link.source is path[-1]:
                pending.append([*path, reader])
            elif reader not in inside or _is_repeated_for_others(reader, inside):
                paths.append(path)
    alike = itertools.takewhile(lambda level: len(set(level)) == 1, zip(*paths))
    shared = [level[0] for level in alike]
    while len(shared) > 1 and steps.is_rearranging(shared[-1]):
        shared.pop()
    return shared


def _is_repeated_for_others(node: Node, inside: set[Node]) -> bool:
    """Whether this node spreads the scales over the elements, for some other reader too."""
    if is_call(node, aten.mul.Tensor, aten.div.Tensor):
        return False
    readers = reading.readers(node)
    return any(x not in inside or _is_repeated_for_others(x, inside) for x in readers)


def _steps_along(chain: list[Node]) -> Steps:
    links = (link_of(node) for node in chain[1:])
    return tuple(step for link in links if link for step in link.steps)


def _between(source: Node, last: Node) -> set[Node]:
    found: set[Node] = set()
    pending = [last]
    while pending:
        if (node := pending.pop()) not in found and node is not source:
            found.add(node)
            pending += _torch.operands_read(node)
    return found


def _own_nodes(inside: set[Node], results: Collection[Node]) -> frozenset[Node]:
    """Less those that stay in the graph for other readers, and so still need the input."""
    own = set(inside)
    for node in sorted(inside, reverse=True):
        if node not in results and not own.issuperset(reading.readers(node)):
            own.remove(node)
    return frozenset(own)
